"""Chooses the edits for a run's faults: at their origins where that is safe, and otherwise at the refused call."""

from __future__ import annotations

import enum
import functools
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from dtype_autofix.edits.edit import Edit
from dtype_autofix.fix.origins import OriginSearch
from dtype_autofix.fix.project.safety import Project
from dtype_autofix.fix.records import FaultId, Form, Obstacle, TracingFailed, ValueId
from dtype_autofix.fix.runs import RecordedRun, RepairedFault

_HALVES = ("float16", "bfloat16")
_Faults = dict[FaultId, RepairedFault]


class Placement(enum.IntEnum):
    """Where a fault's edits go, in the order in which that is tried."""

    ORIGIN = 0
    NARROWED = 1
    """At the call, on the wider operand, where the repair widened the others."""
    CALL = 2
    GUARDED = 3
    """At the call, in a form that assumes nothing about its other callers."""
    NOWHERE = 4


class Choice(NamedTuple):
    placement: Placement
    edits: frozenset[Edit]
    is_before_a_library: bool = False

    @property
    def casts_early(self) -> bool:
        """Whether it casts something else than the repair did, and so may move the numbers."""
        return self.placement < Placement.CALL or self.is_before_a_library


Choices = dict[FaultId, Choice]


def choose(run: RecordedRun, next_to_try: Mapping[FaultId, Placement], project: Project) -> Choices:
    """Choose edits for each fault that has any. `next_to_try` has the faults whose earlier placements have failed."""
    first = {key: next_to_try.get(key, Placement.ORIGIN) for key, each in run.faults.items() if not each.obstacle}
    at_calls = {key: at_the_call(run.faults[key], placement, project) for key, placement in first.items()}
    choices = {key: choice for key, choice in at_calls.items() if choice}
    if run.is_complete and not run.records.of_type(TracingFailed):  # Otherwise, not every use of a value has been seen.
        narrowable = {key: run.faults[key] for key, placement in first.items() if placement <= Placement.NARROWED}
        for dtype in {result.dtype for fault in narrowable.values() for result in fault.widened_results}:
            choices.update(_narrowed(run, dtype, narrowable, choices, project))
        movable = {key: run.faults[key] for key, placement in first.items() if placement is Placement.ORIGIN}
        for dtype in {dtype for fault in movable.values() for dtype in fault.wanted_dtypes if dtype}:
            faults = {key: fault for key, fault in movable.items() if fault.wanted_dtypes == {dtype}}
            choices.update(_at_origins(run, dtype, faults, choices, project))
    return _without_conflicts(run, {key: choices[key] for key in run.faults if key in choices}, project)


def at_the_call(fault: RepairedFault, first: Placement, project: Project, narrows: bool = False) -> Choice | None:
    """Choose the shortest edits at a fault's call that are safe, with the placement `first` or a later one."""
    for form in Form if first < Placement.NOWHERE else ():
        options = [each for each in fault.options if (each.form, each.narrows) == (form, narrows)]
        edits = frozenset(edit for option in options for edit in option.edits)
        placement = Placement.NARROWED if narrows else Placement.GUARDED if form >= Form.GUARDED else Placement.CALL
        if placement >= first and edits and all(map(project.can_edit, edits)) and all(map(project.allows, options)):
            return Choice(placement, edits, any(each.is_before_a_library for each in options))
    return None


def obstacle_to(fault: RepairedFault, project: Project) -> Obstacle | None:
    """Why a fault has no edit, although its notice may have one."""
    has_a_short_edit = any(all(map(project.can_edit, each.edits)) for each in fault.options)
    is_unsafe = has_a_short_edit and not at_the_call(fault, Placement.CALL, project)
    return fault.obstacle or (Obstacle.OTHER_CALLERS if is_unsafe else None)


