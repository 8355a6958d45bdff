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
    """The path of the innermost running layer in its model. The model itself goes by its class."""
    library: CallSite | None = None
    """The line of the library that made the call, if one stands between the user's code and torch."""
    is_backward: bool = False
    """In backward, the other fields are those of the forward operator whose gradient is being computed."""
    layer_with_model: str = ""
    """The layer's name for where another model has the same path, such as "actor.0"."""
    is_in_stock_code: bool = False
    """Whether one of torch's own layers or optimizers made the call."""
    is_under_autocast: bool = False
    """It is only filled in for a finding."""

    @property
    def line(self) -> CallSite:
        """The innermost line outside torch."""
        return self.library or self.site

    @property
    def is_editable(self) -> bool:
        """Whether the operator is written out in the user's own line."""
        return not (self.library or self.is_in_stock_code)


class SharedPaths(NamedTuple):
    """These paths are those of layers in more than one of the models that have run."""

    paths: frozenset[str]


class WatchStarted(NamedTuple):
    """A process is being watched. Without this record, a run that is silent has shown nothing."""


class RecordsLost(NamedTuple):
    """A process could not write some of its records, as on a full disk."""


class Stopped(NamedTuple):
    """`--steps` has ended a process."""

    steps: int
    has_an_optimizer: bool
    """Without one, the calls of a model were counted."""
    sites: tuple[CallSite, ...]
    """The user's lines on the stack."""


class Count(NamedTuple):
    """`key` has occurred `number` more times."""

    key: Hashable
    number: int
