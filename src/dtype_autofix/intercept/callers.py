"""Finds the statement that made a call, also while torch.compile is tracing it."""

from __future__ import annotations

import functools
import re
import sys
from types import FrameType, SimpleNamespace
from typing import Any

from dtype_autofix.core import callsites
from dtype_autofix.intercept import tracing

# These only hand a call on, so the statement that made it is further up.
_THIN_MODULES = (
    r"(dtype_autofix|numpy)(\.|$)|torch\.(functional|nn\.functional|_tensor|overrides|_jit_internal|_lowrank)$"
)
_THIN_FUNCTIONS = ("__torch_function__", "<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")


def nearest_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back is not None and str(frame.f_globals.get("__name__")).startswith("dtype_autofix."):
        frame = frame.f_back
    return frame


def calling_statement() -> Any:
    """A frame, or the same fields for the statement that dynamo has got to."""
    frame = sys._getframe(1)
    while frame.f_back is not None and (
        _is_thin(frame.f_code.co_filename, frame.f_globals.get("__name__")) or frame.f_code.co_name in _THIN_FUNCTIONS
    ):
        frame = frame.f_back
    if frame.f_globals.get("__name__") != "torch._dynamo.utils" or not (outermost := tracing.dynamo_translator()):
        return frame
    traced = outermost.output.current_tx
    while _is_thin(traced.f_code.co_filename, traced.f_globals.get("__name__")) and getattr(traced, "parent", None):
        traced = traced.parent
    fields = {name: getattr(traced, name) for name in ("f_code", "f_globals", "f_builtins")}
    return SimpleNamespace(
        **fields, f_lineno=traced.lineno, f_lasti=traced.current_instruction.offset or 0, f_back=None
    )


def is_in_a_graph(statement: Any) -> bool:
    return statement.f_code.co_filename.startswith("<eval_with_key") or "torch.fx" in str(
        statement.f_globals.get("__name__")
    )


@functools.lru_cache(maxsize=4096)
def _is_thin(file: str, module: str | None) -> bool:
    return module != "__main__" and (
        file.startswith(callsites.PACKAGE_FOLDER) or bool(re.match(_THIN_MODULES, str(module)))
    )
