"""A cause that may yet turn out to be harmless, such as a NaN that `where` goes on to discard.

It is told once the NaN has lasted for a while, or when the process ends.
"""

from __future__ import annotations

import os
import time

from dtype_autofix.diagnose import batches, findings, places
from dtype_autofix.intercept.guard import guarded
from dtype_autofix.numerics import values

_OPERATORS_TO_WAIT = 100
_waiting: dict[Cause, int] = {}
"""How many more operators each has to last."""


class Cause:
    """It is the tag of each tensor that holds its consequences. Without a finding, they are deliberate."""

    def __init__(self, finding: findings.Finding | None, place: places.Place | None = None) -> None:
        self._finding, self._place, self._time = finding, finding and (place or places.here()), time.time()

    @property
    def is_settled(self) -> bool:
        return self._finding is None

    def tell(self) -> None:
        finding, self._finding = self._finding, None
        _waiting.pop(self, None)
        if finding:
            findings.tell(finding, self._place, self._time)

    def has_reached(self, is_nan: bool, is_a_scalar: bool) -> None:
        """A result is inf or NaN because of this."""
        if is_nan or is_a_scalar:
            self.wait()

    def wait(self) -> None:
        if not self.is_settled:
            _waiting.setdefault(self, _OPERATORS_TO_WAIT)

    def has_vanished_in(self, operator: str) -> None:
        _waiting.pop(self, None)


def count_an_operator() -> None:
    for cause, left in list(_waiting.items()) if _waiting else ():
        _waiting[cause] = left - 1
        if left <= 1:
            cause.tell()


def tell_all() -> None:
    with values.unobserved():
        guarded("diagnose", batches.read)
    for cause in list(_waiting):
        cause.tell()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_waiting.clear)