def _narrowed(run: RecordedRun, dtype: str, faults: _Faults, at_calls: Choices, project: Project) -> Choices:
    """Narrow the operand that has strayed into a narrower model, where widening the others takes a second edit."""
    later = {key: fault for key, fault in faults.items() if fault.wanted_dtypes == {dtype}}
    odd = {value for fault in later.values() for value in fault.odd_values}
    graph = OriginSearch(run.values, dtype, (), bool)
    narrowed_later, by_result, choices = graph.with_ancestors(odd), {}, {}
    for key, fault in faults.items():
        results = {each.value for each in fault.widened_results if each.dtype == dtype}
        is_wanted = fault.has_too_wide_operands or key not in at_calls or results & narrowed_later
        is_right = len(results) == len(fault.widened_results) > 0 and results.isdisjoint(graph.needed)
        if is_wanted and is_right and (choice := at_the_call(fault, Placement.NARROWED, project, narrows=True)):
            choices[key] = choice
            by_result.update(dict.fromkeys(results, choice.edits))
    search = OriginSearch(run.values, dtype, odd, by_result.__contains__)
    for key, fault in later.items():
        if search.can_reach(fault.odd_values):
            edits = frozenset(edit for result in search.earliest(fault.odd_values) for edit in by_result[result])
            choices[key] = Choice(Placement.NARROWED, edits)
    return choices


def _at_origins(run: RecordedRun, dtype: str, faults: _Faults, at_calls: Choices, project: Project) -> Choices:
    models = {"", *(model for fault in faults.values() for model in fault.models)}
    # A cast of an expression that also makes a third dtype would change that one too.
    other_dtypes = Counter((key.call, key.role) for key in run.values if key.dtype != dtype)

    @functools.cache
    def edit_of(key: ValueId) -> Edit | None:
        fitting = (each for each in run.values[key].candidates if each.dtype == dtype and each.model in models)
        safe = (each.edit for each in fitting if project.can_edit(each.edit) and project.knows_every_use(each))
        return next(safe, None) if other_dtypes[key.call, key.role] <= 1 else None

    search = OriginSearch(run.values, dtype, (value for each in faults.values() for value in each.odd_values), edit_of)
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
                edits = frozenset(filter(None, map(edit_of, search.earliest(fault.odd_values, joins))))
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
    if not group.keys() <= at_calls.keys():
        return False
    if any(each.has_too_wide_operands and at_calls[key].placement >= Placement.CALL for key, each in group.items()):
        return False
    counts = {edit: fault.count for key, fault in group.items() for edit in at_calls[key].edits}
    cost = _Cost(len(counts), sum(counts.values()))
    if run.error:  # What the rest of the program does with the value is not known.
        return cost.edits <= at_origins.edits
    return cost <= at_origins if involves_half else cost.edits < at_origins.edits


def _without_conflicts(run: RecordedRun, choices: Choices, project: Project) -> Choices:
    """Give each expression one edit. Where it meets two dtypes, that is a guarded one. Otherwise the first wins."""
    by_expression: defaultdict[Hashable, set[Edit]] = defaultdict(set)
    for choice in choices.values():
        for edit in choice.edits:
            by_expression[_expression_of(edit)].add(edit)
    winners: dict[Hashable, Edit] = {}
    for key, choice in choices.items():
        if any(len(by_expression[_expression_of(edit)]) > 1 for edit in choice.edits):
            choice = at_the_call(run.faults[key], Placement.GUARDED, project) or choice
        # Of the edits for one fault's batches, the longest takes care of the most values.
        longest_first = sorted(choice.edits, key=lambda edit: (-len(edit.after), edit))
        edits = frozenset(winners.setdefault(_expression_of(edit), edit) for edit in longest_first)
        choices[key] = choice._replace(edits=edits)
    return choices


def _expression_of(edit: Edit) -> Hashable:
    """Each key of a `**batch` has an edit of its own."""
    return edit.file, edit.start, edit.end, edit.after.partition("=")[0] if edit.before.endswith("dict(") else ""
