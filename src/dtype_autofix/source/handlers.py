"""Finds out whether the statement that made a refused call expects the error, and has a way of its own to go on."""

from __future__ import annotations

import ast
import dis
import re
import sys
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from dtype_autofix.core import registry
from dtype_autofix.source import expressions, stack
from dtype_autofix.source.statements import Statement, calling_statement

_ASSERTING_MODULES = ("unittest.case", "_pytest.python_api", "_pytest.raises")
_EXPECTING_CONTEXTS = re.compile(r"suppress|raises|assert_?raises\w*", re.IGNORECASE)
_MEMORY = re.compile(r"out.?of.?memory|(?<![a-z])oom(?![a-z])|reduce_batch_size", re.IGNORECASE)
_EXITS = ("exit", "quit", "_exit", "abort")
_MAX_VERDICTS = 4096

_verdicts: dict[tuple[CodeType, int, type], bool] = {}


def caller_handles_error(patch: str, error: Exception) -> bool:
    if registry.patches()[patch].is_asked_for():
        return False
    caller = calling_statement()
    if (key := (caller.f_code, caller.f_lasti, type(error))) not in _verdicts:
        if len(_verdicts) >= _MAX_VERDICTS:
            _verdicts.clear()
        _verdicts[key] = _expects(caller, error)
    return _verdicts[key]


def _expects(caller: Statement, error: Exception) -> bool:
    if caller.module in _ASSERTING_MODULES and _is_called_by_an_assertion():
        return True
    if caller.f_code.co_name == "<lambda>":
        return False
    if (tree := expressions.tree_of(caller)) is None:
        return _may_have_a_handler(caller.f_code, caller.f_lasti)
    for block in reversed(_enclosing(tree, caller.f_lineno)):
        if isinstance(block, ast.With):
            if any(_context_takes(item.context_expr, caller, error) for item in block.items):
                return True
            continue
        handler = next((each for each in block.handlers if _takes(each.type, caller, error)), None)
        if handler and _ways_out(handler.body, _Message(str(error).lower(), _wordings_in(handler))) != {"raise"}:
            return True
    return False


def a_test_wants_the_error() -> bool:
    """Whether any of the user's running statements is under `pytest.raises` or the like."""
    for statement in (Statement.of(frame) for frame in stack.frames() if stack.is_users(frame)):
        tree = expressions.tree_of(statement)
        blocks = [each for each in _enclosing(tree, statement.f_lineno) if isinstance(each, ast.With)] if tree else []
        contexts = (getattr(item.context_expr, "func", item.context_expr) for block in blocks for item in block.items)
        if any("raises" in ast.unparse(context).lower() for context in contexts):
            return True
    return _is_called_by_an_assertion()


def _is_called_by_an_assertion() -> bool:
    """As in assertRaises(RuntimeError, torch.mm, a, b)."""
    names = (each.f_code.co_name.lower() for each in stack.frames() if stack.module_name(each) in _ASSERTING_MODULES)
    return any("raises" in name for name in names)


def _enclosing(node: ast.AST, line: int) -> list[Any]:
    """The `try` and `with` statements of the innermost function whose bodies hold the line, outermost first."""
    blocks: list[Any] = []
    while inner := next((child for child in _statements(node) if _spans([child], line)), None):
        if isinstance(inner, (ast.FunctionDef, ast.AsyncFunctionDef)) and _spans(inner.body, line):
            blocks = []
        elif isinstance(inner, (ast.Try, ast.With)) and _spans(inner.body, line):
            blocks.append(inner)
        node = inner
    return blocks


def _statements(node: ast.AST) -> Iterator[Any]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        elif not isinstance(child, ast.expr):  # Handlers and cases hold statements without being one.
            yield from _statements(child)


def _spans(statements: Sequence[Any], line: int) -> bool:
    return statements[0].lineno <= line <= statements[-1].end_lineno


def _context_takes(context: ast.expr, caller: Statement, error: Exception) -> bool:
    if not (isinstance(context, ast.Call) and _EXPECTING_CONTEXTS.fullmatch(_last_name(context.func))):
        return False
    kinds = context.args if _last_name(context.func) == "suppress" else context.args[:1]
    return not kinds or any(_takes(kind, caller, error) for kind in kinds)


