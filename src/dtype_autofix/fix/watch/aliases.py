"""Notices writes to memory that a tensor shares with an array or another tensor. A cast's copy would miss them."""

from __future__ import annotations

import contextlib

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dtype_autofix.core.tensors import base_of
from dtype_autofix.fix.watch import digests
from dtype_autofix.fix.watch.flow import Value

_samples = WeakIdKeyDictionary()


def remember(tensor: Tensor, value: Value) -> None:
    value.is_an_alias = True
    if value.has_an_edit:
        _samples[tensor] = value, _text_of(tensor)


def check(tensor: Tensor) -> None:
    for each in tensor, base_of(tensor):
        value, sample = _samples.get(each, (None, ""))
        if value and value.open_targets() and _text_of(each) != sample:
            value.rule_out(value.targets)


def _text_of(tensor: Tensor) -> str:
    """As text, NaN equals itself."""
    with contextlib.suppress(RuntimeError):  # Under vmap, or on the meta device.
        return repr(digests.sample_of(tensor).tolist())
    return ""
