"""Finds the earliest edits that would give some values another dtype, and change no result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable

from dtype_autofix.edits.edit import Edit
from dtype_autofix.fix.records import ValueId
from dtype_autofix.fix.runs import RecordedValue


class OriginSearch:
    """The graph of values, as it is for one wanted dtype."""

    def __init__(
        self,
        values: dict[ValueId, RecordedValue],
        dtype: str,
        models: Collection[str],
        can_edit: Callable[[Edit], bool],
    ) -> None:
        self._parents = {
            key: {None if (parent, dtype) in value.casts_that_end else parent for parent in value.parents}
            for key, value in values.items()
        }
        needed = self.with_ancestors(key for key, value in values.items() if dtype in value.ruled_out)
        # A cast of an expression that also makes a third dtype would change that one too.
        other_dtypes = Counter((key.call, key.role) for key in values if key.dtype != dtype)
        self.candidates = {
            key: candidate
            for key, value in values.items()
            if key not in needed and other_dtypes[key.call, key.role] <= 1
            for candidate in reversed(value.candidates)
            if candidate.dtype == dtype and candidate.model in ("", *models) and can_edit(candidate.edit)
        }
        """The edit for each value that may safely be given the dtype."""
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
