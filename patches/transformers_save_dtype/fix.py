"""Keeps `config.dtype` a torch.dtype after save_pretrained has turned it into text.

The text stays in the config, so every file that is written later is the same to the byte. Only reading the attribute
gives the dtype. So a program that saves and never reads it has met no fault, and hears nothing.
"""

from __future__ import annotations

import copy
import functools
import inspect
import re
from types import ModuleType
from typing import Any, NamedTuple

import torch
import wrapt

from dtype_autofix.authoring import Call, Change, Function, Plan, Repair, announce, before, dynamo, has_release, stack

from . import PATCH

_LOADER_READS_TEXT = has_release("transformers", ">=5")
_HANDS_THE_READ_ON = ("__getattribute__", "torch_dtype")
_WALKS_OVER_ATTRIBUTES = re.compile(r".*\.configuration_utils|(huggingface_hub\.)?dataclasses|copy|inspect|pprint")


class _Meaning(NamedTuple):
    dtype: torch.dtype
    follows_weights: bool
    """The config had no dtype before it was first saved."""


# A string is known by its identity. That survives copy.deepcopy, and no text of the user's own shares it.
_texts: dict[tuple[str, _Meaning], str] = {}
_meanings: list[tuple[str, _Meaning]] = []


def changes(module: ModuleType) -> list[Change]:
    return [
        before(module, "PreTrainedModel.save_pretrained", functools.partial(_watch_save, module.unwrap_model)),
        before(module, "PreTrainedModel.from_pretrained", _show_what_was_saved, when=lambda *_, **__: _meanings),
    ]


def _watch_save(unwrap_model: Function, call: Call) -> Plan:
    config = unwrap_model(call.args[0]).config
    name = _field_of(vars(config))
    return Plan(cleanup=functools.partial(_remember, config, name, vars(config).get(name)))


def _remember(config: Any, name: str, earlier: Any) -> None:
    text = vars(config).get(name)
    if text is earlier or not isinstance(text, str) or not isinstance(saved := getattr(torch, text, None), torch.dtype):
        return
    meaning = _Meaning(earlier, False) if isinstance(earlier, torch.dtype) else _meaning_of(earlier)
    if earlier is None or (meaning and meaning.follows_weights):
        meaning = _Meaning(saved, True)
    if meaning is None:
        return
    vars(config)[name] = _text_that_means(text, meaning)
    if not isinstance(inspect.getattr_static(type(config), name, None), property):
        wrapt.apply_patch(type(config), name, _attribute(name))


def _text_that_means(text: str, meaning: _Meaning) -> str:
    if (text, meaning) not in _texts:
        _meanings.append((_texts.setdefault((text, meaning), text.encode().decode()), meaning))
    return _texts[text, meaning]


def _show_what_was_saved(call: Call) -> Plan | None:
    """The model may have been cast before it was saved, and then the earlier dtype is not that of the checkpoint."""
    fields = getattr(config := call.kwargs.get("config"), "__dict__", {})
    name = _field_of(fields)
    if not (meaning := _meaning_of(text := fields.get(name, ""))):
        return None
    saved = _Meaning(getattr(torch, text), True)
    if not _LOADER_READS_TEXT and meaning.dtype is saved.dtype:
        return None
    config = copy.copy(config)
    vars(config)[name] = text.encode().decode() if _LOADER_READS_TEXT else _text_that_means(text, saved)
    return Plan(call=call._replace(kwargs={**call.kwargs, "config": config}))


def _field_of(fields: dict[str, Any]) -> str:
    """From 4.56 torch_dtype is a property that logs a deprecation."""
    return "torch_dtype" if "torch_dtype" in fields else "dtype"


def _meaning_of(value: Any) -> _Meaning | None:
    for text, meaning in _meanings:
        if text is value:
            return meaning
    return None


def _attribute(name: str) -> property:
    def read(config: Any) -> Any:
        value = config.__dict__.get(name)
        meaning = _meaning_of(value) if isinstance(value, str) else None
        if meaning is None or _read_by_the_config_itself():
            return value
        _announce(meaning.dtype)
        return meaning.dtype

    def write(config: Any, value: Any) -> None:
        config.__dict__[name] = value

    def delete(config: Any) -> None:
        del config.__dict__[name]

    return property(read, write, delete)


@dynamo.runs_when_traced
def _announce(dtype: torch.dtype) -> bool:
    announce(PATCH.id, Repair("the config's dtype, which save_pretrained made text", "str", dtype))
    return True


@dynamo.runs_when_traced
def _read_by_the_config_itself() -> bool:
    """A config is walked over to be validated, printed, compared, copied or saved. The text is right for that."""
    readers = (each for each in stack.frames_outside() if each.f_code.co_name not in _HANDS_THE_READ_ON)
    frame = next(readers, None)
    if frame is None or frame.f_code.co_name in ("__eq__", "__ne__", "__hash__", "__repr__"):
        return frame is not None
    return bool(_WALKS_OVER_ATTRIBUTES.fullmatch(stack.module_name(frame)))
