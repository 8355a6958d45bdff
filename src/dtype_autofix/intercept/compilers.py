"""Introduces a builtin's wrapper to the parts of torch that know builtins by their type or their identity."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import types
from types import ModuleType
from typing import Any

from dtype_autofix.core import engine, gates, registry
from dtype_autofix.intercept import dispatch, targets
from dtype_autofix.intercept.calls import Call, Function, Plan
from dtype_autofix.intercept.views import View

_originals: dict[int, Function] = {}
"""By the id of their wrappers."""


def introduce(wrapper: Function, original: Function) -> None:
    if not _originals:
        _adapt_torch()
    _originals[id(wrapper)] = original
    # Where a builtin is wrapped late, these may have listed the original already.
    for name in "torch.overrides", "torch.utils._device", "torch._dynamo.trace_rules", "torch._dynamo.variables.torch":
        for table in _cached_functions(sys.modules[name]) if name in sys.modules else ():
            table.cache_clear()
    engine.when_imported("torch.jit._builtins", lambda jit: _register_operator(jit, wrapper, original))
    engine.when_imported("torch._dynamo", lambda dynamo: _allow_in_graph(dynamo, wrapper, original))


def _adapt_torch() -> None:
    engine.when_imported("torch.jit._recursive", lambda jit: View(jit, "inspect", isfunction=_is_python).apply())
    for name in "torch.fx.operator_schemas", "torch._dynamo.trace_rules":
        engine.when_imported(name, _count_wrappers_as_builtins)
    engine.when_imported("torch._functorch._aot_autograd.autograd_cache", _keep_cacheable)


@functools.cache
def _cached_functions(module: ModuleType) -> list[Any]:
    classes = [value for value in vars(module).values() if issubclass(type(value), type)]
    members = [value for owner in (module, *classes) for value in vars(owner).values()]
    functions = [value.__func__ if type(value) is staticmethod else value for value in members]
    return [function for function in functions if type(function).__name__ == "_lru_cache_wrapper"]


def _register_operator(jit: ModuleType, wrapper: Function, original: Function) -> None:
    if operator := jit._find_builtin(original):
        jit._register_builtin(wrapper, operator)


def _allow_in_graph(dynamo: ModuleType, wrapper: Function, original: Function) -> None:
    """Dynamo keeps the wrapper as one node, and runs it on fake tensors. The original has lost its name to it."""
    if inspect.isbuiltin(original):
        dynamo.allow_in_graph([wrapper, original])


def _is_python(value: Any) -> bool:
    return inspect.isfunction(value) and id(value) not in _originals


def _count_wrappers_as_builtins(module: ModuleType) -> None:
    class Either(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(_originals.get(id(value), value), getattr(types, cls.__name__))

    names = "BuiltinFunctionType", "MethodDescriptorType", "WrapperDescriptorType"
    View(module, "types", **{name: Either(name, (), {}) for name in names}).apply()


def _keep_cacheable(cache: ModuleType) -> None:
    """torch.compile caches no graph with a Python function that it does not know, so every start would be cold."""
    targets.watch(cache.AOTAutogradCacheDetails, "__init__", dispatch.AFTER, _add_settings_to_key)
    targets.watch(cache, "check_node_safe", dispatch.BEFORE, _show_the_original)


def _add_settings_to_key(call: Call) -> None:
    call.args[0].dtype_autofix = _settings_text()


@functools.cache
def _settings_text() -> str:
    """A graph that was compiled under other rules holds other repairs, so it must not be served from the cache."""
    settings, version = registry.current_settings(), gates.installed_version("dtype-autofix")
    return f"{version} {settings.mode} -{sorted(settings.disabled)} +{sorted(settings.enabled)}"


def _show_the_original(call: Call) -> Plan | None:
    node, *rest = call.args
    if id(node.target) not in _originals:
        return None
    node = copy.copy(node)
    node.target = _originals[id(node.target)]
    return Plan(call=call._replace(args=(node, *rest)))
