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
    layer_operand: str = ""
    """Which operand of a layer is cast to the dtype of its weights, such as "input" or "bias", if one is."""
    is_of_a_write: bool = False
    """Whether the source of a write is cast to the dtype of its destination."""


class Diagnostic(NamedTuple):
    """A fault that is reported, and not repaired."""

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
    event: Repair | Diagnostic
    layer: str = ""
    """The path of the layer in its model."""
    fix: str = ""
    """Code that fixes this very call."""
    edits: tuple[Any, ...] = ()
    """Those that `fix` puts in words, if it can be pasted."""

    @property
    def without_detail(self) -> Fault:
        """The same for all the faults of one kind at one line, so that memory does not grow with their number."""
        has_detail = isinstance(self.event, Repair) and self.event.detail
        return self._replace(event=self.event._replace(detail="")) if has_detail else self  # type: ignore[call-arg]

    def as_plain_data(self) -> Fault:
        """A copy for another process, which may not have torch. Its dtypes are names, and it holds no function."""
        event = self.without_detail.event
        if isinstance(event, Repair):
            event = event._replace(found=dtype_name(event.found), used=dtype_name(event.used), cast="")
        else:
            event = event._replace(dtype=dtype_name(event.dtype))
        return self._replace(event=event)

    @property
    def by_hand(self) -> str:
        fix = self.fix or self.event.by_hand or registry.patches()[self.patch].advice.by_hand
        return (
            f"{fix} {self.event.then}" if isinstance(self.event, Repair) and self.event.then and not self.edits else fix
        )

    @property
    def subject(self) -> str:
        subject = self.event.subject
        if self.layer and isinstance(self.event, Repair) and self.event.layer_operand:
            return f"the {self.event.layer_operand} of {self.layer}"
        return f"{subject}{',' if ',' in subject else ''} in {self.layer}" if self.layer else subject

    @property
    def heading(self) -> str:
        """A repair has its layer in its subject."""
        layer = self.layer if isinstance(self.event, Diagnostic) else ""
        return heading(self.patch, self.site, callsites.rank(), layer)

    def describe(self, verb: str = "repaired") -> str:
        event = self.event
        if isinstance(event, Repair):
            precision = "loses precision" if event.lossy else "exact"
            remarks = "; ".join(filter(None, [precision, event.detail]))
            sentence = f"{verb} {self.subject}, {dtype_name(event.found)} -> {dtype_name(event.used)} ({remarks})."
        else:
            sentence = f"{event.message} {event.sizes}".strip()
        return f"{self.heading}: {sentence} {BY_HAND} {self.by_hand}"


def heading(name: str, site: callsites.CallSite, rank: int | None, layer: str) -> str:
    """How a notice or a finding begins. Scripts read this."""
    return f"{name} at {site}{'' if rank is None else f' on rank {rank}'}{f' in {layer}' if layer else ''}"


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
