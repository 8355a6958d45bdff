"""A cause that may yet turn out to be harmless, such as a NaN that `where` or `nanmean` goes on to drop.

It waits while a tensor holds its consequences. It is reported once the program reads one, a weight gets one, or the
last such tensor is freed or outlives the run, unless an operator has dropped them by then.
"""

from __future__ import annotations

import time
import weakref
from typing import Any, NamedTuple

from dtype_autofix.diagnosis.operators import OperatorCall
from dtype_autofix.diagnosis.state import SharedState


class PendingCauses:
    def __init__(self, state: SharedState) -> None:
        self.state = state
        self.waiting: weakref.WeakSet[Cause] = weakref.WeakSet()
        self.has_any = False
        """Whether there has been a cause, so that some tensor may be tagged with it."""
        state.session.on_fork(self._forget)

    def undecided(self) -> list[tuple[Any, float]]:
        return [(cause.symptom, cause.time) for cause in list(self.waiting)]

    def _forget(self) -> None:
        for cause in list(self.waiting):
            cause.stop_waiting()


class Cause:
    """The tensors that hold its consequences are tagged with it."""

    def __init__(self, pending: PendingCauses, symptom: Any) -> None:
        """`symptom` may also be an `Unwatched`. It is None where the consequences are deliberate."""
        self._pending, self.symptom, self.time = pending, symptom, time.time()
        self.key = getattr(symptom, "key", symptom)
        self.is_settled, self.is_waiting = symptom is None, False
        self._gradients: set[int] = set()
        """The storages that hold its consequences, and that backward has not used up."""
        pending.has_any = True

    def __del__(self) -> None:
        if self.is_waiting:
            self.report()

    def report(self) -> None:
        was_settled, self.is_settled = self.is_settled, True
        self.stop_waiting()
        if not was_settled:
            self._pending.state.report(self.symptom, self.time)

    def wait(self) -> None:
        """Report the cause later, unless its consequences vanish first."""
        if not (self.is_settled or self.is_waiting):
            self.is_waiting = True
            self._pending.waiting.add(self)

    def stop_waiting(self) -> None:
        self.is_waiting = False
        self._pending.waiting.discard(self)

    def has_reached(self, call: OperatorCall, address: int, is_harmful: bool) -> None:
        """A result is inf or NaN because of this. A NaN is harmful, and so is a single number that is inf."""
        if call.is_backward:
            self._gradients = self._gradients.difference(each.address for each in call.notes) | {address}
        if is_harmful:
            self.wait()

    def has_vanished_in(self, call: OperatorCall) -> None:
        """An operator has made a finite result from its consequences."""
        self.has_been_used_up_by(call)

    def has_been_used_up_by(self, call: OperatorCall) -> None:
        """In backward, another branch may still have them."""
        self._gradients.difference_update(each.address for each in call.notes)
        if not (call.is_backward and self._gradients):
            self.stop_waiting()


class Trail(NamedTuple):
    """The tag of a tensor that holds the inf or NaN of some causes, or the zeros that they have left."""

    causes: tuple[Cause, ...]
    steps_as_zeros: int = 0

    @classmethod
    def into(cls, call: OperatorCall) -> Trail | None:
        """That of all the operands. Zeros count only where none holds inf or NaN."""
        trails = [tag for tag in call.tags if type(tag) is cls]
        if len(trails) < 2:
            return trails[0] if trails else None
        steps, by_key = min(each.steps_as_zeros for each in trails), dict[Any, Cause]()
        for cause in (cause for each in trails if steps or not each.steps_as_zeros for cause in each.causes):
            if by_key.setdefault(cause.key, cause) is not cause:  # A loop has made both, and the first stands for it.
                cause.stop_waiting()
        return cls(tuple(by_key.values()), steps)

    @property
    def is_settled(self) -> bool:
        return any(each.is_settled for each in self.causes)

    def report(self) -> None:
        for cause in self.causes:
            cause.report()
