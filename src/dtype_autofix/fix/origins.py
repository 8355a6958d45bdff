"""Finds the earliest edits that would give some values another dtype, and change no result."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from dtype_autofix.fix.records import ValueId
from dtype_autofix.fix.runs import RecordedValue


class OriginSearch:
    """The graph of values, as it is for one wanted dtype."""

    def __init__(
        self,
        values: dict[ValueId, RecordedValue],
        dtype: str,
        odd_values: Iterable[ValueId | None],
        has_an_edit: Callable[[ValueId], object],
    ) -> None:
        self._parents = {
            key: {None if (parent, dtype) in value.casts_that_end else parent for parent in value.parents}
            for key, value in values.items()
        }
        self.needed = needed = self.with_ancestors(key for key, value in values.items() if dtype in value.ruled_out)
        """The values that some use needs as they are."""
        self.candidates = set(filter(has_an_edit, self.with_ancestors(odd_values) - needed))
        """The values that may safely be given the dtype."""
        # A value is in reach if it has an edit, or all its parents are. Layers in a loop are their own ancestors.
        self._in_reach = set(values).difference(needed)
        while lost := {
            key for key in self._in_reach if key not in self.candidates and not self._has_parents_in_reach(key)
        }:
            self._in_reach -= lost

    def with_ancestors(self, keys: Iterable[ValueId | None]) -> set[ValueId]:
        """Return these values and all their ancestors."""
        found: set[ValueId] = set()
        waiting = list(keys)
        while waiting:
            if (key := waiting.pop()) is not None and key in self._parents and key not in found:
                found.add(key)
                waiting += self._parents[key]
        return found

    def can_reach(self, keys: Collection[ValueId | None]) -> bool:
        """Whether edits of these values, or of their ancestors, can give them all the dtype."""
        return bool(keys) and self._in_reach.issuperset(keys)

    def earliest(self, keys: Iterable[ValueId | None], stops: Collection[ValueId] = ()) -> set[ValueId]:
        """Return the values to edit. Every path to `keys` passes one of them. The search ends at any of `stops`."""
        chosen: set[ValueId] = set()
        seen, waiting = set(), list(keys)
        while waiting:
            if (key := waiting.pop()) is not None and key not in seen:
                seen.add(key)
                if key not in stops and self._has_parents_in_reach(key):
                    waiting += self._parents[key]
                else:
                    chosen.add(key)
        return chosen

    def _has_parents_in_reach(self, key: ValueId) -> bool:
        return self.can_reach(self._parents[key])
