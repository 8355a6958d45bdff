"""Every sentence that `fix` says. Each is printed after "dtype-autofix: fix: "."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from dtype_autofix.fix import plan, rounds, snapshot
from dtype_autofix.fix.files import SkipReason, SourceFiles
from dtype_autofix.fix.records import FaultId, Obstacle, WarningAnnounced
from dtype_autofix.fix.reruns import CannotRerunError, Hindrance
from dtype_autofix.fix.runs import RecordedRun
from dtype_autofix.fix.verification import Problem
from dtype_autofix.reports import sentences

STARTING = "the command runs once here. Up to {} more runs, in a temporary copy of this folder, verify the edits."
TOO_MANY_FILES = (
    f"this folder holds over {snapshot.MOST_FILES:,} files, which is more than a rerun can keep track of. Move the "
    "data out and put a symbolic link in its place, or leave out --write and --precision to get the diff."
)
INTERRUPTED = "interrupted during a rerun."
EDITED = "edited {}."
VERIFIED_BUT_NOT_WRITTEN = "the diff for {} is verified, and has not been applied. `git apply` takes it."
NOT_WRITTEN = "the diff for {} is unverified, and has not been applied. `git apply` takes it."
_PROBLEMS = {
    Problem.NEW_ERROR: "dropped an edit that brought a new error, {}.",
    Problem.NOT_REACHED: "dropped an edit that this run did not reach.",
    Problem.FAULT_REMAINS: "dropped an edit that left its fault in place.",
    Problem.NEW_FAULT: "dropped an edit that brought a new fault.",
    Problem.OTHER_NUMBERS: (
        "this run gave other numbers than the one before. An edit may have moved them, or two runs may differ by "
        "themselves. Keeping to the edits that can be verified within one run."
    ),
}
_HINDRANCES = {
    Hindrance.NO_COPY: "this folder could not be copied: {}",
    Hindrance.CHANGED_DATA: "the first run has changed {}, of which there is no copy",
    Hindrance.WRITES_OUTSIDE: (
        "a rerun would write to {}, which is outside its temporary copy of this folder. It was stopped. Have the "
        "program write under this folder, by a relative path"
    ),
    Hindrance.READS_A_PIPE: "the program reads input that was piped in. Give it a file, as in `< input.txt`",
    Hindrance.LOST_RECORDS: "the records of the rerun could not all be written. Is the temporary folder full?",
}
_OBSTACLES = {
    Obstacle.OTHER_CALLERS: "no edit of this line is sure to leave its other callers as they are",
    Obstacle.VARYING_REPAIR: "this line needs different casts for different batches",
    Obstacle.LOST_WRITE: "the array is written to, and after a cast that write would not reach the tensor",
    None: "no edit mends this",
}
_SKIP_REASONS = {
    SkipReason.OUTSIDE: "it is not a .py file under this folder",
    SkipReason.INSTALLED: "it belongs to an installed library",
    SkipReason.READ_ONLY: "it is read-only",
    SkipReason.HARD_LINKS: "it has hard links, which an atomic write would break",
    SkipReason.CHANGED: "it has changed since the run began",
    SkipReason.UNREADABLE: "it cannot be read: {}",
    SkipReason.OTHER_TEXT: "it is not the text that ran",
    SkipReason.UNWRITABLE_EDITS: "the edits cannot be written in it: {}",
}


def for_progress(event: rounds.Progress) -> str:
    if isinstance(event, rounds.RunStarts):
        return f"run {event.number} tries the edits in the copy."
    if isinstance(event, rounds.EditsDropped):
        return _PROBLEMS[event.problem].format(event.error.rstrip("."))
    return "two runs of this program differ by themselves, so each edit was compared with its repair in the first run."


def for_success(last: RecordedRun, is_edited: bool, has_shadows: bool) -> str:
    verdict, program = ("verified", "The edited program") if is_edited else ("nothing to fix", "The program")
    if last.stop:
        verdict += f", in the first {sentences.for_a_count(last.stop)} only"
    clean = "had no finding and needed no repair" if has_shadows else "needed no repair"
    ran = f"{clean} in those" if last.stop else f"ran to its end{',' if has_shadows else ' and'} {clean}"
    return f"{verdict}. {program} {ran}. That does not prove its results right."


def for_a_hindrance(error: CannotRerunError) -> str:
    reason = _HINDRANCES[error.hindrance].format(error.detail)
    return f"cannot verify the edits, because {reason}{'' if reason.endswith('?') else '.'}"


def for_a_failed_write(error: OSError) -> str:
    return f"could not write the edits: {error}"


def what_is_left(attempt: rounds.Rounds, files: SourceFiles, in_the_diff: Collection[FaultId]) -> Iterator[str]:
    last = attempt.run
    # One line serves a patch at one of the user's lines, as a notice does.
    left = {(key.call.site, key.patch): each for key, each in reversed(last.faults.items()) if key not in in_the_diff}
    lines = [
        f"{_OBSTACLES[plan.obstacle_to(fault, attempt.project)]}, so it is still repaired at run time: "
        + fault.notice.describe("repairs")
        for fault in reversed(left.values())
    ]
    for path, (reason, detail) in (
        files.skipped.items() if lines or SkipReason.CHANGED in dict(files.skipped.values()) else ()
    ):
        yield f"no edit can go into {path}, because {_SKIP_REASONS[reason].format(detail)}."
    yield from lines
    if any(site.file.startswith(("Cell In[", "<ipython")) for site, _ in left):
        yield "a notebook's cells are not edited. Paste each fix by hand into its cell."
    for fault in attempt.source.faults_not_reached:
        yield f"the rerun did not reach this, so it is not known to be mended: {fault.notice.describe('repairs')}"
    for (notice,) in dict.fromkeys(last.records.of_type(WarningAnnounced)):
        yield f"there is no edit for the warning of {notice.heading}: {notice.event.subject}."
    yield from _what_was_not_seen(last)


def _what_was_not_seen(last: RecordedRun) -> Iterator[str]:
    if last.was_interrupted:
        yield "interrupted. Only a part of the program has been seen, and no file has changed."
    elif last.has_lost_records:
        yield "the records of the run are incomplete, so it may have other faults. Is the temporary folder full?"
    elif last.has_a_dead_process:
        yield "a watched process has died, or is still running, so the rest of its code has not been seen."
    elif last.error:
        yield f"an error ended the run, or a part of it, so the code after it has not been seen: {last.error}"
    elif not last.was_watched:
        yield f"watched nothing, because {sentences.NO_PROCESS_WAS_WATCHED}"
