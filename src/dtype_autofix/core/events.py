"""What the package has to say. Notices, counts and the log all subscribe to the same event, `Fault`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from dtype_autofix.core import callsites, registry

PREFIX = "dtype-autofix:"


class Repair(NamedTuple):
    """`subject` goes from `found` to `used`, which are dtypes or a few words."""

    subject: str
    found: Any
    used: Any
    lossy: bool = False
    detail: str = ""
    """A repair with a detail is one of a kind, so it is announced even where others have been."""
    by_hand: str = ""
    """The fix for this case, where that is not the patch's usual one."""


class Fault(NamedTuple):
    patch: str
    site: callsites.CallSite
    repair: Repair | None = None
    warning: str = ""
    """What is wrong, for a fault that raises nothing and is not repaired."""

    @property
    def kind(self) -> Fault:
        """The same for all the faults of one kind at one line, so that memory does not grow with their number."""
        return self._replace(repair=self.repair._replace(detail="")) if self.repair and self.repair.detail else self

    @property
    def by_hand(self) -> str:
        return (self.repair and self.repair.by_hand) or registry.patches()[self.patch].advice.by_hand

    def describe(self, verb: str = "repaired") -> str:
        rank, what = callsites.rank(), self.warning
        if self.repair:
            subject, found, used, lossy, detail, _ = self.repair
            remarks = "; ".join(filter(None, ["loses precision" if lossy else "exact", detail]))
            what = f"{verb} {subject}, {dtype_name(found)} -> {dtype_name(used)} ({remarks})."
        on_rank = "" if rank is None else f" on rank {rank}"
        return f"{self.patch} at {self.site}{on_rank}: {what} Fix by hand: {self.by_hand}"


fault_subscribers: list[Callable[[Fault], None]] = []
trouble_subscribers: list[Callable[[str], None]] = []
_troubles_told: set[str] = set()


def publish(fault: Fault) -> None:
    for subscriber in fault_subscribers:
        try:
            subscriber(fault)
        except Exception as error:  # The repair has been made, and the program goes on with it.
            trouble(f"a fault that {fault.patch} met could not be reported: {error!r}", once_for="reporting")


def trouble(message: str, once_for: str = "") -> None:
    """Tell of a problem of the package's own, once for each message or for each `once_for`."""
    if (topic := once_for or message) not in _troubles_told:
        _troubles_told.add(topic)
        for subscriber in trouble_subscribers:
            with contextlib.suppress(Exception):  # There is no other way left to tell of it.
                subscriber(message)


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
