"""Lets transformers' JSON writers take dtypes, NumPy values and tensors.

Each writer's module gets its own view of `json`. The real one stays as it is, because libraries probe it.
This file must not import torch: tokenizers and configs are used without it.
"""

from __future__ import annotations

import json
import sys
from types import ModuleType
from typing import IO, Any

from dtype_autofix import notices
from dtype_autofix.wrapping import Change, ModuleView, Wrap

from . import PATCH


def changes(module: ModuleType) -> list[Change]:
    # Which modules write JSON differs between releases.
    return [Wrap(module, "json", _Json)] if hasattr(module, "json") else []


class _Json(ModuleView):
    def dumps(self, obj: Any, **options: Any) -> str:
        try:
            return json.dumps(obj, **options)
        except TypeError:
            found: dict[str, str] = {}
            plain = _plain(obj, found)
            if not found:
                raise
        text = json.dumps(plain, **options)
        for kind, used in found.items():
            notices.repairing(PATCH.id, "a value that JSON has no form for", kind, used)
        return text

    def dump(self, obj: Any, fp: IO[str], **options: Any) -> None:
        fp.write(self.dumps(obj, **options))


def _plain(value: Any, found: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {_plain_key(key, found): _plain(item, found) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item, found) for item in value]
    if isinstance(value, (str, int, float)):  # np.float64 and np.str_ among them, which JSON takes.
        return value
    plain = _converted(value)
    if plain is value:
        return value
    found[type(value).__name__] = type(plain).__name__
    return _plain(plain, found)


def _plain_key(key: Any, found: dict[str, str]) -> Any:
    return key if isinstance(key, tuple) else _plain(key, found)


def _converted(value: Any) -> Any:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(value, torch.dtype):
        return notices.dtype_name(value)
    if torch and isinstance(value, torch.Tensor):
        return value.tolist()
    if numpy and (isinstance(value, numpy.dtype) or (isinstance(value, type) and issubclass(value, numpy.generic))):
        return numpy.dtype(value).name
    if numpy and isinstance(value, (numpy.ndarray, numpy.generic)):
        plain = value.tolist()
        return value if isinstance(plain, numpy.generic) else plain  # np.longdouble has no Python form.
    return value
