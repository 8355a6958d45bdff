"""Reads what an `except` clause would do with one error: pass it on, only report it, or something of its own."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from dtype_autofix.source import flow_order, lookups
from dtype_autofix.source.expressions import last_name
from dtype_autofix.source.try_blocks import Handler

_MEMORY = re.compile(r"out.?of.?memory|(?<![a-z])oom(?![a-z])|reduce_batch_size", re.IGNORECASE)
_LOGS = re.compile(
    r"(^|[._])(p?print|log|[a-z]*logger|logging|warn(ings?)?|traceback|echo|report|capture_exception|std(err|out)|tqdm)"
    r"([._]|$)",
    re.IGNORECASE,
)
_FREES_MEMORY = re.compile(r"empty_?cache|gc\.collect|zero_grad|clean_?up|(free|clear|release)_\w*(memory|cache)")
_CASTS = re.compile(r"\.(float|double|half|bfloat16|long)\(\)|\.type_as\(|\btorch\.(b?float|u?int)\d|dtype")
_AS_TEXT = re.compile(r"\b(str|repr|format_exc)\(|\.args\b")
_FAILS_A_TEST = re.compile(r"raise\b|assert False\b|(self|pytest)\.fail\(")
_EXITS = ("exit", "quit", "_exit", "abort")
_TIDIES = ("sleep", "synchronize", "close", "terminate", "rmtree", "unlink", "destroy_process_group")


class Raised(NamedTuple):
    """All that a handler can go by."""

    classes: frozenset[str]
    """The names of the error's class and its bases."""
    message: str

    @classmethod
    def of(cls, *kinds: type, message: str = "") -> Raised:
        return cls(frozenset(base.__name__ for kind in kinds for base in kind.__mro__), message.lower())


class Body(NamedTuple):
    passes_on: Raised | None
    """What it raises, if it can end in no other way."""
    is_about_this_fault: bool
    """It recognizes the message, or changes a dtype."""
    only_reports: bool
    """It logs or frees memory, and then only goes on or retries."""
    logs: bool
    uses_the_error: bool


def read(handler: Handler, raised: Raised) -> Body:
    run = _Run(handler, raised.message)
    ends = run.follow(handler.body)
    if "end" in ends and _is_followed_by_its_fallback(handler.block):
        ends = ends - {"end"} | run.follow(flow_order.after(handler.block))
    if ends == {"raise"}:
        return Body(_raised_by(run.raises[-1], handler, raised), False, False, False, False)
    logs = [each for each in run.statements if _calls(each, _LOGS)]
    others = [each for each in run.statements if each not in logs and not _is_a_text(each)]
    is_about_memory = run.asks_about_memory or any(_MEMORY.search(ast.unparse(each)) for each in logs)
    frees_memory = is_about_memory or any(_calls(each, _FREES_MEMORY) for each in others)
    only_goes_on = all(run.only_goes_on(each) or (frees_memory and _retries(each, handler.block)) for each in others)
    return Body(
        passes_on=None,
        is_about_this_fault=run.knows_the_message or any(_CASTS.search(ast.unparse(each)) for each in others),
        only_reports=only_goes_on and (frees_memory or (bool(logs) and not _records_success(handler.block))),
        logs=bool(logs),
        uses_the_error=any(map(run.mentions_the_error, run.statements)),
    )


