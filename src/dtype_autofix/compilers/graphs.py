"""Lets dynamo and fx take a wrapper for its builtin, so that a healthy program's graphs stay the same."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import types
from types import ModuleType
from typing import Any

from dtype_autofix.core import gates, registry
from dtype_autofix.intercept import targets
from dtype_autofix.intercept.calls import AFTER, BEFORE, ON_REFUSAL, Call, Plan
from dtype_autofix.intercept.hooks import Hooks
from dtype_autofix.intercept.views import View

_GETS_AN_ATTRIBUTE = {"var_getattr", "tp_getattro_impl"}
"""One method of dynamo, which has the second name from torch 2.14."""


def register_wrappers(hooks: Hooks) -> None:
    for name in "torch.fx.node", "torch.fx.operator_schemas", "torch._dynamo.trace_rules":
        hooks.when_imported(name, functools.partial(_count_wrappers_as_builtins, hooks))
    hooks.when_imported("torch._dynamo", functools.partial(_adapt_dynamo, hooks))
    hooks.when_imported("torch._functorch._aot_autograd.autograd_cache", functools.partial(_keep_cacheable, hooks))


def _count_wrappers_as_builtins(hooks: Hooks, module: ModuleType) -> None:
    class Either(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(targets.builtin_behind(value) or value, getattr(types, cls.__name__))

    names = "BuiltinFunctionType", "MethodDescriptorType", "WrapperDescriptorType"
    hooks.replace(module, "types", View(module, "types", **{name: Either(name, (), {}) for name in names}))


def _adapt_dynamo(hooks: Hooks, dynamo: ModuleType) -> None:
    for wrapper, original in targets.wrapped_builtins():
        # Dynamo keeps the wrapper as one node, and runs it on fake tensors. The original has lost its name to it.
        if inspect.isbuiltin(original):
            dynamo.allow_in_graph([wrapper, original])
    if hasattr(getattr(dynamo, "trace_rules", None), "check_verbose"):
        hooks.add(dynamo.trace_rules, "check_verbose", BEFORE, _skip_as_a_builtin, _is_about_a_wrapper)
        hooks.add(dynamo.trace_rules, "check_verbose", ON_REFUSAL, _skip_if_called_as_a_method)
    variables = sys.modules.get("torch._dynamo.variables.torch_function")
    subclasses = getattr(variables, "TensorWithTFOverrideVariable", None)
    for name in _GETS_AN_ATTRIBUTE.intersection(vars(subclasses) if subclasses else ()):
        hooks.add(subclasses, name, BEFORE, functools.partial(_get_as_a_method, subclasses, name))


def _is_about_a_wrapper(function: Any = None, *_: Any, **__: Any) -> bool:
    return bool(targets.builtin_behind(function))


def _skip_as_a_builtin(call: Call) -> Plan:
    """Dynamo does not expect a function that it keeps as a node to be compiled itself, or called as a method."""
    return Plan(call=Call(sys.modules["torch._dynamo.trace_rules"].SkipResult, (True, "it wraps a builtin"), {}))


def _skip_if_called_as_a_method(call: Call) -> Plan | None:
    return _skip_as_a_builtin(call) if isinstance(call.error, AssertionError) and "InGraph" in str(call.error) else None


def _get_as_a_method(owner: Any, getter: str, call: Call) -> Plan | None:
    """On a subclass, dynamo takes any attribute of Tensor that is not a builtin method for a property."""
    variable, _, name = call.args
    if not inspect.ismethoddescriptor(targets.builtin_behind(inspect.getattr_static(variable.class_type, name, None))):
        return None
    return Plan(call=Call(getattr(super(owner, variable), getter), call.args[1:], {}))


def _keep_cacheable(hooks: Hooks, cache: ModuleType) -> None:
    """torch.compile caches no graph with a Python function that it does not know, so every start would be cold."""
    hooks.add(cache.AOTAutogradCacheDetails, "__init__", AFTER, _add_settings_to_key)
    hooks.add(cache, "check_node_safe", BEFORE, _show_the_original)


def _add_settings_to_key(call: Call) -> None:
    call.args[0].dtype_autofix = _settings_text()


@functools.cache
def _settings_text() -> str:
    """A graph that was compiled under other rules holds other repairs, so it must not be served from the cache."""
    settings, version = registry.current_settings(), gates.installed_version("dtype-autofix")
    return f"{version} {settings.mode} -{sorted(settings.disabled)} +{sorted(settings.enabled)}"


def _show_the_original(call: Call) -> Plan | None:
    node, *rest = call.args
    if not (original := targets.builtin_behind(node.target)):
        return None
    node = copy.copy(node)
    node.target = original
    return Plan(call=call._replace(args=(node, *rest)))
