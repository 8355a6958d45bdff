"""Follows one call of an operator with the shadows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from dtype_autofix.core.tensors import tensors_in
from dtype_autofix.diagnose import findings, operators, tags
from dtype_autofix.diagnose.precision import drift, history, ledger, replay, twins, updates

_CHOOSING = frozenset(["round", "floor", "ceil", "trunc", "sign", "floor_divide", "heaviside", "histc"])
"""Their results are choices, like integers and booleans. The shadows take those as the program has made them."""
_WITHOUT_VALUES = frozenset(["set", "resize", "resize_as", "view", "lift_fresh", "record_stream"])
_OVERWRITING = frozenset(["copy", "fill", "zero"])
_SCALERS_FLAG = "found_inf"
_NUDGE = 2.0**-20
"""About the error that a float32 value has gathered."""


def prepare(operator: operators.Operator, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
    """Before the operator runs. What this returns is then given its result."""
    if operator.is_an_in_place_view or operator.name in _WITHOUT_VALUES or "empty" in operator.name:
        return None
    call = _Call(operator, args, kwargs)
    if updates.is_in_a_step():
        return call.restart
    call.find_twins()
    if operator.name == "local_scalar_dense":
        ledger.read(args[0], "item()")
        return None
    if call.is_a_choice() or call.is_an_update():
        return call.restart
    if not (call.is_readable and replay.is_possible(operator, call.arguments)):
        return call.give_up
    call.make_twins_to_write_to()
    return call.follow


class _Call:
    def __init__(self, operator: operators.Operator, args: Any, kwargs: Any) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.arguments = operator.by_name(args, kwargs)
        self.written = self._tensors_called(*operator.written)
        self.targets = self._tensors_called(*(name for name in operator.written if name != _SCALERS_FLAG))
        self.twins: dict[int, twins.Twin] = {}
        """By the id of each operand that has one."""

    def _tensors_called(self, *names: str) -> list[Tensor]:
        return [
            each for each in tensors_in([self.arguments.get(name) for name in names]) if operators.is_readable(each)
        ]

    def find_twins(self) -> None:
        self.operands = self._tensors_called(*self.arguments)
        self.is_readable = len(self.operands) == len(list(tensors_in(list(self.arguments.values()))))
        self.twins = {id(each): twin for each in self.operands if (twin := twins.of(each))}
        self.histories = {key: twin.history for key, twin in self.twins.items() if twin.history}
        updates.note_weights(self.operands)

    def _rows(self) -> list[list[Tensor]]:
        """The operands whose values go into each result. An operator for lists has a row for each of their tensors."""
        values = [each for name, each in self.arguments.items() if name != "out"]
        if not (self.operator.is_for_lists or (self.operator.is_in_place and type(values[0]) is list)):
            return [list(tensors_in(values))]
        count = len(values[0])
        is_listed = [type(each) is list and len(each) == count for each in values]
        return [list(tensors_in([v[i] if each else v for v, each in zip(values, is_listed)])) for i in range(count)]

    def is_a_choice(self) -> bool:
        return self.operator.name in _CHOOSING or bool(self.arguments.get("rounding_mode"))

    def is_an_update(self) -> bool:
        applied = []
        if self.operator.name not in ("cat", "stack") and any(each.is_a_gradient for each in self.histories.values()):
            for row in self._rows():
                is_one = [id(each) in self.histories and self.histories[id(each)].is_a_gradient for each in row]
                gradients = [each for each, verdict in zip(row, is_one) if verdict]
                if updates.applies(gradients, [each for each, verdict in zip(row, is_one) if not verdict]):
                    applied += gradients
        ledger.gather_gradients(applied, "the gradients")
        return bool(applied) or any(map(updates.is_a_weight, self.targets))

    def restart(self, result: Any) -> None:
        for tensor in self.written:
            twins.restart(tensor)

    def give_up(self, result: Any) -> None:
        """Random numbers are the program's choice, so only an operator that also hands values on is a gap."""
        self.restart(result)
        is_sampling = self.operator.is_random and not any("dropout" in name for name in self.arguments)
        if (
            self.twins
            and not is_sampling
            and any(each.is_floating_point() for each in tensors_in([result, self.written]))
        ):
            findings.cannot_watch(f"the precision of {self.operator.function.name().removeprefix('aten::')}")

    def _is_needed_for(self, results: list[Tensor]) -> bool:
        return any(twins.can_have_one(each) and (self.twins or each.dtype in twins.WIDER) for each in results)

    def make_twins_to_write_to(self) -> None:
        if self._is_needed_for(self.targets):
            for tensor in filter(twins.can_have_one, self.targets):
                twins.of(tensor) or twins.from_own_values(tensor)
            self.twins = {id(each): twin for each in self.operands if (twin := twins.of(each))}

    def follow(self, result: Any) -> None:
        results = list(tensors_in(result))
        if not all(map(operators.is_readable, results)):
            return self.give_up(result)
        if not self._is_needed_for([*results, *self.targets]):
            return self.restart(result)
        for tensor in filter(twins.can_have_one, self.targets):  # `out` may have been resized.
            if id(tensor) not in self.twins or not self.twins[id(tensor)].fits(tensor):
                self.twins[id(tensor)] = twins.from_own_values(tensor)
        shadows = replay.run(self.operator, self.args, self.kwargs, result, self._shadow_of)
        if shadows is NotImplemented:
            return self.give_up(result)
        rows = self._rows()
        for index, target in enumerate(self.targets):
            if id(target) in self.twins:
                row = rows[index % len(rows)]
                self._note(target, self.twins[id(target)], row[1:] if self.operator.name in _OVERWRITING else row)
        for index, (tensor, shadow) in enumerate(self._new_results(result, shadows)):
            if shadow is not None:
                twin = twins.from_result(tensor, shadow)
                if self._note(tensor, twin, row := rows[index % len(rows)]) and self._has_cancelled(twin, row):
                    self._ask_whether_it_is_zero(result, index, twin, row)
        return None

    def _shadow_of(self, tensor: Tensor) -> Tensor:
        if twin := self.twins.get(id(tensor)):
            return twin.shadow_of(tensor)
        is_written = any(tensor is each for each in self.written)  # The program's own state is written only once.
        return tensor.to(twins.WIDER.get(tensor.dtype, tensor.dtype), copy=is_written)

    def _new_results(self, result: Any, shadows: Any) -> Iterator[tuple[Any, Tensor | None]]:
        """Each result, with its shadow if it needs a twin of its own."""
        taken = set(map(tags.address_of, self.operands))
        for tensor, shadow in zip(*(each if isinstance(each, (list, tuple)) else [each] for each in (result, shadows))):
            is_new = isinstance(tensor, Tensor) and twins.can_have_one(tensor) and tags.address_of(tensor) not in taken
            yield tensor, shadow if is_new and shadow is not None and shadow.shape == tensor.shape else None

    def _note(self, tensor: Tensor, twin: twins.Twin, row: list[Tensor]) -> bool:
        """Measures what has been written to a twin. False if that is exact, so that the twin can go."""
        real, shadow = twins.as_real(tensor), twins.as_real(twin.shadow_of(tensor))
        measured, is_whole = drift.settle(real, shadow), twins.is_whole(tensor)
        operands = [self.histories[id(each)] for each in row if id(each) in self.histories]
        if not measured.error and is_whole and not (operands and measured.size) and shadow.equal(real.to(shadow.dtype)):
            twins.drop(tensor)
            return False
        new = history.of_result(self._name_for(row, real), real.dtype, measured, operands)
        if is_whole or twin.history is None or twin.history.drift.share <= measured.share:
            twin.history = new
        if self.targets:
            twin.note_write(tensor)
        return True

    def _name_for(self, row: list[Tensor], result: Tensor) -> str:
        """A copy within one dtype rounds nothing."""
        is_a_move = self.operator.name in operators.CASTS and row[-1].dtype is result.dtype
        return "clone" if is_a_move else self.operator.name

    def _has_cancelled(self, twin: twins.Twin, row: list[Tensor]) -> bool:
        before = [self.histories[id(each)].drift.share for each in row if id(each) in self.histories]
        share = twin.history.drift.share
        return (
            bool(before)
            and not (self.targets or twin.history.is_zero)
            and share > max(drift.LIMIT_FOR_VALUES, 2 * max(before))
        )

    def _ask_whether_it_is_zero(self, result: Any, index: int, twin: twins.Twin, row: list[Tensor]) -> None:
        """A shadow that moves by its own size when an operand moves by float32's rounding is nothing but rounding."""
        nudged = max(
            (each for each in row if id(each) in self.histories), key=lambda each: self.histories[id(each)].drift.share
        )

        def shadow_of(tensor: Tensor) -> Tensor:
            shadow = self._shadow_of(tensor)
            return shadow + shadow.abs() * _NUDGE if tensor is nudged else shadow

        shadows = replay.run(self.operator, self.args, self.kwargs, result, shadow_of)
        tensor, moved = (
            list(self._new_results(result, shadows))[index] if shadows is not NotImplemented else (None, None)
        )
        if moved is not None:
            samples = (drift.sample_of(twins.as_real(each)) for each in (moved, twin.shadow_of(tensor)))
            twin.history = twin.history._replace(is_zero=drift.of_all(*samples).share >= 1)
