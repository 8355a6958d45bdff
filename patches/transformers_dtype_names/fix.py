"""Reads a dtype's name where transformers wants a torch.dtype, and `dtype=` where it wants `torch_dtype=`.

This file imports torch only once it has met a name: configs are used without it.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from dtype_autofix.authoring import Call, Change, Plan, Repair, before, has_release

from . import names_in_torch

_KNOWS_DTYPE_KEYWORD = has_release("transformers", ">=4.56")
_KEYWORDS = ("dtype", "torch_dtype") if _KNOWS_DTYPE_KEYWORD else ("torch_dtype",)
# The first release of each method that reads "bfloat16". None reads "torch.bfloat16".
_READS_BARE_NAMES = {"from_pretrained": ">=4.42", "_from_config": ">=4.49"}
_ERRORS = (TypeError, ValueError, AttributeError)
"""Releases differ in which of them they raise. Code that supports several tries `dtype=`, and catches it."""


def changes(module: ModuleType) -> Iterator[Change]:
    # Before the call, since one form raises nothing, and a load that fails leaves torch's default dtype changed.
    if module.__name__ == "transformers.modeling_utils":
        for method, releases in _READS_BARE_NAMES.items():
            reads_bare_names = has_release("transformers", releases)
            yield before(module.PreTrainedModel, method, functools.partial(_mend_builder, reads_bare_names))
    elif module.__name__ == "transformers.configuration_utils":
        config = getattr(module, "PreTrainedConfig", None) or module.PretrainedConfig
        yield before(config, "from_dict", _mend_config_reader)
    elif _KNOWS_DTYPE_KEYWORD:
        return
    elif module.__name__ == "torch":
        yield from names_in_torch.changes(module)
    else:
        yield before(module, "pipeline", _mend_pipeline)


def _mend_builder(reads_bare_names: bool, call: Call) -> Plan | None:
    repairs: list[Repair] = []
    kwargs = call.kwargs
    if not _KNOWS_DTYPE_KEYWORD and "dtype" in kwargs and not _takes_dtype(call.args[0]):
        kwargs = _with_keyword_renamed(kwargs, repairs)
    kwargs = _with_names_read(kwargs, repairs, only_qualified=reads_bare_names)
    if not repairs:
        return None
    dtype, config = kwargs.get("torch_dtype"), kwargs.get("config")
    # The auto classes copy a correct keyword into the config that they pass here.
    copies = dtype not in (None, "auto") and "torch_dtype" in getattr(config, "__dict__", ())
    commit = functools.partial(setattr, config, "torch_dtype", dtype) if copies else None
    return Plan(repairs, commit, call=call._replace(kwargs=kwargs), averts=_ERRORS)


def _mend_config_reader(call: Call) -> Plan | None:
    repairs: list[Repair] = []
    if not isinstance(settings := call.get("config_dict"), dict):
        return None
    if not _KNOWS_DTYPE_KEYWORD:
        names_in_torch.note_config(settings)
    call = call._replace(kwargs=_with_names_read(call.kwargs, repairs))
    call = call.replace(config_dict=_with_names_read(settings, repairs))
    # A config that a newer release saved has a field of this name, which would swallow the keyword.
    swallows_keyword = (
        not _KNOWS_DTYPE_KEYWORD
        and call.kwargs.get("return_unused_kwargs")
        and "dtype" in call.kwargs
        and "dtype" in settings
        and "torch_dtype" not in settings
        and "dtype" not in inspect.signature(call.args[0].__init__).parameters
    )
    if not swallows_keyword:
        return Plan(repairs, call=call, averts=_ERRORS) if repairs else None
    dtype = call.kwargs.pop("dtype")
    return Plan(repairs, call=call, finish=lambda result: (result[0], {**result[1], "dtype": dtype}))


def _mend_pipeline(call: Call) -> Plan | None:
    if "dtype" not in call.kwargs or "pipeline_class" in call.kwargs or call.kwargs.get("trust_remote_code"):
        return None
    repairs: list[Repair] = []
    kwargs = _with_keyword_renamed(call.kwargs, repairs)
    return Plan(repairs, call=call._replace(kwargs=kwargs), averts=_ERRORS)


def _takes_dtype(model_class: Any) -> bool:
    parameters = inspect.signature(model_class.__init__).parameters
    has_own_code = not model_class.__module__.startswith("transformers.")
    return "dtype" in parameters or (has_own_code and any(p.kind is p.VAR_KEYWORD for p in parameters.values()))


def _with_keyword_renamed(kwargs: dict[str, Any], repairs: list[Repair]) -> dict[str, Any]:
    # Two different dtypes have no single reading, so transformers gets both and raises.
    if kwargs.get("torch_dtype") not in (None, kwargs["dtype"]):
        return kwargs
    repairs.append(Repair("a keyword from transformers 4.56", "dtype=", "torch_dtype="))
    return {**{name: value for name, value in kwargs.items() if name != "dtype"}, "torch_dtype": kwargs["dtype"]}


def _with_names_read(options: dict[str, Any], repairs: list[Repair], only_qualified: bool = True) -> dict[str, Any]:
    for keyword in _KEYWORDS:
        name = options.get(keyword)
        if isinstance(name, str) and name != "auto" and (name.startswith("torch.") or not only_qualified):
            import torch

            if isinstance(dtype := getattr(torch, name.removeprefix("torch."), None), torch.dtype):
                repairs.append(Repair("a dtype's name", "str", dtype))
                options = {**options, keyword: dtype}
    return options
