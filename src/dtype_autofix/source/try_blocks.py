"""Lists the handlers around a running statement, within its own function: `except`, `suppress` and `raises`."""

from __future__ import annotations

import ast
import dis
import inspect
import re
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from dtype_autofix.source import expressions, flow_order, lookups, stack
from dtype_autofix.source.statements import Statement

CATCH_ALLS = frozenset(["Exception", "BaseException"])
_ASSERTING_MODULES = ("unittest.case", "_pytest.python_api", "_pytest.raises")
_ASSERTION = re.compile(r"raises|assert_?raises\w*", re.IGNORECASE)
_TRIES = ("Try", "TryStar")
_PASS = (ast.Pass(),)


class Handler(NamedTuple):
    statement: Statement
    block: object
    """The `try` or the context that it belongs to."""
    line: int
    text: str
    classes: frozenset[str] = CATCH_ALLS
    """By name."""
    body: Sequence[ast.stmt] = _PASS
    error_name: str | None = None
    is_an_assertion: bool = False
    may_match_text: bool = False

    def takes(self, classes: frozenset[str]) -> bool:
        return not self.classes.isdisjoint(classes)

    @property
    def is_a_catch_all(self) -> bool:
        return self.takes(CATCH_ALLS)

    @property
    def is_users(self) -> bool:
        return stack.is_users(self.statement)


def handlers_around(statement: Statement) -> list[Handler]:
    """Innermost first, and the clauses of one `try` in their order."""
    code, line = statement.f_code, statement.f_lineno
    if statement.module in _ASSERTING_MODULES and "raises" in code.co_name.lower():  # assertRaises(Error, f, x)
        return [Handler(statement, code, line, code.co_name, is_an_assertion=True, may_match_text=True)]
    is_in_a_try, is_in_a_with = _blocks_in_bytecode(code, statement.f_lasti)
    names_a_context = any(name == "suppress" or _ASSERTION.fullmatch(name) for name in code.co_names)
    # Parsing a library's file takes long, so the bytecode is asked first.
    if not is_in_a_try and not (is_in_a_with and (names_a_context or stack.is_users(statement))):
        return []
    if expressions.tree_of(statement) is None:  # As under `python -c`. What the handler does is unknown.
        may_catch = (is_in_a_try or names_a_context) and not code.co_filename.startswith("<frozen")
        return [Handler(statement, code, line, "try")] if may_catch else []
    return list(_handlers_in_source(statement))


def context_variables(statement: Statement) -> list[Any]:
    """The variables that the user's `with` statements enter here. What they hold can differ from call to call."""
    if not stack.is_users(statement) or not _blocks_in_bytecode(statement.f_code, statement.f_lasti)[1]:
        return []
    contexts = (item.context_expr for block in _enclosing(statement) for item in getattr(block, "items", ()))
    return [context for context in contexts if isinstance(context, ast.Name)]


def _handlers_in_source(statement: Statement) -> Iterator[Handler]:
    for block in reversed(_enclosing(statement)):
        for clause in getattr(block, "handlers", ()):
            text = f"except {ast.unparse(clause.type)}" if clause.type else "except"
            classes = class_names(clause.type, statement) if clause.type else CATCH_ALLS
            yield Handler(statement, block, clause.lineno, text, classes, clause.body, clause.name)
        for item in reversed(getattr(block, "items", ())):
            context = item.context_expr
            for each in (context.body, context.orelse) if isinstance(context, ast.IfExp) else [context]:
                if isinstance(each, ast.Call):
                    yield from _handlers_of_a_context(statement, each)


def _handlers_of_a_context(statement: Statement, context: ast.Call) -> Iterator[Handler]:
    name = expressions.last_name(context.func)
    handler = Handler(statement, context, context.lineno, ast.unparse(context.func))
    if name == "suppress":
        yield handler._replace(classes=class_names(ast.Tuple(context.args), statement))
    elif _ASSERTION.fullmatch(name):
        # A test that computes its class is still a test for an error.
        classes = class_names(ast.Tuple(context.args[:1]), statement) or CATCH_ALLS
        has_a_pattern = "match" in (*(each.arg for each in context.keywords), *statement.f_code.co_names)
        yield handler._replace(classes=classes, is_an_assertion=True, may_match_text=has_a_pattern)
    elif paused := _at_its_yield(lookups.value_of(context.func, statement.f_globals)):
        yield from _handlers_in_source(paused)


def _at_its_yield(context_manager: Any) -> Statement | None:
    """Where a user's `@contextmanager` waits while its block runs, and is thrown the block's error."""
    function = getattr(context_manager, "__wrapped__", None) if inspect.isfunction(context_manager) else None
    if not inspect.isgeneratorfunction(function):
        return None
    start = Statement(function.__code__, function.__globals__, function.__code__.co_firstlineno, 0)
    offset = next(step.offset for step in dis.get_instructions(start.f_code) if step.opname.startswith("YIELD"))
    line = [line for first, line in dis.findlinestarts(start.f_code) if first <= offset and line][-1]
    return start._replace(f_lineno=line) if stack.is_users(start) else None


def class_names(node: ast.expr, statement: Statement) -> frozenset[str]:
    """The names of the classes that an expression stands for. One that is computed as the program runs has none."""
    if isinstance(node, ast.Tuple):
        return frozenset().union(*(class_names(each, statement) for each in node.elts))
    value = lookups.value_of(node, statement.global_variables)
    if value is not lookups.UNKNOWN:
        return frozenset(
            each.__name__ for each in (value if type(value) is tuple else [value]) if inspect.isclass(each)
        )
    name = expressions.last_name(node)
    return frozenset([name] if name[:1].isupper() else [])


def _enclosing(statement: Statement) -> list[Any]:
    """The `try` and `with` statements of the running function whose bodies hold the statement, outermost first."""
    blocks: list[Any] = []
    node, line = expressions.tree_of(statement), statement.f_lineno
    while node and (node := next((child for child in flow_order.statements_in(node) if _spans([child], line)), None)):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)) and _spans(node.body, line):
            blocks = []
        elif type(node).__name__ in (*_TRIES, "With") and _spans(node.body, line):
            blocks.append(node)
    return blocks


def _spans(statements: Sequence[Any], line: int) -> bool:
    return statements[0].lineno <= line <= statements[-1].end_lineno


def _blocks_in_bytecode(code: CodeType, offset: int) -> tuple[bool, bool]:
    """Whether the instruction is inside a `try`, and whether it is inside a `with`."""
    listing = dis.Bytecode(code)
    if not hasattr(listing, "exception_entries"):  # Before Python 3.11.
        around = {
            step.opname for step in listing if "SETUP_" in step.opname and step.offset < offset < (step.argval or 0)
        }
        return "SETUP_FINALLY" in around, "SETUP_WITH" in around
    steps, is_a_with = list(listing) if listing.exception_entries else [], set()
    opening = {first.offset: (first.opname, second.opname) for first, second in zip(steps, steps[1:])}
    while entry := next((each for each in listing.exception_entries if each.start <= offset < each.end), None):
        first, second = opening.get(offset := entry.target, ("", ""))
        if first == "PUSH_EXC_INFO":
            is_a_with.add(second == "WITH_EXCEPT_START")
    return False in is_a_with, True in is_a_with
