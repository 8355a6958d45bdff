"""What can be learned about the call that raised from a live error, which still has its frames."""

from __future__ import annotations

import ast
import os
import sys
from types import FrameType, TracebackType
from typing import Any

from dtype_autofix.source import expressions, ownership, stack
from dtype_autofix.source.statements import Statement

_DIAGNOSE_FOLDER = os.path.join(ownership.PACKAGE_FOLDER, "diagnosis")
_COMPILERS = ("torch._dynamo.", "torch._inductor.", "torch._functorch._aot_autograd.", "torch.export")
_COMPILED = (
    "it was raised under torch.compile or torch.export, where only layers, losses, attention and products are sure to "
    "be repaired. Looking at every other call would change the graphs of healthy programs."
)
_TORCH_OPS = "it was raised by an operator of torch.ops, which no patch can reach."
_TORCHSCRIPT = "it was raised inside TorchScript, which no patch can reach."


def operands(error: BaseException) -> dict[str, Any]:
    """The tensors of the call that raised, by the operator's names for them or else by the program's."""
    torch, steps = sys.modules.get("torch"), _steps(error)
    if torch is None or not steps:
        return {}
    values = _of_a_wrapper(steps) or _of_the_statement(steps[-1])
    return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}


def _steps(error: BaseException) -> list[TracebackType]:
    steps, step = [], error.__traceback__
    while step is not None:
        steps.append(step)
        step = step.tb_next
    # Under diagnose every operator runs through its mode and torch.ops, which the program did not call.
    files = [step.tb_frame.f_code.co_filename for step in steps]
    if watched := [number for number, file in enumerate(files) if file.startswith(_DIAGNOSE_FOLDER)]:
        del steps[watched[0] :]
    return steps


def _of_a_wrapper(steps: list[TracebackType]) -> dict[str, Any]:
    for step in reversed(steps):
        if not step.tb_frame.f_code.co_filename.startswith(ownership.PACKAGE_FOLDER):
            break
        if {"target", "args", "kwargs"} <= (values := step.tb_frame.f_locals).keys():
            names = max((rule.names for rule in values["target"].rules), key=len, default=())
            names += tuple(f"argument {number + 1}" for number in range(len(names), len(values["args"])))
            return {**dict(zip(names, values["args"])), **values["kwargs"]}
    return {}


def _of_the_statement(step: TracebackType) -> dict[str, Any]:
    """Only plain names are looked up, since anything more could run the program's code."""
    frame = step.tb_frame
    expression = expressions.running_in(Statement.of(frame)._replace(f_lineno=step.tb_lineno, f_lasti=step.tb_lasti))
    names = [node.id for node in ast.walk(expression) if isinstance(node, ast.Name)] if expression else []
    return {name: frame.f_locals.get(name, frame.f_globals.get(name)) for name in names}


def why_out_of_reach(error: BaseException) -> str:
    """Empty if a patch can have seen the call."""
    if "TorchScript interpreter" in str(error):
        return _TORCHSCRIPT
    frames = [(stack.module_name(step.tb_frame), step.tb_frame) for step in _steps(error)]
    if any(module.startswith(_COMPILERS) and not _turns_dynamo_off(frame) for module, frame in frames):
        return _COMPILED
    return _TORCH_OPS if frames and frames[-1][0] == "torch._ops" else ""


def _turns_dynamo_off(frame: FrameType) -> bool:
    """Eager calls, such as those in a checkpoint, pass through dynamo's module in this way."""
    return type(frame.f_locals.get("self")).__name__ == "DisableContext"
