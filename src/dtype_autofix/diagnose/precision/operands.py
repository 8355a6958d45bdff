"""The operands of one call of an operator, with the twins that they had before it ran."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from dtype_autofix.core.tensors import tensors_in
from dtype_autofix.diagnose import operators
from dtype_autofix.diagnose.precision import twins
from dtype_autofix.diagnose.precision.history import History

_OVERWRITING = ("copy", "fill", "zero")
_SCALERS_FLAG = "found_inf"
"""Whether a step is skipped is the program's choice."""


class Operands:
    def __init__(self, operator: operators.Operator, args: Any, kwargs: Any) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.by_name = operator.by_name(args, kwargs)
        everything = list(tensors_in(list(self.by_name.values())))
        self.tensors = list(filter(operators.is_readable, everything))
        self.are_readable = len(self.tensors) == len(everything)
        self.written = self._called(operator.written)
        self._written_values = self._called(name for name in operator.written if name != _SCALERS_FLAG)
        self.twins = {id(each): twin for each in self.tensors if (twin := twins.of(each))}
        self._histories = {key: twin.history for key, twin in self.twins.items()}

    def _called(self, names: Iterable[str]) -> list[Tensor]:
        return list(filter(operators.is_readable, tensors_in([self.by_name.get(name) for name in names])))

    @property
    def targets(self) -> list[Tensor]:
        """Those that are written, and whose shadows are written too. An empty `out` becomes one as it is resized."""
        return list(filter(twins.can_have_one, self._written_values))

    def history_of(self, tensor: Tensor) -> History | None:
        return self._histories.get(id(tensor))

    def histories_of(self, tensors: Iterable[Tensor]) -> list[History]:
        return list(filter(None, map(self.history_of, tensors)))

    @functools.cached_property
    def rows(self) -> list[list[Tensor]]:
        """The tensors whose values go into a result. An operator for lists has a row for each of their positions."""
        values = [each for name, each in self.by_name.items() if name != "out"]
        first = int(self.operator.is_in_place and self.operator.name in _OVERWRITING)
        if not (self.operator.is_for_lists or (self.operator.is_in_place and type(values[0]) is list)):
            return [list(tensors_in(values[first:]))]
        count = len(values[0])
        columns = [each if type(each) is list and len(each) == count else [each] * count for each in values]
        return [list(tensors_in(row[first:])) for row in zip(*columns)]

    def row_for(self, position: int) -> list[Tensor]:
        return self.rows[position % len(self.rows)]

    def give_twins_to_targets(self) -> None:
        """Another operand may be a view of a target."""
        for tensor in self.targets:
            if not ((twin := twins.last_of(tensor)) and twin.fits(tensor)):
                twins.from_own_values(tensor)
        self.twins = {id(each): twin for each in self.tensors if (twin := twins.last_of(each))}

    def shadow_of(self, tensor: Tensor) -> Tensor:
        if twin := self.twins.get(id(tensor)):
            return twin.shadow_of(tensor)
        is_written = any(tensor is each for each in self.written)  # The program's own state is written only once.
        return tensor.to(twins.WIDER.get(tensor.dtype, tensor.dtype), copy=is_written)
