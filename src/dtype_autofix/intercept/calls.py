"""What a rule is given, and what it answers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dtype_autofix.core.events import Repair

Function = Callable[..., Any]


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, sys.modules["torch"].Tensor):
        yield value
    elif type(value) in (list, tuple):
        for item in value:
            yield from tensors_in(item)


class Call(NamedTuple):
    """One call of a target. Its arguments are read by name, and each stays positional or keyword as it came."""

    function: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tracer: str | None = None
    """What is recording the call: "graph" (torch.compile, export, make_fx), "jit" or "checkpoint"."""
    names: tuple[str, ...] = ()
    outcome: Any = None
    """The error, for a rule that runs on refusal. The result, for one that runs after the call."""

    def place_of(self, name: int | str) -> int | str:
        """The position of an argument that was given by position, and otherwise its name."""
        return self.names.index(name) if name in self.names[: len(self.args)] else name

    def get(self, name: int | str) -> Any:
        place = self.place_of(name)
        return self.kwargs.get(place) if isinstance(place, str) else self.args[place]

    def replace(self, values: Mapping[Any, Any] = {}, /, **more: Any) -> Call:
        args, kwargs = list(self.args), dict(self.kwargs)
        for name, value in {**values, **more}.items():
            place = self.place_of(name)
            (kwargs if isinstance(place, str) else args)[place] = value  # type: ignore[index]
        return Call(self.function, tuple(args), kwargs, self.tracer, self.names)

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


class Plan(NamedTuple):
    """A rule changes nothing itself. It returns a plan, whose steps are taken in the order of these fields."""

    repairs: Sequence[Repair] = ()
    """Strict mode refuses these first. They are announced last, once the call has succeeded."""
    commit: Callable[[], None] | None = None
    """Changes the program's state, whole or not at all."""
    mend: Mapping[Any, Function] | None = None
    """For each argument to change, by name or position, a function that checks its value and returns the new one.

    A plan in this form is used again, without its rule, for calls from the same line with the same dtypes.
    """
    call: Call | None = None
    """The call to make. By default it is the one that the rule saw or, after the call, none."""
    cleanup: Callable[[], None] | None = None
    """Runs whether or not the call succeeds."""
    finish: Callable[[Any], Any] | None = None
    """Takes the call's result, and returns the one that the program gets."""


class Decline(Exception):
    """A rule raises this for a fault that has no one right repair. The message becomes a note on the call's error."""


class Rule(NamedTuple):
    patch: str
    stage: str
    names: tuple[str, ...]
    decide: Callable[[Call], Plan | None]
    when: Function | None = None
    """Before or after a call: a cheap test of its arguments, which healthy calls fail."""
    foresee: Callable[[Call], bool] | None = None
    """On refusal: whether torch's kernel is sure to refuse the call. A tracer never gets as far as that kernel."""
    spares_fallbacks: bool = False
    """On refusal: whether to stand aside for a statement that expects the error."""
    is_last_resort: bool = False
    """On refusal: the rule cannot tell its fault from the operands, so the other rules are asked first."""
    given: str = ""
    """Before a call: an optional argument, without which `when` is sure to be false."""
