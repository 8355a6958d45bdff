"""Lets torch.jit.script take a wrapper for its builtin, and torch.jit.trace name values as it does without one."""

from __future__ import annotations

import functools
import inspect
from types import ModuleType
from typing import Any

from dtype_autofix.intercept import targets
from dtype_autofix.intercept.calls import AFTER, Call, Function, Plan
from dtype_autofix.intercept.hooks import Hooks
from dtype_autofix.intercept.views import View
from dtype_autofix.source import stack


def register_wrappers(hooks: Hooks) -> None:
    hooks.when_imported("torch.jit._builtins", _register_operators)
    hooks.when_imported("torch.jit._recursive", functools.partial(_hide_that_wrappers_are_python, hooks))
    hooks.when_imported("torch.jit._trace", functools.partial(_keep_the_names_of_values, hooks))


def _register_operators(jit: ModuleType) -> None:
    for wrapper, original in targets.wrapped_builtins():
        if name := jit._find_builtin(original):
            jit._register_builtin(wrapper, name)


def _hide_that_wrappers_are_python(hooks: Hooks, jit: ModuleType) -> None:
    hooks.replace(jit, "inspect", View(jit, "inspect", isfunction=_is_python))


def _is_python(value: Any) -> bool:
    return inspect.isfunction(value) and not targets.builtin_behind(value)


def _keep_the_names_of_values(hooks: Hooks, trace: ModuleType) -> None:
    if hasattr(trace, "_create_interpreter_name_lookup_fn"):
        hooks.add(trace, "_create_interpreter_name_lookup_fn", AFTER, _look_past_our_frames)


def _look_past_our_frames(call: Call) -> Plan:
    """The tracer names a value after the variable that holds it, some frames above the builtin's caller."""
    arguments = inspect.signature(call.function).bind(*call.args, **call.kwargs)
    arguments.apply_defaults()
    return Plan(finish=lambda _: functools.partial(_name_of, call.function, *arguments.args))


def _name_of(create_lookup: Function, frames_up: int, value: Any) -> str:
    # Counted from this frame, which the lookup takes for the builtin's caller.
    heights = (height for height, frame in enumerate(stack.frames(), 1) if not _is_added(frame))
    height = next((each for number, each in enumerate(heights) if number == frames_up), frames_up)
    return create_lookup(height)(value)


def _is_added(frame: Any) -> bool:
    """A wrapper hands a call to a mode through a function of torch, where a builtin does so without a frame."""
    return stack.is_ours(frame.f_back if frame.f_code.co_name == "handle_torch_function" else frame)
