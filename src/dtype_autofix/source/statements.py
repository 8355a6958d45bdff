"""Finds the statement that made a call, and those that led to it, also while torch.compile is tracing it."""

from __future__ import annotations

import builtins
import itertools
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from dtype_autofix.context import dynamo
from dtype_autofix.source import stack

# These only hand a call on, so the statement that made it is further up.
_THIN_MODULES = re.compile(r"numpy(\.|$)|torch\.(functional|nn\.functional|_tensor|overrides|_jit_internal|_lowrank)$")
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")


class Statement(NamedTuple):
    """The fields of a frame that tell where it is. Unlike the frame, it holds none of the function's variables."""

    f_code: CodeType
    f_globals: dict[str, Any]
    f_lineno: int
    f_lasti: int

    @classmethod
    def of(cls, frame: Any) -> Statement:
        return cls(frame.f_code, frame.f_globals, frame.f_lineno, frame.f_lasti)

    @property
    def module(self) -> str:
        return stack.module_name(self)

    @property
    def global_variables(self) -> dict[str, Any]:
        """With the builtins, and without the names that the function's own variables hide."""
        own = {*self.f_code.co_varnames, *self.f_code.co_cellvars, *self.f_code.co_freevars}
        return {name: value for name, value in {**vars(builtins), **self.f_globals}.items() if name not in own}

    @property
    def is_in_a_graph(self) -> bool:
        return self.f_code.co_filename.startswith("<eval_with_key") or "torch.fx" in self.module


def calling_statement() -> Statement:
    return Statement.of(next((each for each in running() if not is_thin(each)), None) or stack.users_frame())


def running() -> Iterator[Any]:
    """The frames that have led to this call, innermost first. Those that dynamo is reading are Statements."""
    if not (outermost := dynamo.translator()):
        return stack.frames()
    caller = next((each for each in stack.frames() if not is_thin(each)), None)
    # Any other caller is a backend, which runs the graph after dynamo has read the program.
    is_being_read = caller is not None and stack.module_name(caller) == "torch._dynamo.utils"
    return itertools.chain(_traced(outermost.output.current_tx if is_being_read else None), stack.frames())


def _traced(translator: Any) -> Iterator[Statement]:
    while translator is not None:
        offset = translator.current_instruction.offset or 0
        yield Statement(translator.f_code, translator.f_globals, translator.lineno, offset)
        translator = getattr(translator, "parent", None)


def is_thin(frame: Any) -> bool:
    return only_hands_on(frame) or frame.f_code.co_name in _COMPREHENSIONS


def only_hands_on(frame: Any) -> bool:
    is_of_a_thin_module = stack.is_ours(frame) or _THIN_MODULES.match(stack.module_name(frame))
    return bool(is_of_a_thin_module) or frame.f_code.co_name == "__torch_function__"


def variables_of(frame: Any) -> dict[str, Any]:
    """All that the frame's code can name. Of one that dynamo is reading, only the globals are known."""
    own = {} if isinstance(frame, Statement) else stack.variables_of(frame)
    return {**Statement.of(frame).global_variables, **own}