def _takes(kind: ast.expr | None, caller: Statement, error: Exception) -> bool:
    if isinstance(kind, ast.Tuple):
        return any(_takes(each, caller, error) for each in kind.elts)
    if kind is None or _MEMORY.search(ast.unparse(kind)):
        return kind is None
    try:
        return isinstance(error, _value_of(kind, caller))
    except (KeyError, TypeError):  # It is a local or a computed value, so it may be anything.
        return True


def _value_of(name: ast.expr, caller: Statement) -> Any:
    """Without running any of the program's code."""
    if isinstance(name, ast.Attribute):
        return vars(_value_of(name.value, caller))[name.attr]
    identifier = getattr(name, "id", "")
    if identifier in caller.f_code.co_varnames:  # A function's own variable is known only if it names a module.
        return sys.modules[identifier]
    return {**caller.f_builtins, **caller.f_globals}[identifier]


class _Message(NamedTuple):
    text: str
    wordings: str
    """A regular expression for the handler's own ways of writing it."""


def _wordings_in(handler: ast.ExceptHandler) -> str:
    wordings = rf"(str|repr)\({handler.name}\b|\b{handler.name}\.args\b|format_exc\("
    for node in ast.walk(handler):
        if isinstance(node, (ast.Assign, ast.NamedExpr)) and re.search(wordings, ast.unparse(node.value)):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            wordings += rf"|\b{re.escape(ast.unparse(target))}\b"
    return wordings


def _ways_out(statements: Sequence[ast.stmt], message: _Message) -> set[str]:
    """How a handler can end for this error: by "raise", by a "jump" such as return, or by reaching its "end"."""
    ways = set()
    for statement in statements:
        call = statement.value if isinstance(statement, ast.Expr) else None
        if isinstance(statement, ast.Raise) or (isinstance(call, ast.Call) and _last_name(call.func) in _EXITS):
            inner = {"raise"}
        elif isinstance(statement, (ast.Return, ast.Continue, ast.Break)):
            inner = {"jump"}
        elif isinstance(statement, ast.If):
            truth = _truth(statement.test, message)
            branches = {True: [statement.body], False: [statement.orelse], None: [statement.body, statement.orelse]}
            inner = set().union(*(_ways_out(branch, message) for branch in branches[truth]))
        elif isinstance(statement, ast.With):
            inner = _ways_out(statement.body, message)
        else:  # A loop or a `try` may return from within.
            inner = {"end", "jump"} if _may_return(statement) else {"end"}
        ways |= inner - {"end"}
        if "end" not in inner:
            return ways
    return ways | {"end"}


def _may_return(statement: ast.stmt) -> bool:
    is_a_definition = isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef))
    return isinstance(statement, ast.Return) or (not is_a_definition and any(map(_may_return, _statements(statement))))


def _truth(test: ast.expr, message: _Message) -> bool | None:
    """What a handler's test gives for this error, or None where that cannot be told."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        inner = _truth(test.operand, message)
        return None if inner is None else not inner
    if isinstance(test, ast.BoolOp):
        values, decisive = [_truth(each, message) for each in test.values], isinstance(test.op, ast.Or)
        return decisive if decisive in values else None if None in values else not decisive
    if isinstance(test, ast.Compare):
        text = getattr(test.left, "value", None)
        if not isinstance(test.ops[0], (ast.In, ast.NotIn)) or not isinstance(text, str):
            return None
        is_about_the_error = _MEMORY.search(text) or re.search(message.wordings, ast.unparse(test.comparators[0]))
        return (text.lower() in message.text) == isinstance(test.ops[0], ast.In) if is_about_the_error else None
    return False if _MEMORY.search(ast.unparse(test)) else None


def _last_name(function: ast.expr) -> str:
    return getattr(function, "attr", None) or getattr(function, "id", "")


def _may_have_a_handler(code: CodeType, offset: int) -> bool:
    """For code without source, such as that of `python -c`. Any `try` around the call counts."""
    if any(map(_EXPECTING_CONTEXTS.fullmatch, code.co_names)):
        return True
    listing = dis.Bytecode(code)
    steps = list(listing)
    if not hasattr(listing, "exception_entries"):  # Before Python 3.11.
        return any(step.opname == "SETUP_FINALLY" and step.offset < offset < step.argval for step in steps)
    opening = {first.offset: (first.opname, second.opname) for first, second in zip(steps, steps[1:])}
    while entry := next((each for each in listing.exception_entries if each.start <= offset < each.end), None):
        first, second = opening.get(offset := entry.target, ("", ""))
        if first == "PUSH_EXC_INFO" and second != "WITH_EXCEPT_START":
            return True
    return False
