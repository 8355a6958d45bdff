"""Finds the earliest edits that would give some values another dtype, and change no result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable

from dtype_autofix.edits.edit import Edit
from dtype_autofix.fix.runs import Value, expression_and_dtype_of


class Origins:
    """The graph of values, as it is for one wanted dtype."""

    def __init__(
        self, values: dict[str, Value], dtype: str, models: Collection[str], can_edit: Callable[[Edit], bool]
    ) -> None:
        self._parents = {
            name: {None if (parent, dtype) in value.ends else parent for parent in value.parents}
            for name, value in values.items()
        }
        needed = self.ancestors_of(name for name, value in values.items() if dtype in value.ruled_out)
        # A cast of an expression that also makes a third dtype would change that one too.
        kinds = list(map(expression_and_dtype_of, values))
        odd_dtypes = Counter(expression for expression, own in kinds if own != dtype)
        shared = {name for name, (expression, _) in zip(values, kinds) if odd_dtypes[expression] > 1}
        self.edits = {
            name: edit
            for name, value in values.items()
            if name not in needed and name not in shared
            for offered, edit, model in reversed(value.offers)
            if offered == dtype and model in ("", *models) and can_edit(edit)
        }
        # A value is in reach if it has an edit, or all its parents are. Layers in a loop are their own ancestors.
        self._in_reach = set(values).difference(needed)
        while lost := {name for name in self._in_reach if name not in self.edits and not self._can_be_crossed(name)}:
            self._in_reach -= lost

    def ancestors_of(self, names: Iterable[str | None]) -> set[str]:
        """With the values themselves."""
        found: set[str] = set()
        waiting = list(names)
        while waiting:
            if (name := waiting.pop()) is not None and name in self._parents and name not in found:
                found.add(name)
                waiting += self._parents[name]
        return found

    def reach(self, names: Collection[str | None]) -> bool:
        return bool(names) and self._in_reach.issuperset(names)

    def _can_be_crossed(self, name: str) -> bool:
        return self.reach(self._parents[name])

    def earliest(self, names: Iterable[str | None], stops: Collection[str]) -> set[str]:
        """The values to edit. Every way to `names` passes one of them, and the search ends at any of `stops`."""
        chosen: set[str] = set()
        seen, waiting = set(), list(names)
        while waiting:
            if (name := waiting.pop()) is not None and name not in seen:
                seen.add(name)
                if name not in stops and self._can_be_crossed(name):
                    waiting += self._parents[name]
                else:
                    chosen.add(name)
        return chosen
