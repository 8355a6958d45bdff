"""Introduces a builtin's wrapper to the parts of torch that know builtins by their type or their identity."""

from __future__ import annotations

import copy
import functools
import inspect
import operator
import sys
import types
from collections import defaultdict
from types import ModuleType
from typing import Any

from dtype_autofix.core import engine, gates, registry
from dtype_autofix.intercept import dispatch, targets
from dtype_autofix.intercept.calls import Call, Function, Plan
from dtype_autofix.intercept.views import View

# torch fills these as it is imported, which is before anything is wrapped.
_TABLES_OF_BUILTINS = {
    "torch.nn.parameter": ["UninitializedTensorMixin._allowed_methods"],
    "torch.ao.quantization.utils": ["func_list"],
    "torch.ao.quantization.qconfig_mapping": ["_FIXED_QPARAMS_OP_TO_OBSERVER"],
    "torch.masked.maskedtensor.reductions": ["TORCH_REDUCE_MAP", "TORCH_REDUCE_FNS"],
    "torch._library.utils": ["_RANDOM_FUNCTIONS"],
    "torch._higher_order_ops.flex_gemm": ["FLEX_GEMM_OP_ALIASES"],
}
_GETS_AN_ATTRIBUTE = {"var_getattr", "tp_getattro_impl"}
"""One method of dynamo, which has the second name from torch 2.14."""
_originals: dict[int, Function] = {}
"""By the id of their wrappers."""
_wrappers: list[Function] = []
_listeners: dict[ModuleType, Function] = {}
"""The modules of torch that have to be told of each wrapper, with the function that tells them."""
_tables_with: defaultdict[int, list[Any]] = defaultdict(list)
"""By the id of each builtin that they list without its wrapper."""
_caches: list[Any] = []
"""Where a builtin is wrapped late, these functions of torch may have listed the original already."""


def introduce(wrapper: Function, original: Function) -> None:
    if not _originals:
        _adapt_torch()
    _originals[id(wrapper)] = original
    _wrappers.append(wrapper)
    for module, introduce_to in _listeners.items():
        introduce_to(module, wrapper, original)
    _add_to_tables(wrapper, original)
    for cache in _caches:
        cache.cache_clear()


def _adapt_torch() -> None:
    engine.when_imported("torch.jit._builtins", functools.partial(_add_listener, _register_operator))
    engine.when_imported("torch._dynamo", functools.partial(_add_listener, _allow_in_graph))
    for name in _TABLES_OF_BUILTINS:
        engine.when_imported(name, _find_tables)
    for name in "torch.overrides", "torch.utils._device", "torch._dynamo.trace_rules", "torch._dynamo.variables.torch":
        engine.when_imported(name, _find_caches)
    engine.when_imported("torch.jit._recursive", lambda jit: View(jit, "inspect", isfunction=_is_python).apply())
    for name in "torch.fx.node", "torch.fx.operator_schemas", "torch._dynamo.trace_rules":
        engine.when_imported(name, _count_wrappers_as_builtins)
    engine.when_imported("torch._dynamo", _adapt_dynamo)
    engine.when_imported("torch._functorch._aot_autograd.autograd_cache", _keep_cacheable)


def _add_listener(introduce_to: Function, module: ModuleType) -> None:
    for wrapper in list(_wrappers):
        introduce_to(module, wrapper, _originals[id(wrapper)])
    _listeners[module] = introduce_to


def _find_caches(module: ModuleType) -> None:
    classes = [value for value in vars(module).values() if issubclass(type(value), type)]
    members = [value for owner in (module, *classes) for value in vars(owner).values()]
    functions = [value.__func__ if type(value) is staticmethod else value for value in members]
    _caches.extend(function for function in functions if type(function).__name__ == "_lru_cache_wrapper")


def _find_tables(module: ModuleType) -> None:
    for name in _TABLES_OF_BUILTINS[module.__name__]:
        if name.partition(".")[0] in vars(module):  # Older releases lack some of them.
            table = operator.attrgetter(name)(module)
            for builtin in table:
                _tables_with[id(builtin)].append(table)
    for wrapper in list(_wrappers):
        _add_to_tables(wrapper, _originals[id(wrapper)])


def _add_to_tables(wrapper: Function, original: Function) -> None:
    for table in _tables_with.pop(id(original), ()):
        if isinstance(table, dict):
            table[wrapper] = table[original]
        else:
            table.append(wrapper) if isinstance(table, list) else table.add(wrapper)


def _adapt_dynamo(dynamo: ModuleType) -> None:
    if hasattr(getattr(dynamo, "trace_rules", None), "check_verbose"):
        targets.watch(dynamo.trace_rules, "check_verbose", dispatch.BEFORE, _skip_as_a_builtin)
        targets.watch(dynamo.trace_rules, "check_verbose", dispatch.ON_REFUSAL, _skip_as_a_builtin)
    subclasses = getattr(
        sys.modules.get("torch._dynamo.variables.torch_function"), "TensorWithTFOverrideVariable", None
    )
    for name in _GETS_AN_ATTRIBUTE.intersection(vars(subclasses) if subclasses else ()):
        targets.watch(subclasses, name, dispatch.BEFORE, functools.partial(_get_as_a_method, subclasses, name))


def _skip_as_a_builtin(call: Call) -> Plan | None:
    """Dynamo does not expect a function that it keeps as a node to be compiled itself, or called as a method."""
    is_a_method = isinstance(call.outcome, AssertionError) and "InGraph" in str(call.outcome)
    if not (is_a_method or any(id(value) in _originals for value in call.args[:1])):
        return None
    return Plan(call=Call(sys.modules["torch._dynamo.trace_rules"].SkipResult, (True, "it wraps a builtin"), {}))


def _get_as_a_method(owner: Any, getter: str, call: Call) -> Plan | None:
    """On a subclass, dynamo takes any attribute of Tensor that is not a builtin method for a property."""
    variable, _, name = call.args
    if not inspect.ismethoddescriptor(_originals.get(id(inspect.getattr_static(variable.class_type, name, None)))):
        return None
    return Plan(call=Call(getattr(super(owner, variable), getter), call.args[1:], {}))


def _register_operator(jit: ModuleType, wrapper: Function, original: Function) -> None:
    if name := jit._find_builtin(original):
        jit._register_builtin(wrapper, name)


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
