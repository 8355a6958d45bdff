"""Runs one call of an operator again on the shadows of its operands, and measures the drift of its results."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.core.tensors import tensors_in
from dtype_autofix.diagnosis import operators, reads
from dtype_autofix.diagnosis.notes import UNWRITTEN, Doubt, address_of
from dtype_autofix.diagnosis.operators import OperatorCall
from dtype_autofix.diagnosis.plain_tensors import is_whole
from dtype_autofix.diagnosis.reads import Reader
from dtype_autofix.diagnosis.shadows import doubts, drift, history, kernels, overflow_guards
from dtype_autofix.diagnosis.shadows.history import History
from dtype_autofix.diagnosis.shadows.store import WIDER, Shadow, ShadowStore, as_real, can_have_a_shadow
from dtype_autofix.diagnosis.shadows.table import DriftTables
from dtype_autofix.diagnosis.state import SharedState
from dtype_autofix.recording.findings import Gap
from dtype_autofix.recording.samples import sample_of

_OVERWRITING = ("copy", "fill", "zero")
_COPYING = ("embedding", "index", "index_select", "gather", "clone", "zeros", "zeros_like", "ones", "ones_like")
_COMPARISONS = frozenset(["eq", "ne", "lt", "le", "gt", "ge"])
_ADDING_A_MASK = ("add", "sub", "baddbmm", "addmm")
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
        self._doubts: dict[int, Doubt] = {}
        self._stand_ins: dict[int, Tensor] = {}
        for tensor in self._tensors:
            if (notes := state.notes.notes_for(tensor)) is None:
                self._are_readable = False
                continue
            if notes.doubt is None:
                notes.doubt = doubts.at_first_sight(tensor, notes, shadows)
            if notes.tag is UNWRITTEN and doubts.is_from_a_kernel(tensor, call, self.written):
                tables.cannot_watch(Gap.WRITE_WITHOUT_OPERATOR)
                notes.doubt = Doubt.TAKEN_OVER
            if notes.doubt:
                self._doubts[id(tensor)] = notes.doubt
            if (shadow := notes.shadow) and shadow.fits(tensor):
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
        self._earlier, self._gaps, self._guards, name = [], [], [], self.call.operator.name
        for each, shadow in self._shadowed.values():
            self._earlier.append((each, shadow, shadow.sample_of_storage(each)))
            for is_so in shadow.adopt_unseen_writes(each):
                self._gaps.append((Gap.WRITE_WITHOUT_OPERATOR, is_so))
            if name in overflow_guards.REPLACING and shadow.history and shadow.history.cause:
                self._guards.append(overflow_guards.before_a_replacement(each, shadow.view_for(each)))
        if self._doubts and self._shadowed and name in doubts.DIFFERENCES:
            self._give_copies_one_shadow()
        if self.written:
            self._earlier = [(each, shadow, fingerprint.clone()) for each, shadow, fingerprint in self._earlier]
            if self._can_be_followed() and self._needs_shadows(self.targets()):
                self._give_shadows_to_targets()

    def after_op(self, returned: Any) -> Reader:
        results = [returned] if type(returned) is Tensor else list(tensors_in(returned))
        if not self._can_be_followed() or not self._hand_on_doubts(results):
            return self._give_up(results)
        targets = self.targets() if self.written else []
        if not self._needs_shadows([*results, *targets]):
            self._store.restart_all(self.written)
            is_compared = self._shadowed and self.call.operator.name in _COMPARISONS and not self.written
            return (yield from self._check_a_comparison(returned)) if is_compared else None
        if targets:
            self._give_shadows_to_targets()  # `out` may have been resized.
        if (wide_results := self._run_on_shadows(returned, self._wide_operand)) is None:
            return self._give_up(results)
        made = [(position, each, self._shadowed[id(each)][1]) for position, each in enumerate(targets)]
        made += self._store_results(returned, wide_results)
        for put_back in self._guards if made else ():
            put_back(made[0][1], made[0][2].view_for(made[0][1]))
        samples = [_samples_of(tensor, shadow) for _, tensor, shadow in made]

        fingerprints = (fingerprint for _, _, fingerprint in self._earlier)
        values = yield [*fingerprints, *itertools.chain(*samples), *(is_so for _, is_so in self._gaps)]
        stale = [tensor for (tensor, shadow, _), now in zip(self._earlier, values) if shadow.is_stale(now)]
        if stale:
            return (yield from self._follow_without(stale, [tensor for _, tensor, _ in made], returned))
        rows, remaining = self.rows(), iter(values[len(self._earlier) :])
        for (position, tensor, shadow), own in zip(made, samples):
            real, wide, *fingerprint = itertools.islice(remaining, len(own))
            shadow.note_a_write(tensor, fingerprint[0] if fingerprint else real)
            sources = rows[position % len(rows)]
            self._measure(tensor, shadow, sources, real, wide)
            if shadow.history and self._is_only_rounding(returned, position, shadow, sources):
                shadow.history.is_zero = True
        for tensor in targets:
            if not is_whole(tensor) and (kept := self._store.shadow_for(tensor)):
                kept.keep_a_copy(tensor)
        for gap, _ in itertools.compress(self._gaps, remaining):
            self._tables.cannot_watch(gap)
            self._hand_on_doubts(results, is_taken_over=True)
        return None

    def _give_copies_one_shadow(self) -> None:
        """A model and its reloaded copy would agree in float32 too, although only one has shadows for its weights."""
        inputs = self.call.inputs
        loaded = sum(self._doubts.get(id(each)) is Doubt.ARRIVED_ROUNDED for each in inputs)
        if doubts.may_compare_copies(self.call, loaded):
            are_equal = (inputs[0] == inputs[1]).all()
            self._stand_ins[id(inputs[1])] = torch.where(are_equal, *map(self._wide_operand, inputs))
            self._gaps += [(Gap.DIFFERENCE_OF_COPIES, are_equal)] * (loaded == 2)

    def _check_a_comparison(self, returned: Tensor) -> Reader:
        """The shadows follow the program's outcome. Where much of it is wrong, no drift that follows can be trusted."""
        if returned.numel() and (wide := self._run_on_shadows(returned, self._wide_operand)):
            [share] = yield [(wide[0] != returned).float().mean()]
            if share > drift.limit(False):
                self._tables.cannot_watch(Gap.COMPARISON, str(self._state.location_of(self.call).line))

    def start_afresh(self, returned: Any) -> None:
        """Go on from the program's own results, where a run in float32 might have others."""
        self._store.restart_all(self.written)
        self._hand_on_doubts(list(tensors_in(returned)), is_taken_over=True)

    def _hand_on_doubts(self, results: list[Tensor], is_taken_over: bool = False) -> bool:
        """False if a result's values cannot be read."""
        doubt = Doubt.NONE
        if self._doubts:
            doubt = max((self._doubts.get(id(each), doubt) for row in self.rows() for each in row), default=doubt)
        for tensor in (*results, *self.written) if self.written else results:
            if (notes := self._state.notes.notes_for(tensor)) is None:
                return False
            doubts.hand_on(doubt, tensor, notes, bool(self._shadowed), is_taken_over)
        return True

    def _can_be_followed(self) -> bool:
        return self._are_readable and kernels.can_run(self.call)

    def follow_a_move(self) -> Callable[[Any], None]:
        """For an operator that gives its operands a new storage. Returns a function to call once it has."""
        moved = [(each, shadow.view_for(each), shadow.history) for each, shadow in self._shadowed.values()]

        def follow(buffer: Any) -> None:
            self._hand_on_doubts([buffer])
            for tensor, wide, past in moved:
                (shadow := self._store.from_result(tensor, wide)).history = past
                shadow.note_a_write(tensor, reads.read([shadow.sample_of_storage(tensor)])[0])

        return follow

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
        if id(tensor) in self._stand_ins:
            return self._stand_ins[id(tensor)]
        if shadowed := self._shadowed.get(id(tensor)):
            return shadowed[1].view_for(tensor)
        is_written = id(tensor) in map(id, self.written)  # The program's own state is written only once.
        return tensor.to(WIDER.get(tensor.dtype, tensor.dtype), copy=is_written)

    def _run_on_shadows(self, returned: Any, wide_operand: Any) -> Sequence[Any] | None:
        """The shadows of the results, or None if the operator has no float32 kernel."""
        operator, wide = self.call.operator, self.call.with_operands(wide_operand, WIDER)
        if getattr(returned, "dtype", None) in WIDER and "dtype" in operator.parameters[len(wide.args) :]:
            wide.kwargs["dtype"] = WIDER[returned.dtype]  # The default dtype may be a half.
        if operator.name in overflow_guards.CLAMPS:
            overflow_guards.lift_bounds(wide, any(each and each.cause for each in self._histories.values()))
        return kernels.run(wide, returned)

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
            self._store.give_up(tensor)
        if not self.written:
            (again := ShadowedCall(self.call, self._state, self._store, self._tables)).before_op()
            yield from again.after_op(returned)

    def _give_up(self, results: list[Tensor]) -> None:
        """Random numbers are the program's choice, so only an operator that also hands values on leaves a gap."""
        self.start_afresh(results)
        operator = self.call.operator
        is_sampling = operator.is_random and not any("dropout" in name for name in self.call.by_name())
        if self._shadowed and any(each.is_floating_point() for each in (*results, *self.written)) and not is_sampling:
            self._tables.cannot_watch(Gap.OPERATOR_WITHOUT_SHADOW, operator.function.name().removeprefix("aten::"))

    def _measure(
        self, tensor: Tensor, shadow: Shadow, sources: list[Tensor], real: list[float], wide: list[float]
    ) -> None:
        """Give the shadow its history, or drop it if it has nothing but the tensor's own values."""
        measured, is_ordinary = drift.of_samples(real, wide)
        name = self.call.operator.name
        if not is_ordinary:
            pair = as_real(tensor), as_real(shadow.view_for(tensor))
            drift.adopt_where_only_the_shadow_failed(*pair)
            if name in _ADDING_A_MASK:
                drift.adopt_masks(*pair)
        histories = [past for each in sources if (past := self._histories.get(id(each)))]
        if not measured.error and not (histories and measured.size) and is_whole(tensor):
            is_exact = is_ordinary and (len(real) == as_real(tensor).numel() or self._only_copies_exact_values())
            if is_exact or (view := as_real(shadow.view_for(tensor))).equal(as_real(tensor).to(view.dtype)):
                return self._store.drop(tensor)
        is_a_move = name in operators.CASTS and sources[-1:] and sources[-1].dtype is tensor.dtype
        location = self._state.location_of(self.call)
        new = history.of_result("clone" if is_a_move else name, location, shadow.dtype, measured, histories)
        if shadow.history is None or is_whole(tensor) or shadow.history.severity <= new.severity:
            new.cause = new.cause or (shadow.history.cause if shadow.history and not is_whole(tensor) else None)
            shadow.history = new
        else:
            shadow.history.cause = shadow.history.cause or new.cause
        return None

    def _only_copies_exact_values(self) -> bool:
        """Whether it has nothing to round, as an embedding has not. That saves a comparison of all the values."""
        return not self._shadowed and self.call.operator.name in _COPYING

    def _is_only_rounding(self, returned: Any, position: int, shadow: Shadow, sources: list[Tensor]) -> bool:
        """Whether a result's true value is 0, as for the mean of centred scores. Its relative drift has no meaning.

        Such a shadow moves by its own size when an operand moves by float32's rounding. Finding that out takes another
        run of the operator, so it is asked only where the drift has just grown past its limit.
        """
        if shadow.history.share <= drift.limit(False) or shadow.history.is_zero or self.written:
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
