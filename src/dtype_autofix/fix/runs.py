"""What one run of the command recorded, merged over its processes."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dtype_autofix.edits.edit import Edit

Name = tuple[Any, ...]
"""A fault's file, line, function, library and number, which are its place, and then its patch and what it repairs."""
_LENGTH_OF_A_PLACE = 5
Renumber = Callable[[str, int], int]


@dataclass
class Fault:
    text: str = ""
    """Empty until it has been announced."""
    edits: dict[Edit, None] = field(default_factory=dict)
    relative_edits: dict[Edit, None] = field(default_factory=dict)
    is_early: bool = False
    """Whether even these edits come before the refused call, which is in a library."""
    values: set[str | None] = field(default_factory=set)
    """The odd operands. None stands for one that no earlier edit reaches."""
    dtypes: set[str | None] = field(default_factory=set)
    positions: set[int] = field(default_factory=set)
    are_strays: bool = False
    models: set[str] = field(default_factory=set)
    count: int = 1


@dataclass
class Value:
    parents: set[str | None] = field(default_factory=set)
    offers: list[tuple[str, Edit, str]] = field(default_factory=list)
    """Each is a dtype, the edit that gives it, and the class of the model that the edit reads."""
    ruled_out: set[str] = field(default_factory=set)
    ends: set[tuple[str | None, str]] = field(default_factory=set)
    """Each is a parent, with a dtype that it can take and that this value would not take from it."""
    is_generic: bool = False
    count: int = 1


class Run:
    def __init__(self, records: list[dict[str, Any]], status: int, was_interrupted: bool) -> None:
        self.was_interrupted = was_interrupted
        self.by_kind: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
        for record in records:
            self.by_kind[record["kind"]].append(record)
        self.values, self.faults = self._read_values(), self._read_faults()
        # Once a rank has failed, the others and their launcher fail too.
        errors = [record for record in self.by_kind["error"] if status or record["is_of_a_thread"]]
        errors.sort(key=lambda record: record["time"])
        self.error = errors[0]["text"] if errors else f"exit status {status}" if status else ""
        self.kind_of_error = re.sub(r"\d+", "", self.error) if errors else self.error
        """Lines, sizes and addresses in a message may differ between runs."""
        self.error_places = {tuple(place) for record in errors[:1] for place in record["places"]}

    def _read_values(self) -> dict[str, Value]:
        values: defaultdict[str, Value] = defaultdict(Value)
        for record in self.by_kind["parent"]:
            values[record["value"]].parents.add(record["parent"])
        for record in self.by_kind["offer"]:
            values[record["value"]].offers.append((record["dtype"], _edit(record["edit"]), record["model"]))
            values[record["value"]].is_generic |= record["is_generic"]
        for record in self.by_kind["end"]:
            values[record["value"]].ends.add((record["parent"], record["dtype"]))
        for record in self.by_kind["ruled out"]:
            values[record["value"]].ruled_out.add(record["dtype"])
        for record in self.by_kind["count"]:
            if value := values.get(record["name"]):
                value.count = max(value.count, record["number"])
        return dict(values)

    def _read_faults(self) -> dict[Name, Fault]:
        faults = {record["name"]: Fault(record["text"]) for record in self.by_kind["fault"]}
        for record in self.by_kind["edits"]:
            if fault := faults.get(record["fault"]):
                edits = fault.relative_edits if record["is_relative"] else fault.edits
                edits.update(dict.fromkeys(map(_edit, record["edits"])))
                fault.is_early |= record["is_early"]
        for record in self.by_kind["operands"]:
            if fault := faults.get(record["fault"]):
                fault.values.update(record["values"])
                fault.dtypes.add(record["dtype"])
                fault.positions.update(record["positions"])
                fault.are_strays |= record["are_strays"]
        for record in self.by_kind["models"]:
            if fault := faults.get(record["fault"]):
                fault.models.update(record["classes"])
        for record in self.by_kind["count"]:
            if fault := faults.get(record["name"]):
                fault.count = max(fault.count, record["number"])
        return {tuple(json.loads(name)): fault for name, fault in faults.items()}

    def digests(self, are_sources: bool, renumber: Renumber = lambda file, line: line) -> dict[Any, list[float]]:
        """By place, rank and the operand's position."""
        return {
            (renamed(record["place"], renumber), record["rank"], int(position)): sample
            for record in reversed(self.by_kind["digest"])
            if record["is_a_source"] is are_sources
            for position, sample in record["samples"].items()
        }


def renamed(name: Any, renumber: Renumber) -> Name:
    file, line, *rest = name
    return (file, renumber(file, line), *rest)


def place_of(name: Name) -> Name:
    return name[:_LENGTH_OF_A_PLACE]


def _edit(fields: list[Any]) -> Edit:
    file, start, end, *rest = fields
    return Edit(file, (start[0], start[1]), (end[0], end[1]), *rest)


def expression_and_dtype_of(value: str) -> tuple[str, str]:
    """A value's name ends in its dtype."""
    *expression, dtype = json.loads(value)
    return json.dumps(expression), dtype
