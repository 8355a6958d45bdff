"""Finds the statement that made a call, also while torch.compile is tracing it."""

from __future__ import annotations

import re
from types import CodeType
from typing import Any, NamedTuple

from dtype_autofix.context import dynamo
from dtype_autofix.source import stack

# These only hand a call on, so the statement that made it is further up.
_THIN_MODULES = re.compile(r"numpy(\.|$)|torch\.(functional|nn\.functional|_tensor|overrides|_jit_internal|_lowrank)$")
_THIN_FUNCTIONS = ("__torch_function__", "<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")


class Statement(NamedTuple):
    """The fields of a frame that tell where it is. Unlike the frame, it holds none of the function's variables."""

    f_code: CodeType
    f_globals: dict[str, Any]
    f_builtins: dict[str, Any]
    f_lineno: int
    f_lasti: int

    @classmethod
    def of(cls, frame: Any) -> Statement:
        return cls(frame.f_code, frame.f_globals, frame.f_builtins, frame.f_lineno, frame.f_lasti)

    @property
    def module(self) -> str:
        return stack.module_name(self)

    @property
    def is_in_a_graph(self) -> bool:
        return self.f_code.co_filename.startswith("<eval_with_key") or "torch.fx" in self.module


def calling_statement() -> Statement:
    frame = next((each for each in stack.frames() if not is_thin(each)), None) or stack.users_frame()
    if stack.module_name(frame) != "torch._dynamo.utils" or not (outermost := dynamo.translator()):
        return Statement.of(frame)
    traced = outermost.output.current_tx
    while is_thin(traced) and getattr(traced, "parent", None):
        traced = traced.parent
    instruction = traced.current_instruction.offset or 0
    return Statement(traced.f_code, traced.f_globals, traced.f_builtins, traced.lineno, instruction)


def is_thin(frame: Any) -> bool:
    is_of_a_thin_module = stack.is_ours(frame) or _THIN_MODULES.match(stack.module_name(frame))
    return bool(is_of_a_thin_module) or frame.f_code.co_name in _THIN_FUNCTIONS
