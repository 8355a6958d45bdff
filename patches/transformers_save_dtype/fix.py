"""Keeps `config.dtype` a torch.dtype after save_pretrained has turned it into text.

The text stays in the config, so every file that is written later is the same to the byte. Only reading the attribute
gives the dtype. So a program that saves and never reads it has met no fault, and hears nothing.
"""

from __future__ import annotations

import inspect
import sys
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import torch

from dtype_autofix import notices
from dtype_autofix.wrapping import Change, Function, Wrap

from . import PATCH

ID = PATCH.id


class _Meaning(NamedTuple):
    dtype: torch.dtype
    follows_weights: bool
    """The config had no dtype before it was first saved."""


# A string is known by its identity. That survives copy.deepcopy, and no text of the user's own shares it.
_texts: dict[tuple[str, _Meaning], str] = {}
_meanings: list[tuple[str, _Meaning]] = []


def changes(module: ModuleType) -> list[Change]:
    return [Wrap(module, "PreTrainedModel.save_pretrained", lambda original: _wrap(original, module.unwrap_model))]


def _wrap(original: Function, unwrap_model: Function) -> Function:
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        config = unwrap_model(self).config
        # From 4.56 torch_dtype is a property that logs a deprecation.
        name = "torch_dtype" if "torch_dtype" in vars(config) else "dtype"
        before = vars(config).get(name)
        try:
            return original(self, *args, **kwargs)
        finally:
            _remember(config, name, before)

    return save_pretrained


def _remember(config: Any, name: str, before: Any) -> None:
    text = vars(config).get(name)
    if text is before or not isinstance(text, str) or not isinstance(saved := getattr(torch, text, None), torch.dtype):
        return
    meaning = _Meaning(before, False) if isinstance(before, torch.dtype) else _meaning_of(before)
    if before is None or (meaning and meaning.follows_weights):
        meaning = _Meaning(saved, True)
    if meaning is None:
        return
    if (text, meaning) not in _texts:
        _meanings.append((_texts.setdefault((text, meaning), text.encode().decode()), meaning))
    vars(config)[name] = _texts[text, meaning]
    if not isinstance(inspect.getattr_static(type(config), name, None), property):
        setattr(type(config), name, _attribute(name))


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
        notices.repairing(ID, "the config's dtype, which save_pretrained made text", "str", meaning.dtype)
        return meaning.dtype

    def write(config: Any, value: Any) -> None:
        config.__dict__[name] = value

    def delete(config: Any) -> None:
        del config.__dict__[name]

    return property(read, write, delete)


@notices.runs_when_traced
def _read_by_the_config_itself() -> bool:
    """It walks over all its attributes to validate, print or save itself, and the text is right for that."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_name in ("__getattribute__", "torch_dtype"):
        frame = frame.f_back
    return frame is not None and str(frame.f_globals.get("__name__")).endswith(".configuration_utils")
