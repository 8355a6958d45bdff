"""Makes a Python function pass for one of torch's builtins, wherever torch tells the two apart."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from dtype_autofix import engine, gates, registry
from dtype_autofix.notices import runs_when_traced
from dtype_autofix.tensors.tracing import RELEASE
from dtype_autofix.wrapping import Function, ModuleView, Wrap, passing_for


def passing_for_builtin(original: Function, wrapper: Function, qualified_name: str) -> Function:
    """Like `passing_for`, for a function that TorchScript knows as an operator. Most are written in C++.

    Bind the result to every name that the builtin has, so that `func is F.name` tests and pickling still hold.
    """
    is_python = inspect.isfunction(inspect.unwrap(original))
    function = passing_for(original, wrapper, host=original if is_python else torch.nn.functional.relu)
    # Pickle finds a function by these. A method of Tensor comes with those of the C++ base class.
    function.__qualname__ = qualified_name
    if qualified_name.startswith("Tensor."):
        function.__module__ = "torch"
    if operator := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(function, operator)
        if scripter := getattr(torch.jit, "_recursive", None):
            Wrap(scripter, "inspect", _ScriptersInspect).apply("builtins")
    name = f"{function.__module__}.{function.__name__}"
    engine.when_imported("torch._inductor.config", functools.partial(_keep_cacheable, name))
    if inspect.isbuiltin(original) and RELEASE >= (2, 4):
        # Dynamo knows torch's functions by name, and meets the nameless original wherever it inlines the wrapper.
        engine.when_imported("torch._dynamo", lambda dynamo: dynamo.allow_in_graph(original))
    return function


class _ScriptersInspect(ModuleView):
    """TorchScript would look for the source of a wrapper that a module keeps as an attribute."""

    def isfunction(self, value: Any) -> bool:
        return inspect.isfunction(value) and not _wraps_builtin(value)


def _wraps_builtin(function: Function) -> bool:
    return inspect.isbuiltin(inspect.unwrap(function)) and torch.jit._builtins._find_builtin(function) is not None


def _keep_cacheable(name: str, config: Any) -> None:
    """torch.compile caches no graph with a Python function that it does not know, so every start would be cold.

    The text joins the cache's key, so a graph that was compiled under other rules is not used.
    """
    if hasattr(config, "unsafe_marked_cacheable_functions"):
        settings, version = registry.current_settings(), gates.installed_version("dtype-autofix")
        rules = f"dtype-autofix {version} {settings.mode} -{sorted(settings.disabled)} +{sorted(settings.enabled)}"
        config.unsafe_marked_cacheable_functions = {**config.unsafe_marked_cacheable_functions, name: rules}


def was_bound(args: tuple[Any, ...], name: str) -> bool:
    """A builtin that is kept as a class attribute does not bind self, but the function that stands for it does.

    Call again without self, and by torch's name for the function, which is how dynamo knows it.
    """
    return (
        bool(args) and not isinstance(args[0], (Tensor, str, tuple, list)) and _keeps_as_attribute(type(args[0]), name)
    )


@runs_when_traced
def _keeps_as_attribute(kind: type, name: str) -> bool:
    functions = (value for owner in kind.__mro__ for value in vars(owner).values() if inspect.isfunction(value))
    return any(function.__name__ == name and inspect.isbuiltin(inspect.unwrap(function)) for function in functions)
