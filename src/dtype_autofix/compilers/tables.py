"""Adds the wrappers to the tables of builtins that torch fills as it is imported, before anything is wrapped."""

from __future__ import annotations

import operator
import sys
from types import ModuleType
from typing import Any

from dtype_autofix.intercept import targets
from dtype_autofix.intercept.hooks import Hooks

_TABLES = {
    "torch.nn.parameter": ["UninitializedTensorMixin._allowed_methods"],
    "torch.ao.quantization.utils": ["func_list", "method_list"],
    "torch.ao.quantization.qconfig_mapping": ["_FIXED_QPARAMS_OP_TO_OBSERVER"],
    "torch.masked.maskedtensor.reductions": [
        "TORCH_REDUCE_MAP",
        "TORCH_REDUCE_FNS",
        "TENSOR_REDUCE_MAP",
        "TENSOR_REDUCE_FNS",
    ],
    "torch._library.utils": ["_RANDOM_FUNCTIONS"],
    "torch._higher_order_ops.flex_gemm": ["FLEX_GEMM_OP_ALIASES"],
}
# Where a builtin is wrapped late, the cached functions of these modules may have listed the original already.
_CACHE_THEIR_TABLES = (
    "torch.overrides",
    "torch.utils._device",
    "torch._dynamo.trace_rules",
    "torch._dynamo.variables.torch",
)


def register_wrappers(hooks: Hooks) -> None:
    for name in _TABLES:
        hooks.when_imported(name, _add_to_tables)
    for name in _CACHE_THEIR_TABLES:
        hooks.when_imported(name, _clear_caches)


def clear_caches() -> None:
    """Make torch list its functions again, after a wrapper has been taken out."""
    for module in filter(None, map(sys.modules.get, _CACHE_THEIR_TABLES)):
        _clear_caches(module)


def _add_to_tables(module: ModuleType) -> None:
    for name in _TABLES[module.__name__]:
        if name.partition(".")[0] not in vars(module):  # Older releases lack some of them.
            continue
        table = operator.attrgetter(name)(module)
        listed = set(map(id, table))
        for wrapper, original in targets.wrapped_builtins():
            if id(original) not in listed or id(wrapper) in listed:
                continue
            if isinstance(table, dict):
                table[wrapper] = table[original]
            else:
                table.append(wrapper) if isinstance(table, list) else table.add(wrapper)


def _clear_caches(module: ModuleType) -> None:
    classes = [value for value in vars(module).values() if issubclass(type(value), type)]
    for value in [value for owner in (module, *classes) for value in vars(owner).values()]:
        function: Any = value.__func__ if type(value) is staticmethod else value
        if type(function).__name__ == "_lru_cache_wrapper":
            function.cache_clear()
