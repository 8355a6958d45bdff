"""A cause that may yet turn out to be harmless, such as a NaN that `where` goes on to discard.

It is reported once its NaN has lasted for a while, has been read by the program, or is still there as the run ends.
"""

from __future__ import annotations

import time

from dtype_autofix.diagnosis.state import SharedState
from dtype_autofix.recording.findings import Symptom

_OPERATORS_TO_WAIT = 100


class PendingCauses:
    def __init__(self, state: SharedState) -> None:
        self.state = state
        self.waiting: dict[Cause, int] = {}
        """For how many more operators each has to last."""
        self.has_any = False
        """Whether there has been a cause, so that some tensor may be tagged with it."""
        state.session.on_fork(self.waiting.clear)

    def count_an_operator(self) -> None:
        for cause, left in list(self.waiting.items()):
            self.waiting[cause] = left - 1
            if left <= 1:
                cause.report()

    def undecided(self) -> list[tuple[Symptom, float]]:
        return [(cause.symptom, cause.time) for cause in list(self.waiting) if cause.symptom]


class Cause:
    """The tensors that hold its consequences are tagged with it. Without a symptom, they are deliberate."""

    def __init__(self, pending: PendingCauses, symptom: Symptom | None) -> None:
        self._pending, self.symptom, self.time = pending, symptom, time.time()
        pending.has_any = True

    @property
    def is_settled(self) -> bool:
        return self.symptom is None

    def report(self) -> None:
        symptom, self.symptom = self.symptom, None
        self.stop_waiting()
        if symptom:
            self._pending.state.report(symptom, self.time)

    def wait(self) -> None:
        """Report the cause later, unless its consequences vanish first."""
        if not self.is_settled:
            self._pending.waiting.setdefault(self, _OPERATORS_TO_WAIT)

    def stop_waiting(self) -> None:
        self._pending.waiting.pop(self, None)

    def has_reached_a_result(self, is_nan: bool, is_a_scalar: bool) -> None:
        """A result is inf or NaN because of this."""
        if is_nan or is_a_scalar:
            self.wait()

    def has_vanished_in(self, operator: str) -> None:
        """An operator has made a finite result from its consequences."""
        self.stop_waiting()
