"""Tries the edits for each finding in reruns, and keeps those after which the program gives the shadows' numbers."""

from __future__ import annotations

import enum
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import NamedTuple

from dtype_autofix.core.callsites import CallSite
from dtype_autofix.edits.edit import Edit
from dtype_autofix.fix.precision import candidates
from dtype_autofix.fix.precision.statements import HALVES, RunFile
from dtype_autofix.fix.records import TensorSample
from dtype_autofix.fix.rounds import Rerun, Rounds, Source
from dtype_autofix.fix.splicing import EditedSource
from dtype_autofix.fix.verification import LineMap
from dtype_autofix.recording.findings import Detection, LayerOutputs, PrecisionLost, Symptom

MOST_RUNS = 10
_FEWEST_VALUES = 16


class Shortfall(enum.Enum):
    """Why an edit is dropped."""

    NEW_ERROR = enum.auto()
    FINDING_REMAINS = enum.auto()
    NEW_REPAIR = enum.auto()
    NEW_FINDING = enum.auto()
    NO_LONGER_HALF = enum.auto()
    FAR_FROM_THE_SHADOWS = enum.auto()


class EditDropped(NamedTuple):
    symptom: Symptom
    shortfall: Shortfall


class Search:
    def __init__(self, rounds: Rounds, max_drift: float, on_drop: Callable[[EditDropped], None]) -> None:
        self._rounds, self._max_drift, self._on_drop, self.first = rounds, max_drift, on_drop, rounds.source

    def verify(self, rerun: Rerun) -> None:
        """Leave the rounds at the source with all the edits that stay."""
        self._rounds.verify(rerun)
        tried: set[Hashable] = set()
        while True:
            good = self._rounds.source
            if not (left := [(key, each) for key, each in _findings_of(good).items() if key not in tried]):
                return
            tried.add(left[0][0])
            try:
                good = self._mend(left[0][1], good, good, rerun) or good
            finally:
                self._rounds.go_on_from(good)

    def _mend(self, symptom: Symptom, source: Source, good: Source, rerun: Rerun) -> Source | None:
        """Find a source without this finding, and without those that it has hidden. `good` is the last verified one."""
        for edits, edited in self._texts_for(symptom, source):
            if not self._rounds.has_runs_left:
                break
            after = self._rounds.run_with(edited, rerun)
            if not (shortfall := _shortfall_of_the_edit(symptom, edits, source, after)):
                self._rounds.go_on_from(after)
                self._rounds.verify(rerun)  # A value that stays wide needs casts where it meets a half layer.
                after = self._rounds.source
                left, known = _findings_of(after), _findings_of(good)
                hidden = [each for key, each in left.items() if key not in known]
                if not (shortfall := self._shortfall_of_the_result(after, good)) and not hidden:
                    return after
                # Another finding may be what still spoils the outputs.
                if left and shortfall in (None, Shortfall.FAR_FROM_THE_SHADOWS):
                    if mended := self._mend([*hidden, *left.values()][0], after, good, rerun):
                        return mended
                    shortfall = Shortfall.NEW_FINDING if hidden else shortfall
            self._on_drop(EditDropped(symptom, shortfall or Shortfall.NEW_FINDING))
        return None

    def _texts_for(self, symptom: Symptom, source: Source) -> Iterator[tuple[set[Edit], dict[Path, EditedSource]]]:
        seen, files = [set[Edit]()], self._rounds.files
        self._rounds.go_on_from(source)
        for edits in list(map(set, candidates.for_a_finding(symptom, self._file_finder(source), source.run.records))):
            if edits not in seen:
                seen.append(edits)
                self._rounds.go_on_from(source)
                skipped = dict(files.skipped)
                edited = files.with_edits(edits)
                files.skipped = skipped  # Another candidate may fit the file.
                if edited:
                    yield edits, edited

    def _file_finder(self, source: Source) -> candidates.FileAt:
        files = self._rounds.files

        @functools.cache
        def file_called(name: str) -> RunFile | None:
            if not files.can_edit(Edit(name, (0, 0), (0, 0), "", "", "")):
                return None
            path = Path(name).resolve()
            try:
                return RunFile(name, source.texts.get(path) or files.originals[path], source.run.records)
            except SyntaxError:  # The command has run it with a later Python.
                return None

        return lambda site: file_called(site.file)

    def _shortfall_of_the_result(self, after: Source, good: Source) -> Shortfall | None:
        if _faults_of(after) - _faults_of(good):
            return Shortfall.NEW_REPAIR
        old, new = (
            {each.name for each in source.run.records.of_type(LayerOutputs) if each.dtype in HALVES}
            for source in (self.first, after)
        )
        if len(new) < len(old) // 2:
            return Shortfall.NO_LONGER_HALF
        return None if self._has_the_shadows_numbers(after) else Shortfall.FAR_FROM_THE_SHADOWS

    def _has_the_shadows_numbers(self, after: Source) -> bool:
        """Compare each output, up to the first update of the weights, with its shadow in the first run."""
        samples = {
            (after.lines.old_call(each.call), each.place): each for each in after.run.records.of_type(TensorSample)
        }
        pooled: defaultdict[Hashable, list[tuple[float, ...]]] = defaultdict(list)
        for first in self.first.run.records.of_type(TensorSample):
            later = samples.get((first.call, first.place))
            if first.shadow and later is None and first.call.function == "__call__" and first.place[2] == 1:
                return False
            if first.shadow and later:
                columns = (sum(each, ()) for each in (first.shadow, first.columns, later.columns))
                pooled[first.call, first.place[3]] += (each for each in zip(*columns) if math.isfinite(each[0]))
        for values in filter(None, pooled.values()):
            shadow, before, now = zip(*values)
            error = math.dist(shadow, now)
            # A few numbers may be near 0 by chance, and then they only must not get worse.
            is_no_worse = len(values) < _FEWEST_VALUES and error <= math.dist(shadow, before) < math.inf
            if not (error <= self._max_drift * math.hypot(*shadow) or is_no_worse):
                return False
        return True


