"""Builds the records of a run under `fix`, for the tests that need no torch."""

import os
import types

from dtype_autofix.core.callsites import CallSite
from dtype_autofix.core.events import Fault, Repair
from dtype_autofix.edits.edit import Edit
from dtype_autofix.fix import records
from dtype_autofix.fix.runs import RecordedRun
from dtype_autofix.recording.records import Location, WatchStarted
from dtype_autofix.recording.sinks import Records

FILE = os.path.realpath("train.py")


def call(line):
    return records.CallId(Location(CallSite(FILE, line)), "f", 1)


def edit(line, cast=".float()"):
    return Edit(FILE, (line, 2), (line, 3), "x", "", cast)


def value(line, dtype="float64"):
    return records.ValueId(call(line), "", dtype)


def fault(line, change=()):
    return records.FaultId(call(line), "torch_layer_input", change)


def made(line, *parent_lines, dtype="float64", wanted="float32", **options):
    """A value that can be cast at its line."""
    key, parents = value(line, dtype), [value(each, dtype) for each in parent_lines] or [None]
    return [*(records.Parent(key, each) for each in parents), records.CandidateEdit(key, wanted, edit(line), **options)]


def at_the_call(key, cast, form, **options):
    line = key.call.site.line
    return records.EditsAtTheCall(key, (edit(line, cast),), form, "float32", (key.call.site, 0), **options)


def repaired(line, odd_value=None, wanted="float32", cast=".float()", guarded_cast=None, are_too_wide=False):
    key = fault(line, (wanted,) if wanted != "float32" else ())
    notice = Fault(key.patch, key.call.site, Repair("the input", "float64", wanted))
    return [
        records.CallReached(key.call, False),
        records.FaultAnnounced(key, notice),
        at_the_call(key, cast, records.Form.SHORT),
        *([at_the_call(key, guarded_cast, records.Form.SCRIPTABLE)] if guarded_cast else []),
        records.OddOperands(key, (odd_value,), wanted, are_too_wide),
    ]


def run_of(*groups, **options):
    """Each group is a record, or a list of them."""
    flat = [record for group in groups for record in (group if type(group) is list else [group])]
    return RecordedRun(Records([WatchStarted(), *flat]), **options)


def project(**answers):
    """Stands in for what the source says. By default it allows every edit."""
    allowed = dict.fromkeys(["can_edit", "allows", "knows_every_use"], lambda _: True)
    return types.SimpleNamespace(**{**allowed, **answers})
