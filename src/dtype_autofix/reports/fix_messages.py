"""Every sentence that `fix` says. Each is printed after "dtype-autofix: fix: "."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from pathlib import Path

from dtype_autofix.fix import rounds
from dtype_autofix.fix.files import SkipReason, SourceFiles
from dtype_autofix.fix.records import FaultId, WarningAnnounced
from dtype_autofix.fix.runs import RecordedRun
from dtype_autofix.fix.verification import Problem
from dtype_autofix.reports.sentences import NO_PROCESS_WAS_WATCHED

STARTING = (
    f"the command will run at most {rounds.MOST_RUNS} times, and .py files under this folder may be edited in between."
)
INTERRUPTED = "interrupted. The edits that were not yet verified have been reverted."
_PROBLEMS = {
    Problem.NEW_ERROR: "brought a new error, {}",
    Problem.NOT_REACHED: "this run did not reach",
    Problem.FAULT_REMAINS: "left its fault in place",
    Problem.NEW_FAULT: "brought a new fault",
    Problem.NUMBERS_CHANGED: "changed the numbers",
}
_SKIP_REASONS = {
    SkipReason.OUTSIDE: "it is not a .py file under this folder",
    SkipReason.INSTALLED: "it belongs to an installed library",
    SkipReason.READ_ONLY: "it is read-only",
    SkipReason.HARD_LINKS: "it has hard links, which an atomic write would break",
    SkipReason.CHANGED: "it has changed since the run began",
    SkipReason.CHANGED_WITH_EDITS: "it has changed since the run began, and may hold unverified edits",
    SkipReason.UNREADABLE: "it cannot be read: {}",
    SkipReason.OTHER_TEXT: "it is not the text that ran",
    SkipReason.UNWRITABLE_EDITS: "the edits cannot be written in it: {}",
}


def for_progress(event: rounds.Progress) -> str:
    if isinstance(event, rounds.RunStarts):
        return f"the edits are written. Run {event.number} verifies them."
    if isinstance(event, rounds.EditsReverted):
        return f"reverted an edit that {_PROBLEMS[event.problem].format(event.error.rstrip('.'))}."
    return "could not compare the numbers, since the program's own data or seeds differ from run to run."


def for_a_failed_write(error: OSError) -> str:
    return f"could not write, so the edits that were not yet verified have been reverted: {error}"


def for_a_diff(paths: Collection[Path], folder: Path, is_applied: bool) -> str:
    names = ", ".join(sorted(str(path.relative_to(folder)) for path in paths))
    return (
        f"edited {names}." if is_applied else f"the diff for {names} is unverified. --write applies it and runs again."
    )


def summary(last: RecordedRun, files: SourceFiles, in_the_diff: Collection[FaultId] = ()) -> Iterator[str]:
    """What is left after the last run."""
    for path, (reason, detail) in files.skipped.items():
        yield f"no edit can go into {path}, because {_SKIP_REASONS[reason].format(detail)}."
    # One line serves a patch at one of the user's lines, as a notice does.
    left = {(key.call.site, key.patch): each for key, each in reversed(last.faults.items()) if key not in in_the_diff}
    for fault in reversed(left.values()):
        yield f"no edit mends this, so it is still repaired at run time: {fault.notice.describe('repairs')}"
    for (notice,) in dict.fromkeys(last.records.of_type(WarningAnnounced)):
        yield f"there is no edit for the warning of {notice.heading}: {notice.event.subject}."
    if last.was_interrupted:
        yield "interrupted. Only a part of the program has been seen, and no file has changed."
    elif last.error:
        yield f"an error ended the run, or one of its threads, so the code after it has not been seen: {last.error}"
    elif not last.was_watched:
        yield f"watched nothing, because {NO_PROCESS_WAS_WATCHED}"
    elif not last.faults and not files.were_changed_by_others:
        program = "verified. The edited program" if files.changed() else "nothing to fix. The program"
        yield f"{program} ran to its end and needed no repair. That does not prove its results right."
