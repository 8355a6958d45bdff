"""What the package has to say. Notices, counts and the log all subscribe to the same event, `Fault`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from dtype_autofix.core import callsites, registry

PREFIX = "dtype-autofix:"
BY_HAND = "Fix by hand:"


class Repair(NamedTuple):
    """`subject` goes from `found` to `used`, which are dtypes or a few words."""

    subject: str
    found: Any
    used: Any
    lossy: bool = False
    detail: str = ""
    """A repair with a detail is one of a kind, so it is announced even where others have been."""
    by_hand: str = ""
    """The fix for this case, where that is not a cast of the operands."""
    cast: str | Callable[[Any, Any], str] = ""
    """A template for the operand's edit, where a plain cast would not do, or a function of its old and new value.

    `{}` is the operand, `{dtype}` its new dtype and `{torch}` the module. A function returns "" where there is no edit.
    """
    then: str = ""
    """What has to be done by hand after that cast."""
    result_cast: str = ""
    """A template for `then`, in which `{}` is the call and `{dtype}` is `found`."""
    is_a_mismatch: bool = True
    """False where the operand is right for the program, and only this operator cannot take it. Its edit stays there."""


class Concern(NamedTuple):
    """A fault that is told of, and not repaired."""

    kind: str
    """A patch gives a "warning", and diagnose gives a "finding"."""
    subject: str
    dtype: Any
    message: str
    """It goes into the log, so it holds no value of a tensor."""
    by_hand: str = ""
    sizes: str = ""
    """What the numbers were. It goes to stderr only."""


class Fault(NamedTuple):
    patch: str
    site: callsites.CallSite
    what: Repair | Concern
    layer: str = ""
    """The path of the layer in its model."""
    fix: str = ""
    """Code that fixes this very call."""
    edits: tuple[Any, ...] = ()
    """Those that `fix` puts in words, if it can be pasted."""

    @property
    def without_detail(self) -> Fault:
        """The same for all the faults of one kind at one line, so that memory does not grow with their number."""
        has_detail = isinstance(self.what, Repair) and self.what.detail
        return self._replace(what=self.what._replace(detail="")) if has_detail else self  # type: ignore[call-arg]

    @property
    def by_hand(self) -> str:
        fix = self.fix or self.what.by_hand or registry.patches()[self.patch].advice.by_hand
        return f"{fix} {self.what.then}" if isinstance(self.what, Repair) and self.what.then and not self.edits else fix

    @property
    def subject(self) -> str:
        subject = self.what.subject
        if self.layer and subject.startswith("a layer's "):
            return f"the {subject.split(' ', 2)[2]} of {self.layer}"
        return f"{subject}{',' if ',' in subject else ''} in {self.layer}" if self.layer else subject

    @property
    def heading(self) -> str:
        """A repair has its layer in its subject."""
        rank = callsites.rank()
        layer = f" in {self.layer}" if self.layer and isinstance(self.what, Concern) else ""
        return f"{self.patch} at {self.site}{'' if rank is None else f' on rank {rank}'}{layer}"

    def describe(self, verb: str = "repaired") -> str:
        what = self.what
        if isinstance(what, Repair):
            precision = "loses precision" if what.lossy else "exact"
            remarks = "; ".join(filter(None, [precision, what.detail]))
            sentence = f"{verb} {self.subject}, {dtype_name(what.found)} -> {dtype_name(what.used)} ({remarks})."
        else:
            sentence = f"{what.message} {what.sizes}".strip()
        return f"{self.heading}: {sentence} {BY_HAND} {self.by_hand}"


fault_subscribers: list[Callable[[Fault], None]] = []
warning_subscribers: list[Callable[[str], None]] = []
_warnings_given: set[str] = set()


def publish(fault: Fault) -> None:
    for subscriber in fault_subscribers:
        try:
            subscriber(fault)
        except Exception as error:  # The repair has been made, and the program goes on with it.
            internal_warning(f"a fault that {fault.patch} met could not be reported: {error!r}", once_for="reporting")


def internal_warning(message: str, once_for: str = "") -> None:
    """Tell of a problem of the package's own, once for each message or for each `once_for`."""
    if (topic := once_for or message) not in _warnings_given:
        _warnings_given.add(topic)
        for subscriber in warning_subscribers:
            with contextlib.suppress(Exception):  # There is no other way left to tell of it.
                subscriber(message)


def size_in_words(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
