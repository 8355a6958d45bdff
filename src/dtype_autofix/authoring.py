"""The one module that a patch imports from. docs/adding-a-patch.md shows how its names fit together.

A declaration is also read by the commands, which never import torch. So the helpers that need it load on first use.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from dtype_autofix.context import dynamo
from dtype_autofix.core import wordings
from dtype_autofix.core.engine import Change
from dtype_autofix.core.events import PREFIX, Diagnostic, Repair, dtype_name, size_in_words
from dtype_autofix.core.gates import has_release
from dtype_autofix.core.registry import Advice, Patch
from dtype_autofix.core.tensors import tensors_in
from dtype_autofix.intercept import fallbacks
from dtype_autofix.intercept.calls import Call, Decline, Function, Plan
from dtype_autofix.intercept.faults import announce, announce_later, warn_of
from dtype_autofix.intercept.guard import DeliberateError, RetryInOuterRule
from dtype_autofix.intercept.rules import after, before, on_refusal, reserve, spellings
from dtype_autofix.intercept.views import View
from dtype_autofix.source import stack

if TYPE_CHECKING:
    from dtype_autofix.context import autocast, shards, tracers
    from dtype_autofix.intercept import optimizers
    from dtype_autofix.numerics import (
        attention,
        casting,
        epsilon,
        ids,
        information,
        layers,
        master_weights,
        narrowing,
        operands,
        promotion,
        resumes,
        totals,
        values,
        view_copies,
    )
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        folders = {"autocast": "context", "shards": "context", "tracers": "context", "optimizers": "intercept"}
        return importlib.import_module(f"dtype_autofix.{folders.get(name, 'numerics')}.{name}")


# fmt: off
__all__ = [  # noqa: RUF022 (grouped by use)
    # The declaration.
    "Patch", "Advice", "wordings",
    # Which calls a rule sees.
    "Change", "on_refusal", "before", "after", "reserve", "spellings", "has_release", "optimizers", "View",
    # What a rule is given, and what it returns or raises.
    "Call", "Function", "Plan", "Repair", "Decline", "DeliberateError", "RetryInOuterRule",
    # What is said outside a plan.
    "announce", "announce_later", "warn_of", "Diagnostic", "PREFIX", "dtype_name", "size_in_words",
    # What is going on around the call.
    "autocast", "dynamo", "shards", "tracers", "stack", "fallbacks",
    # Arithmetic that several patches share.
    "casting", "values", "operands", "promotion", "narrowing", "information", "totals", "ids", "tensors_in",
    "attention", "layers", "epsilon", "master_weights", "resumes", "view_copies",
]
# fmt: on