class _Run:
    """Collects the simple statements that a handler can run for one message."""

    def __init__(self, handler: Handler, message: str) -> None:
        self.statements: list[ast.stmt] = []
        self.raises: list[ast.stmt] = []
        self.asks_about_memory = self.knows_the_message = False
        self._message, self._globals = message, handler.statement.global_variables
        self._error = rf"\b{handler.error_name or '$^'}\b|format_exc\(|exc_info\("
        """A regular expression for the handler's ways of writing the error. It grows with each alias."""

    def mentions_the_error(self, node: ast.AST) -> bool:
        return bool(re.search(self._error, ast.unparse(node)))

    def follow(self, statements: Sequence[ast.stmt]) -> set[str]:
        """Return how these can end: by "raise", by a "jump" such as return, or by reaching their "end"."""
        ends = set()
        for statement in statements:
            own = self._follow_one(statement)
            ends |= own - {"end"}
            if "end" not in own:
                return ends
        return ends | {"end"}

    def _follow_one(self, statement: Any) -> set[str]:
        if isinstance(statement, ast.Raise) or last_name(_call_in(statement)) in _EXITS:
            self.raises.append(statement)
            return {"raise"}
        if isinstance(statement, ast.If):
            truth = self._truth(statement.test)
            branches = {True: [statement.body], False: [statement.orelse], None: [statement.body, statement.orelse]}
            return set().union(*map(self.follow, branches[truth]))
        if isinstance(statement, ast.With):
            return self.follow(statement.body)
        if isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)):
            return {"end"}
        if inner := list(flow_order.statements_in(statement)):  # Any part of a loop or a `try` may run, or not.
            returns = any(isinstance(each, ast.Return) for each in ast.walk(statement))
            for each in inner:
                self._follow_one(each)
            return {"end", "jump"} if returns else {"end"}
        if isinstance(statement, ast.Assign) and self._is_the_message(statement.value):
            self._error += rf"|\b{re.escape(ast.unparse(statement.targets[0]))}\b"
        self.statements.append(statement)
        return {"jump"} if isinstance(statement, (ast.Return, ast.Continue, ast.Break)) else {"end"}

    def _is_the_message(self, node: ast.expr) -> bool:
        """The error itself counts too, as when a loop of retries keeps the last one."""
        is_text = isinstance(node, (ast.JoinedStr, ast.Name)) or _AS_TEXT.search(ast.unparse(node))
        return bool(is_text) and self.mentions_the_error(node)

    def _truth(self, test: ast.expr) -> bool | None:
        """What a test gives for this error, or None where that cannot be told."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            inner = self._truth(test.operand)
            return None if inner is None else not inner
        if isinstance(test, ast.BoolOp):
            values, decisive = list(map(self._truth, test.values)), isinstance(test.op, ast.Or)
            return decisive if decisive in values else None if None in values else not decisive
        is_about_memory = bool(_MEMORY.search(ast.unparse(test)))
        self.asks_about_memory |= is_about_memory
        texts = self._texts_sought(test)
        if not texts or not (is_about_memory or self.mentions_the_error(test)):
            return False if is_about_memory and not isinstance(test, ast.Compare) else None
        is_in_the_message = any(text.lower() in self._message for text in texts)
        self.knows_the_message |= is_in_the_message
        return is_in_the_message != (isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.NotIn))

    def _texts_sought(self, test: Any) -> list[str]:
        """Those of `"a" in message`, `message.startswith("a")` and `any(text in message for text in TEXTS)`."""
        name = last_name(test.func) if isinstance(test, ast.Call) and test.args else ""
        if isinstance(test, ast.Compare) and isinstance(test.ops[0], (ast.In, ast.NotIn)):
            sought = test.left
        elif name == "startswith":
            sought = test.args[0]
        elif name == "any" and isinstance(test.args[0], ast.GeneratorExp):
            sought = test.args[0].generators[0].iter
        else:
            return []
        try:
            value = ast.literal_eval(sought)
        except ValueError:
            value = lookups.value_of(sought, self._globals)
        texts = list(value) if type(value) in (list, tuple, set, frozenset) else [value]
        return texts if all(type(text) is str for text in texts) else []

    def only_goes_on(self, statement: Any) -> bool:
        """Whether the statement leaves the program nothing to go by but a count, or the error itself."""
        if isinstance(statement, (ast.Pass, ast.Continue, ast.Break, ast.Delete)):
            return True
        if isinstance(statement, ast.Return):
            return getattr(statement.value, "value", statement.value) is None
        if isinstance(statement, ast.Expr):
            is_tidying = _calls(statement, _FREES_MEMORY) or last_name(_call_in(statement)) in _TIDIES
            return is_tidying or self.mentions_the_error(statement)
        if isinstance(statement, ast.AugAssign):
            return isinstance(statement.value, ast.Constant)
        return isinstance(statement, ast.Assign) and self._is_the_message(statement.value)


def _is_a_text(statement: ast.stmt) -> bool:
    """A message that is put together for a log may name a dtype, and changes none."""
    return isinstance(statement, ast.Assign) and isinstance(statement.value, ast.JoinedStr)


def _call_in(statement: ast.stmt) -> Any:
    """The function that a statement calls for its effect alone, or None."""
    return getattr(statement.value, "func", None) if isinstance(statement, ast.Expr) else None


def _calls(statement: ast.stmt, name: re.Pattern[str]) -> bool:
    return (function := _call_in(statement)) is not None and bool(name.search(ast.unparse(function)))


def _retries(statement: Any, block: Any) -> bool:
    """Whether it makes a call of the `try` again, or halves a size or drops a tensor so that the next try fits."""
    value = getattr(statement, "value", None)
    if isinstance(statement, ast.Assign) and isinstance(value, ast.Constant):
        return value.value is None or bool(_MEMORY.search(ast.unparse(statement)))
    tried = {ast.unparse(node.func) for each in block.body for node in ast.walk(each) if isinstance(node, ast.Call)}
    return any(
        isinstance(node, ast.FloorDiv) or (isinstance(node, ast.Call) and ast.unparse(node.func) in tried)
        for node in ast.walk(statement)
    )


def _records_success(block: Any) -> bool:
    """As in `works = True` or `else: raise`. There the program learns from the error, even if its handler only logs."""
    statements = [*block.body, *block.orelse]
    if _FAILS_A_TEST.match(ast.unparse(statements[-1])):
        return True
    values = (getattr(each, "value", None) for each in statements)
    return any(isinstance(value, ast.Constant) and value.value is True for value in values)


def _is_followed_by_its_fallback(block: Any) -> bool:
    """After `try: return fast(x)`, the statements below the handler run only if the call has failed."""
    return hasattr(block, "handlers") and isinstance([*block.body, *block.orelse][-1], ast.Return)


def _raised_by(statement: Any, handler: Handler, caught: Raised) -> Raised:
    if not isinstance(statement, ast.Raise):
        return Raised.of(SystemExit)
    named = getattr(statement.exc, "func", statement.exc)
    kind = lookups.value_of(named, handler.statement.global_variables)
    # Anything but a class is most likely the error itself. A new error mostly quotes the old one's message.
    return Raised.of(kind, message=caught.message) if inspect.isclass(kind) else caught
