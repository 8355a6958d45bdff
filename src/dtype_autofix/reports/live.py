"""Prints and logs each finding as it is made, so that a long job shows it beside the step that it came from."""

from __future__ import annotations

import os
import sys
from typing import Any

from dtype_autofix.output import loader_workers, log, text
from dtype_autofix.recording.findings import Detection, Gap, Unwatched
from dtype_autofix.recording.sinks import Sink
from dtype_autofix.reports import report, sentences


def log_and_store(store: Sink, record: Any) -> None:
    """Put a finding in the audit log, and hand any record on."""
    if isinstance(record, Detection):
        log.add(report.as_fault(record.symptom))
    store(record)


def print_log_and_store(store: Sink, record: Any) -> None:
    """Like `log_and_store`, but print a finding first."""
    if isinstance(record, Detection) and not loader_workers.another_has_said(str(record.symptom.key)):
        text.say(text.for_terminal(str(report.Finding.of(record))))
        record = record._replace(printed_to=identity_of_stderr())
    elif record == Unwatched(Gap.SHADOWS_OUT_OF_MEMORY):
        text.say(sentences.SHADOWS_STOPPED)
    log_and_store(store, record)


def identity_of_stderr() -> tuple[int, int] | None:
    """What tells the command whether a process has printed to its terminal, or to a capture such as pytest's."""
    try:
        status = os.fstat(sys.stderr.fileno())
    except (OSError, ValueError, AttributeError):
        return None
    return status.st_dev, status.st_ino
