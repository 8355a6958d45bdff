"""Runs one call of an operator again on the shadows of its operands, and measures the drift of its results."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from dtype_autofix.core.tensors import tensors_in
from dtype_autofix.diagnosis import operators, reads
from dtype_autofix.diagnosis.notes import address_of
from dtype_autofix.diagnosis.operators import OperatorCall
from dtype_autofix.diagnosis.plain_tensors import is_whole
from dtype_autofix.diagnosis.reads import Reader
from dtype_autofix.diagnosis.shadows import drift, fused_attention, history
from dtype_autofix.diagnosis.shadows.history import History
from dtype_autofix.diagnosis.shadows.store import WIDER, Shadow, ShadowStore, as_real, can_have_a_shadow
from dtype_autofix.diagnosis.shadows.table import DriftTables
from dtype_autofix.diagnosis.state import SharedState
from dtype_autofix.recording.findings import Gap
from dtype_autofix.recording.samples import sample_of

_OVERWRITING = ("copy", "fill", "zero")
_COPYING = ("embedding", "index", "index_select", "gather", "clone", "zeros", "zeros_like", "ones", "ones_like")
_WORK_SPACE = frozenset(["workspace", "reserve", "reserveSpace"])
"""A forward leaves these for its backward, in a layout that depends on the dtype."""
_SCALERS_FLAG = "found_inf"
"""Whether a step is skipped is the program's choice."""
_NUDGE = 2.0**-20
"""About the error that a float32 value has gathered."""


