"""Chooses the edits for a run's faults: at their origins where that is safe, and otherwise at the refused call."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dtype_autofix.edits.edit import Edit
from dtype_autofix.fix.origins import Origins
from dtype_autofix.fix.runs import Fault, Name, Run, expression_and_dtype_of

_HALVES = ("torch.float16", "torch.bfloat16")


class Way(enum.IntEnum):
    """In the order in which they are tried."""

    ORIGIN = 0
    CALL = 1
    RELATIVE = 2
    """At the call, with a dtype that is read from a tensor, for a line that meets several."""
    NONE = 3


class Choice(NamedTuple):
    way: Way
    edits: frozenset[Edit]


def choose(run: Run, first_ways: Mapping[Name, Way], can_edit: Callable[[Edit], bool]) -> dict[Name, Choice]:
    """`first_ways` has the faults for which earlier ways have failed."""
    at_calls = {
        name: at_the_call(fault, first_ways.get(name, Way.CALL), can_edit) for name, fault in run.faults.items()
    }
    choices = {name: choice for name, choice in at_calls.items() if choice}
    # A run that was cut short has not shown every use of a value.
    movable = {} if run.was_interrupted else {name: each for name, each in run.faults.items() if name not in first_ways}
    for dtype in {dtype for fault in movable.values() for dtype in fault.dtypes if dtype}:
        faults = {name: fault for name, fault in movable.items() if fault.dtypes == {dtype}}
        choices.update(_moved(run, dtype, faults, choices, can_edit))
    return _without_clashes(run, {name: choices[name] for name in run.faults if name in choices}, can_edit)


def at_the_call(fault: Fault, first_way: Way, can_edit: Callable[[Edit], bool]) -> Choice | None:
    is_another = fault.relative_edits.keys() != fault.edits.keys()
    for way, edits in (Way.CALL, fault.edits), (Way.RELATIVE, fault.relative_edits if is_another else {}):
        if way >= first_way and edits and all(map(can_edit, edits)):
            return Choice(way, frozenset(edits))
    return None


def _moved(
    run: Run, dtype: str, faults: dict[Name, Fault], at_calls: dict[Name, Choice], can_edit: Callable[[Edit], bool]
) -> dict[Name, Choice]:
    origins = Origins(run.values, dtype, {model for fault in faults.values() for model in fault.models}, can_edit)
    faults = {name: fault for name, fault in faults.items() if origins.reach(fault.values)}
    moved = {}
    for group in _groups(origins, faults):
        odd = {value for fault in group.values() for value in fault.values}
        # In half precision an earlier cast changes the rounding, so it has to save something.
        is_rough = dtype in _HALVES or any(expression_and_dtype_of(value)[1] in _HALVES for value in filter(None, odd))
        stops = _stops(run, origins, odd, is_rough)
        if not _is_better_at_the_calls(run, group, at_calls, origins.earliest(odd, stops), is_rough):
            for name, fault in group.items():
                edits = frozenset(origins.edits[value] for value in origins.earliest(fault.values, stops))
                if name not in at_calls or at_calls[name].edits != edits:
                    moved[name] = Choice(Way.ORIGIN, edits)
    return moved


def _groups(origins: Origins, faults: dict[Name, Fault]) -> list[dict[Name, Fault]]:
    """Faults that share an origin are decided together."""
    groups: list[tuple[set[str], dict[Name, Fault]]] = []
    for name, fault in faults.items():
        values, group = origins.earliest(fault.values, ()), {name: fault}
        for others in [each for each in groups if each[0] & values]:
            groups.remove(others)
            values, group = values | others[0], {**others[1], **group}
        groups.append((values, group))
    return [group for _, group in groups]


def _cost(run: Run, values: set[str]) -> tuple[float, int]:
    """The number of edits, and how often they run. One in a generic helper loses a tie."""
    is_generic = any(run.values[value].is_generic for value in values)
    return len(values) + is_generic / 2, sum(run.values[value].count for value in values)


def _stops(run: Run, origins: Origins, odd: set[str | None], is_rough: bool) -> set[str]:
    """An expression that joins several origins takes one edit in place of theirs."""
    stops: set[str] = set()
    ancestors = origins.ancestors_of(odd)
    for value in (name for name in run.values if name in ancestors and name in origins.edits):
        now, then = (_cost(run, origins.earliest(odd, each)) for each in (stops, {*stops, value}))
        if then <= now if is_rough else then[0] < now[0]:
            stops.add(value)
    return stops


def _is_better_at_the_calls(
    run: Run, group: dict[Name, Fault], at_calls: dict[Name, Choice], values: set[str], is_rough: bool
) -> bool:
    """Never for a stray, where the edit at the call would widen the model."""
    if any(name not in at_calls or fault.are_strays for name, fault in group.items()):
        return False
    counts = {edit: fault.count for name, fault in group.items() for edit in at_calls[name].edits}
    cost, moved = (len(counts), sum(counts.values())), _cost(run, values)
    if run.error:  # What the rest of the program does with the value is not known.
        return cost[0] <= moved[0]
    return cost <= moved if is_rough else cost[0] < moved[0]


def _without_clashes(run: Run, choices: dict[Name, Choice], can_edit: Callable[[Edit], bool]) -> dict[Name, Choice]:
    """An expression takes one edit. Where it meets two dtypes, that is the relative one. Otherwise the first wins."""
    rivals: defaultdict[Any, set[Edit]] = defaultdict(set)
    for choice in choices.values():
        for edit in choice.edits:
            rivals[_target_of(edit)].add(edit)
    winners: dict[Any, Edit] = {}
    for name, choice in choices.items():
        if any(len(rivals[_target_of(edit)]) > 1 for edit in choice.edits):
            fault = run.faults[name]
            choice = at_the_call(fault, Way.RELATIVE, can_edit) or choice
        edits = frozenset(winners.setdefault(_target_of(edit), edit) for edit in sorted(choice.edits))
        choices[name] = choice._replace(edits=edits)
    return choices


def _target_of(edit: Edit) -> Any:
    """Each key of a `**batch` has an edit of its own."""
    return edit.file, edit.start, edit.end, edit.after.partition("=")[0] if edit.before == "dict(" else ""
