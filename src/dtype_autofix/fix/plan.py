"""Chooses the edits for a run's faults: at their origins where that is safe, and otherwise at the refused call."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from dtype_autofix.edits.edit import Edit
from dtype_autofix.fix.origins import OriginSearch
from dtype_autofix.fix.records import FaultId, ValueId
from dtype_autofix.fix.runs import RecordedRun, RepairedFault

_HALVES = ("float16", "bfloat16")
_Faults = dict[FaultId, RepairedFault]


class Placement(enum.IntEnum):
    """Where a fault's edits go, in the order in which that is tried."""

    ORIGIN = 0
    CALL = 1
    RELATIVE = 2
    """At the call, with a dtype that is read from a tensor, for a line that meets several."""
    NOWHERE = 3


class Choice(NamedTuple):
    placement: Placement
    edits: frozenset[Edit]


Choices = dict[FaultId, Choice]


def choose(run: RecordedRun, next_to_try: Mapping[FaultId, Placement], can_edit: Callable[[Edit], bool]) -> Choices:
    """Choose edits for each fault that has any. `next_to_try` has the faults whose earlier placements have failed."""
    at_calls = {
        key: at_the_call(each, next_to_try.get(key, Placement.CALL), can_edit) for key, each in run.faults.items()
    }
    choices = {key: choice for key, choice in at_calls.items() if choice}
    # A run that was cut short has not shown every use of a value.
    movable = {} if run.was_interrupted else {key: each for key, each in run.faults.items() if key not in next_to_try}
    for dtype in {dtype for fault in movable.values() for dtype in fault.wanted_dtypes if dtype}:
        faults = {key: fault for key, fault in movable.items() if fault.wanted_dtypes == {dtype}}
        choices.update(_at_origins(run, dtype, faults, choices, can_edit))
    return _without_conflicts(run, {key: choices[key] for key in run.faults if key in choices}, can_edit)


def at_the_call(fault: RepairedFault, first: Placement, can_edit: Callable[[Edit], bool]) -> Choice | None:
    """Choose a fault's edits at its call, with the placement `first` or a later one."""
    relative = fault.relative_edits if fault.relative_edits != fault.edits else set()
    for placement, edits in (Placement.CALL, fault.edits), (Placement.RELATIVE, relative):
        if placement >= first and edits and all(map(can_edit, edits)):
            return Choice(placement, frozenset(edits))
    return None


def _at_origins(
    run: RecordedRun, dtype: str, faults: _Faults, at_calls: Choices, can_edit: Callable[[Edit], bool]
) -> Choices:
    search = OriginSearch(run.values, dtype, {model for fault in faults.values() for model in fault.models}, can_edit)
    choices = {}
    for group in _sharing_an_origin(
        search, {key: each for key, each in faults.items() if search.can_reach(each.odd_values)}
    ):
        odd = {value for fault in group.values() for value in fault.odd_values}
        # In half precision an earlier cast changes the rounding, so it has to save something.
        involves_half = dtype in _HALVES or any(value and value.dtype in _HALVES for value in odd)
        joins = _joins_to_edit(run, search, odd, involves_half)
        if not _is_cheaper_at_the_calls(run, group, at_calls, _cost(run, search.earliest(odd, joins)), involves_half):
            for key, fault in group.items():
                edits = frozenset(search.candidates[value].edit for value in search.earliest(fault.odd_values, joins))
                if key not in at_calls or at_calls[key].edits != edits:
                    choices[key] = Choice(Placement.ORIGIN, edits)
    return choices


def _sharing_an_origin(search: OriginSearch, faults: _Faults) -> list[_Faults]:
    """Group the faults that have to be decided together."""
    groups: list[tuple[set[ValueId], _Faults]] = []
    for key, fault in faults.items():
        origins, group = search.earliest(fault.odd_values), {key: fault}
        for overlapping in [each for each in groups if each[0] & origins]:
            groups.remove(overlapping)
            origins, group = origins | overlapping[0], {**overlapping[1], **group}
        groups.append((origins, group))
    return [group for _, group in groups]


class _Cost(NamedTuple):
    edits: float
    """An edit in a helper, which may have other callers, adds a half so that it loses a tie."""
    casts: int
    """How often the edits run."""


def _cost(run: RecordedRun, keys: set[ValueId]) -> _Cost:
    values = [run.values[key] for key in keys]
    is_in_a_helper = any(candidate.is_in_a_helper for value in values for candidate in value.candidates)
    return _Cost(len(values) + is_in_a_helper / 2, sum(value.count for value in values))


def _joins_to_edit(
    run: RecordedRun, search: OriginSearch, odd: set[ValueId | None], involves_half: bool
) -> set[ValueId]:
    """Find the expressions that join several origins, and so can take one edit in place of theirs."""
    joins: set[ValueId] = set()
    ancestors = search.with_ancestors(odd)
    for key in (key for key in run.values if key in ancestors and key in search.candidates):
        without, with_it = (_cost(run, search.earliest(odd, each)) for each in (joins, {*joins, key}))
        if with_it <= without if involves_half else with_it.edits < without.edits:
            joins.add(key)
    return joins


def _is_cheaper_at_the_calls(
    run: RecordedRun, group: _Faults, at_calls: Choices, at_origins: _Cost, involves_half: bool
) -> bool:
    """Never for an operand that is too wide, where the edit at the call would widen the model."""
    if any(key not in at_calls or fault.has_too_wide_operands for key, fault in group.items()):
        return False
    counts = {edit: fault.count for key, fault in group.items() for edit in at_calls[key].edits}
    cost = _Cost(len(counts), sum(counts.values()))
    if run.error:  # What the rest of the program does with the value is not known.
        return cost.edits <= at_origins.edits
    return cost <= at_origins if involves_half else cost.edits < at_origins.edits


def _without_conflicts(run: RecordedRun, choices: Choices, can_edit: Callable[[Edit], bool]) -> Choices:
    """Give each expression one edit. Where it meets two dtypes, that is the relative one. Otherwise the first wins."""
    by_expression: defaultdict[Hashable, set[Edit]] = defaultdict(set)
    for choice in choices.values():
        for edit in choice.edits:
            by_expression[_expression_of(edit)].add(edit)
    winners: dict[Hashable, Edit] = {}
    for key, choice in choices.items():
        if any(len(by_expression[_expression_of(edit)]) > 1 for edit in choice.edits):
            choice = at_the_call(run.faults[key], Placement.RELATIVE, can_edit) or choice
        edits = frozenset(winners.setdefault(_expression_of(edit), edit) for edit in sorted(choice.edits))
        choices[key] = choice._replace(edits=edits)
    return choices


def _expression_of(edit: Edit) -> Hashable:
    """Each key of a `**batch` has an edit of its own."""
    return edit.file, edit.start, edit.end, edit.after.partition("=")[0] if edit.before == "dict(" else ""
