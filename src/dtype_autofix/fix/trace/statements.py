"""Records what `--precision` needs to edit whole statements: their variables' dtypes, and whether their results fit."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.context import autocast, tracers
from dtype_autofix.core.callsites import CallSite
from dtype_autofix.core.events import dtype_name
from dtype_autofix.core.tensors import is_layer
from dtype_autofix.edits import references
from dtype_autofix.edits.scope import Scope
from dtype_autofix.fix.records import CallId, CallResult, Lookup, ModelWeights, StatementRan
from dtype_autofix.numerics import casting
from dtype_autofix.recording.locations import absolute
from dtype_autofix.recording.sinks import Recorder
from dtype_autofix.source import flow_order, stack

ShadowOf = Callable[[Tensor], "Tensor | None"]


class StatementRecorder:
    def __init__(self, recorder: Recorder, shadow_of: ShadowOf) -> None:
        self._recorder, self._shadow_of = recorder, shadow_of
        self._seen: set[Hashable] = set()

    def before_call(self, call: CallId, operands: list[Any]) -> None:
        """A line may run for a float32 model first, and later for a half-precision one."""
        involves_half = autocast.is_on() or any(getattr(each, "dtype", None) in casting.HALVES for each in operands)
        if (key := (call, involves_half)) not in self._seen:
            self._seen.add(key)
            for frame in filter(stack.is_users, stack.frames()):
                if (key := (frame.f_code, frame.f_lineno, involves_half)) not in self._seen:  # type: ignore[assignment]
                    self._seen.add(key)
                    self._record(Scope(frame))

    def _record(self, scope: Scope) -> None:
        statement = next((each for each in flow_order.ancestors(scope.node) if isinstance(each, ast.stmt)), None)
        if statement := scope.node if isinstance(scope.node, ast.stmt) else statement:
            models = [(name, _size_of(model)) for name, model in references.models_in_reach(scope)]
            site, lookups = absolute(CallSite(scope.file, statement.lineno)), set(_lookups_in(scope, statement))
            self._recorder.write(StatementRan(site, tuple(sorted(lookups)), autocast.is_on(), tuple(models)))

    def after_call(self, call: CallId, result: Any) -> None:
        if type(result) is not Tensor or not result.is_floating_point() or tracers.values_are_hidden(result):
            return
        is_too_large = is_too_small = False
        if result.dtype is torch.float16 and (shadow := self._shadow_of(result)) is not None:
            rounded = shadow.half()
            is_too_large = bool((rounded.isinf() & shadow.isfinite() & ~(result.isinf() & (shadow < -1e8))).any())
            is_too_small = bool(((rounded == 0) & (shadow != 0)).any())
        self._recorder.write(CallResult(call, dtype_name(result.dtype), is_too_large, is_too_small))

    def note_a_model(self, call: CallId, model: Any) -> None:
        if self._recorder.is_new((call, id(model))):
            self._recorder.write(ModelWeights(type(model).__name__, _size_of(model), _size_of(model, torch.float32)))


def _size_of(model: Any, dtype: Any = None) -> int:
    weights = (each for each in model.parameters() if not torch.nn.parameter.is_lazy(each))
    return sum(each.numel() for each in weights if dtype in (None, each.dtype))


def _lookups_in(scope: Scope, statement: ast.stmt) -> Iterator[Lookup]:
    for node in flow_order.own_nodes(statement):
        if not isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)):
            continue
        value, code = scope.value_of(node), ast.unparse(node)
        if isinstance(value, torch.dtype):
            yield Lookup(code, "dtype", dtype_name(value))
        elif is_layer(value):
            yield Lookup(code, "layer", next((dtype_name(each.dtype) for each in value.parameters()), ""))
        elif isinstance(value, Tensor):
            is_a_buffer = isinstance(node, ast.Attribute) and node.attr in getattr(
                scope.value_of(node.value), "_buffers", ()
            )
            kind = "buffer" if is_a_buffer else "parameter" if isinstance(value, torch.nn.Parameter) else "tensor"
            yield Lookup(code, kind, dtype_name(value.dtype))
