"""Reads a dtype's name where transformers wants a torch.dtype, and `dtype=` where it wants `torch_dtype=`.

This file imports torch only once it has met a name: configs are used without it.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from dtype_autofix import gates, notices
from dtype_autofix.wrapping import Change, Function, Wrap

from . import PATCH

_VERSION = gates.installed_version("transformers") or gates.UNKNOWN
_KNOWS_DTYPE_KEYWORD = gates.in_range(_VERSION, ">=4.56")
_KEYWORDS = ("dtype", "torch_dtype") if _KNOWS_DTYPE_KEYWORD else ("torch_dtype",)
# The first release of each method that reads "bfloat16". None reads "torch.bfloat16".
_READS_BARE_NAMES = {"from_pretrained": ">=4.42", "_from_config": ">=4.49"}


def changes(module: ModuleType) -> Iterator[Change]:
    if module.__name__ == "transformers.modeling_utils":
        for method, releases in _READS_BARE_NAMES.items():
            reads_bare_names = gates.in_range(_VERSION, releases)
            yield Wrap(module.PreTrainedModel, method, functools.partial(_wrap_builder, reads_bare_names))
    elif module.__name__ == "transformers.configuration_utils":
        config = getattr(module, "PreTrainedConfig", None) or module.PretrainedConfig
        yield Wrap(config, "from_dict", _wrap_config_reader)
    elif not _KNOWS_DTYPE_KEYWORD:
        yield Wrap(module, "pipeline", _wrap_pipeline)


def _wrap_builder(reads_bare_names: bool, original: Function) -> Function:
    def build(cls: Any, *args: Any, **kwargs: Any) -> Any:
        before = kwargs.get("torch_dtype")
        if not _KNOWS_DTYPE_KEYWORD and "dtype" in kwargs and not _takes_dtype(cls):
            _rename_keyword(kwargs)
        kwargs = _with_names_read(kwargs, only_qualified=reads_bare_names)
        dtype, config = kwargs.get("torch_dtype"), kwargs.get("config")
        # The auto classes copy a correct keyword into the config that they pass here.
        if dtype is not before and dtype != "auto" and config and "torch_dtype" in getattr(config, "__dict__", ()):
            config.torch_dtype = dtype
        return original(cls, *args, **kwargs)

    return build


def _wrap_config_reader(original: Function) -> Function:
    def from_dict(cls: Any, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        config_dict, kwargs = _with_names_read(config_dict), _with_names_read(kwargs)
        # A config that a newer release saved has a field of this name, which would swallow the keyword.
        swallows_keyword = (
            not _KNOWS_DTYPE_KEYWORD
            and kwargs.get("return_unused_kwargs")
            and "dtype" in kwargs
            and "dtype" in config_dict
            and "torch_dtype" not in config_dict
            and "dtype" not in inspect.signature(cls.__init__).parameters
        )
        if not swallows_keyword:
            return original(cls, config_dict, **kwargs)
        dtype = kwargs.pop("dtype")
        config, unused = original(cls, config_dict, **kwargs)
        return config, {**unused, "dtype": dtype}

    return from_dict


def _wrap_pipeline(original: Function) -> Function:
    def pipeline(*args: Any, **kwargs: Any) -> Any:
        if "dtype" in kwargs and "pipeline_class" not in kwargs and not kwargs.get("trust_remote_code"):
            _rename_keyword(kwargs)
        return original(*args, **kwargs)

    return pipeline


def _takes_dtype(model_class: Any) -> bool:
    parameters = inspect.signature(model_class.__init__).parameters
    has_own_code = not model_class.__module__.startswith("transformers.")
    return "dtype" in parameters or (has_own_code and any(p.kind is p.VAR_KEYWORD for p in parameters.values()))


def _rename_keyword(kwargs: dict[str, Any]) -> None:
    # Two different dtypes have no single reading, so transformers gets both and raises.
    if kwargs.get("torch_dtype") in (None, kwargs["dtype"]):
        notices.repairing(PATCH.id, "a keyword from transformers 4.56", "dtype=", "torch_dtype=")
        kwargs["torch_dtype"] = kwargs.pop("dtype")


def _with_names_read(options: dict[str, Any], only_qualified: bool = True) -> dict[str, Any]:
    for keyword in _KEYWORDS:
        name = options.get(keyword)
        if isinstance(name, str) and name != "auto" and (name.startswith("torch.") or not only_qualified):
            import torch

            if isinstance(dtype := getattr(torch, name.removeprefix("torch."), None), torch.dtype):
                notices.repairing(PATCH.id, "a dtype's name", "str", dtype)
                options = {**options, keyword: dtype}
    return options
