"""The records that both commands use. A record is a tuple of facts that needs no torch, so its dtypes are names."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from dtype_autofix.core.callsites import CallSite


class Location(NamedTuple):
    """Where torch was called."""

    site: CallSite
    """The nearest line of the user's own code."""
    layer: str = ""
    """The path of the innermost running layer in its model."""
    library: CallSite | None = None
    """The line of the library that made the call, if one stands between the user's code and torch."""
    is_backward: bool = False
    """In backward, the other fields are those of the forward operator whose gradient is being computed."""


class WatchStarted(NamedTuple):
    """A process is being watched. Without this record, a run that is silent has shown nothing."""


class Count(NamedTuple):
    """`key` has occurred `number` more times."""

    key: Hashable
    number: int