def _shortfall_of_the_edit(symptom: Symptom, edits: set[Edit], before: Source, after: Source) -> Shortfall | None:
    if after.run.kind_of_error not in ("", before.run.kind_of_error) or not after.run.is_complete:
        return Shortfall.NEW_ERROR
    old, new, lines = _findings_of(before), _findings_of(after), LineMap(after.lines.rounds[-1])
    # A new finding that begins in the edited lines has only moved, as to the cast back.
    starts = (
        each.blame.rounded_at if isinstance(each, PrecisionLost) else each.location
        for key, each in new.items()
        if key not in old
    )
    sites = [lines.old_site(each.site) for each in starts if not each.library]
    has_moved = any(
        edit.file == file and edit.start[0] <= line <= edit.end[0] for edit in edits for file, line in sites
    )
    return Shortfall.FINDING_REMAINS if has_moved or _key_of(symptom, before) in new else None


def _findings_of(source: Source) -> dict[tuple[str, CallSite, Hashable], Symptom]:
    """In the order of their causes, and by their places in the files as the user has them."""
    found: dict[tuple[str, CallSite, Hashable], Symptom] = {}
    # Rounded positions often have a `precision_lost` too, which knows how far the float32 has to reach.
    detections = source.run.records.of_type(Detection)
    for each in sorted(detections, key=lambda each: (each.symptom.kind == "whole_numbers_rounded", each.time)):
        if each.symptom.kind != "dtype_origin":  # The edit for its repair mends that.
            found.setdefault(_key_of(each.symptom, source), each.symptom)
    return found


def _key_of(symptom: Symptom, source: Source) -> tuple[str, CallSite, Hashable]:
    place = symptom.location
    return symptom.kind, source.lines.old_site(place.site), (place.library, place.layer) if place.library else None


def _faults_of(source: Source) -> set[Hashable]:
    return {(source.lines.old_site(key.call.site), key.patch) for key in source.run.faults}
