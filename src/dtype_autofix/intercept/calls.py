"""What a rule is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dtype_autofix.core.events import BY_HAND, Repair

Function = Callable[..., Any]
AFTER, BEFORE, ON_REFUSAL = STAGES = ("after", "before", "on refusal")
"""In the order in which a target's rules are asked, so that a rule for after the call encloses the others."""
UNTOUCHED: Any = object()
"""No rule has acted, so the call goes on, or its error stands."""


class Call(NamedTuple):
    """One call of a target. Its arguments are read by name, and each stays positional or keyword as it came."""

    function: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tracer: str | None = None
    """What stands between the call and torch's kernel, so that a refusal has to be foreseen.

    It is "graph" (torch.compile, export, make_fx), "jit", "shards" (a DTensor) or "checkpoint".
    """
    names: tuple[str, ...] = ()
    error: Exception | None = None
    """For a rule that runs on refusal."""
    result: Any = UNTOUCHED
    """For a rule that runs after the call."""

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

    def with_casts(self, casts: Mapping[Any, Function]) -> Call:
        """Each function is given the argument of its name or position, and returns the new one."""
        return self.replace({name: cast(self.get(name)) for name, cast in casts.items()})

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


class Plan(NamedTuple):
    """A rule changes nothing itself. It returns a plan, whose steps are taken in the order of these fields."""

    repairs: Sequence[Repair] = ()
    """Strict mode refuses these first. They are announced last, once the call has succeeded."""
    commit: Callable[[], None] | None = None
    """Changes the program's state, whole or not at all."""
    call: Call | None = None
    """The call to make. By default it is the one that the rule saw or, after the call, none."""
    replayed_casts: Mapping[Any, Function] | None = None
    """In place of `call`, for a fault in a hot loop: the casts of `Call.with_casts`.

    They and `finish` are used again, without the rule, for like calls from the same line. Those hold other values, so
    each cast has to check the values itself, and raise Decline.
    """
    cleanup: Callable[[], None] | None = None
    """Runs whether or not the call succeeds."""
    finish: Callable[[Any], Any] | None = None
    """Takes the call's result, and returns the one that the program gets."""
    changed: Sequence[tuple[str, Any, Any]] = ()
    """For the fix by hand: the name, old value and new value of each operand that is cast outside `call`."""
    averts: tuple[type[Exception], ...] = ()
    """For a rule that runs before or after the call: the error that it prevents, which the program may expect."""


class Decline(Exception):
    """A rule raises this for a fault that has no one right repair. The message becomes a note on the call's error."""

    def __init__(self, reason: str, by_hand: str = "") -> None:
        """`by_hand` takes the place of the patch's usual fix, which is the very cast that has been declined."""
        super().__init__(f"{reason} {BY_HAND} {by_hand}" if by_hand else reason)


Decide = Callable[[Call], "Plan | None"]


def every_call(*args: Any, **kwargs: Any) -> bool:
    return True


class Rule(NamedTuple):
    stage: str
    decide: Decide
    when: Function = every_call
    """Before or after a call: a cheap test of its arguments, which healthy calls fail."""
    will_refuse: Callable[[Call], bool] | None = None
    """On refusal: whether torch's kernel is sure to refuse the call. A tracer never gets as far as that kernel."""
    is_an_operator: bool = True
    """False for a loss, attention or a step of a library. Around those, a `try` that only logs is no probe."""
    is_last_resort: bool = False
    """The other rules of its stage are asked first."""
    names: tuple[str, ...] = ()
    """Those of the target's parameters."""
    patch: str = ""