class ShadowedCall:
    """One call, with the shadows that its operands had before it ran."""

    def __init__(self, call: OperatorCall, state: SharedState, shadows: ShadowStore, tables: DriftTables) -> None:
        self.call, self._state, self._store, self._tables = call, state, shadows, tables
        self.written, self._tensors, self._written_values = [], call.inputs, []
        if written := call.operator.written:
            self.written = call.tensors_called(written)
            self._written_values = call.tensors_called([name for name in written if name != _SCALERS_FLAG])
            self._tensors = [*call.inputs, *call.tensors_called(["out"])]
        self._shadowed: dict[int, tuple[Tensor, Shadow]] = {}
        self._histories: dict[int, History] = {}
        self._are_readable = True
        for tensor in self._tensors:
            if (notes := state.notes.notes_for(tensor)) is None:
                self._are_readable = False
            elif (shadow := notes.shadow) and shadow.fits(tensor):
                self._shadowed[id(tensor)], self._histories[id(tensor)] = (tensor, shadow), shadow.history

    def history_of(self, tensor: Tensor) -> History | None:
        return self._histories.get(id(tensor))

    def targets(self) -> list[Tensor]:
        """Those that are written, and whose shadows are written too. An empty `out` becomes one as it is resized."""
        return list(filter(can_have_a_shadow, self._written_values))

    def rows(self) -> list[list[Tensor]]:
        """The tensors whose values go into a result. An operator for lists has a row for each of their positions."""
        call, operator = self.call, self.call.operator
        first = int(operator.is_in_place and operator.name in _OVERWRITING)
        has_lists = operator.is_for_lists or (operator.is_in_place and type(call.args[0]) is list)
        return [row.inputs[first:] for row in call.rows()] if has_lists else [call.inputs[first:]]

    def before_op(self) -> None:
        """Keep what an in-place operator is about to overwrite."""
        self._earlier = [(each, shadow, shadow.sample_of_storage(each)) for each, shadow in self._shadowed.values()]
        if self.written:
            self._earlier = [(each, shadow, fingerprint.clone()) for each, shadow, fingerprint in self._earlier]
            if self._can_be_followed() and self._needs_shadows(self.targets()):
                self._give_shadows_to_targets()

    def after_op(self, returned: Any) -> Reader:
        results = [returned] if type(returned) is Tensor else list(tensors_in(returned))
        if not self._can_be_followed() or None in map(self._state.notes.notes_for, results):
            return self._give_up(results)
        targets = self.targets() if self.written else []
        if not self._needs_shadows([*results, *targets]):
            return self._store.restart_all(self.written)
        if targets:
            self._give_shadows_to_targets()  # `out` may have been resized.
        if (wide_results := self._run_on_shadows(returned, self._wide_operand)) is None:
            return self._give_up(results)
        made = [(position, each, self._shadowed[id(each)][1]) for position, each in enumerate(targets)]
        made += self._store_results(returned, wide_results)
        samples = [_samples_of(tensor, shadow) for _, tensor, shadow in made]

        values = yield [*(fingerprint for _, _, fingerprint in self._earlier), *itertools.chain(*samples)]
        stale = [tensor for (tensor, shadow, _), now in zip(self._earlier, values) if shadow.is_stale(now)]
        if stale:
            return (yield from self._follow_without(stale, [tensor for _, tensor, _ in made], returned))
        rows, remaining = self.rows(), iter(values[len(self._earlier) :])
        for (position, tensor, shadow), own in zip(made, samples):
            real, wide, *fingerprint = itertools.islice(remaining, len(own))
            shadow.note_a_write(fingerprint[0] if fingerprint else real)
            sources = rows[position % len(rows)]
            self._measure(tensor, shadow, sources, real, wide)
            if shadow.history and self._is_only_rounding(returned, position, shadow, sources):
                shadow.history.is_zero = True
        return None

    def _can_be_followed(self) -> bool:
        call = self.call
        if not self._are_readable:
            return False
        if not _WORK_SPACE.isdisjoint(call.operator.parameters) and any(
            map(Tensor.numel, call.tensors_called(list(_WORK_SPACE)))
        ):
            return False
        return call.operator.name == "native_dropout" or call.can_run_again()

    def _needs_shadows(self, results: Iterable[Tensor]) -> bool:
        return any((self._shadowed or each.dtype in WIDER) and can_have_a_shadow(each) for each in results)

    def _give_shadows_to_targets(self) -> None:
        for tensor in self.targets():
            if not self._store.shadow_for(tensor):
                self._store.from_own_values(tensor)
        # Another operand may be a view of a target.
        self._shadowed = {
            id(each): (each, shadow) for each in self._tensors if (shadow := self._store.shadow_for(each))
        }

    def _wide_operand(self, tensor: Tensor) -> Tensor:
        if shadowed := self._shadowed.get(id(tensor)):
            return shadowed[1].view_for(tensor)
        is_written = any(tensor is each for each in self.written)  # The program's own state is written only once.
        return tensor.to(WIDER.get(tensor.dtype, tensor.dtype), copy=is_written)

    def _run_on_shadows(self, returned: Any, wide_operand: Any) -> Sequence[Any] | None:
        """The shadows of the results, or None if the operator has no float32 kernel."""
        operator, wide = self.call.operator, self.call.with_operands(wide_operand, WIDER)
        if getattr(returned, "dtype", None) in WIDER and "dtype" in operator.parameters[len(wide.args) :]:
            wide.kwargs["dtype"] = WIDER[returned.dtype]  # The default dtype may be a half.
        if operator.name == "native_dropout":  # It returns the program's own mask.
            input, p, is_training = wide.args
            return [input * returned[1] / (1 - p if p < 1 and is_training is not False else 1)]
        if operator.name.startswith("scaled_dot_product") and wide.args[0].is_cuda:
            return fused_attention.written_out(operator.name, wide.by_name())
        return wide.run()

    def _store_results(self, returned: Any, wide_results: Sequence[Any]) -> list[tuple[int, Tensor, Shadow]]:
        old_storages = set(map(address_of, self._tensors))
        return [
            (position, tensor, self._store.from_result(tensor, wide))
            for position, (tensor, wide) in enumerate(zip(operators.as_list(returned), wide_results))
            if isinstance(tensor, Tensor) and isinstance(wide, Tensor) and wide.shape == tensor.shape
            if can_have_a_shadow(tensor) and address_of(tensor) not in old_storages
        ]

    def _follow_without(self, stale: list[Tensor], made: list[Tensor], returned: Any) -> Reader:
        """Drop shadows that turn out to be stale. What has been overwritten meanwhile cannot be followed again."""
        self._tables.cannot_watch(Gap.WRITE_WITHOUT_OPERATOR)
        for tensor in (*stale, *made):
            self._store.drop(tensor)
        if not self.written:
            (again := ShadowedCall(self.call, self._state, self._store, self._tables)).before_op()
            yield from again.after_op(returned)

    def _give_up(self, results: list[Tensor]) -> None:
        """Random numbers are the program's choice, so only an operator that also hands values on leaves a gap."""
        self._store.restart_all(self.written)
        operator = self.call.operator
        is_sampling = operator.is_random and not any("dropout" in name for name in self.call.by_name())
        if self._shadowed and any(each.is_floating_point() for each in (*results, *self.written)) and not is_sampling:
            self._tables.cannot_watch(Gap.OPERATOR_WITHOUT_SHADOW, operator.function.name().removeprefix("aten::"))

    def _measure(
        self, tensor: Tensor, shadow: Shadow, sources: list[Tensor], real: list[float], wide: list[float]
    ) -> None:
        """Give the shadow its history, or drop it if it has nothing but the tensor's own values."""
        measured, is_ordinary = drift.of_samples(real, wide)
        if not is_ordinary:
            drift.adopt_masks_and_overflows(as_real(tensor), as_real(shadow.view_for(tensor)))
        histories = [past for each in sources if (past := self._histories.get(id(each)))]
        if not measured.error and not (histories and measured.size) and is_whole(tensor):
            is_exact = is_ordinary and (len(real) == as_real(tensor).numel() or self._only_copies_exact_values())
            if is_exact or (view := as_real(shadow.view_for(tensor))).equal(as_real(tensor).to(view.dtype)):
                return self._store.drop(tensor)
        name = self.call.operator.name
        is_a_move = name in operators.CASTS and sources[-1:] and sources[-1].dtype is tensor.dtype
        location = self._state.location_of(self.call)
        new = history.of_result("clone" if is_a_move else name, location, shadow.dtype, measured, histories)
        if shadow.history is None or is_whole(tensor) or shadow.history.severity <= new.severity:
            shadow.history = new
        return None

    def _only_copies_exact_values(self) -> bool:
        """Whether it has nothing to round, as an embedding has not. That saves a comparison of all the values."""
        return not self._shadowed and self.call.operator.name in _COPYING

    def _is_only_rounding(self, returned: Any, position: int, shadow: Shadow, sources: list[Tensor]) -> bool:
        """Whether a result's true value is 0, as for the mean of centred scores. Its relative drift has no meaning.

        Such a shadow moves by its own size when an operand moves by float32's rounding. Finding that out takes another
        run of the operator, so it is asked only where the drift has just grown past its limit.
        """
        if shadow.history.share <= drift.LIMIT_FOR_VALUES or shadow.history.is_zero or self.written:
            return False
        drifts = [(past.share, each) for each in sources if (past := self.history_of(each))]
        drift_before, nudged = max(drifts, key=lambda pair: pair[0], default=(0, None))
        if nudged is None or shadow.history.share <= 2 * drift_before:
            return False

        def nudged_operand(tensor: Tensor) -> Tensor:
            wide = self._wide_operand(tensor)
            return wide + wide.abs() * _NUDGE if tensor is nudged else wide

        if (moved := self._run_on_shadows(returned, nudged_operand)) is None:
            return False
        pair = moved[position], shadow.view_for(operators.as_list(returned)[position])
        return drift.of_samples(*reads.read([sample_of(as_real(each)) for each in pair]))[0].share >= 1


def _samples_of(tensor: Tensor, shadow: Shadow) -> list[Tensor]:
    """A sample of a tensor, the same of its shadow, and the fingerprint of its storage unless that is the first."""
    if shadow.is_laid_out_as(tensor):
        return [shadow.sample_of_storage(tensor), shadow.sample_of_storage(shadow.values)]
    return [sample_of(as_real(tensor)), sample_of(as_real(shadow.view_for(tensor))), shadow.sample_of_storage(tensor)]
