"""A call to a torch function whose arguments a patch may replace."""

from __future__ import annotations

from typing import Any

from dtype_autofix import notices
from dtype_autofix.tensors import tracing
from dtype_autofix.wrapping import Function


class Call:
    """Reads and writes arguments by name, and keeps each one positional or keyword as the caller had it."""

    def __init__(self, names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.names = names
        self.args = list(args)
        self.kwargs = dict(kwargs)
        self.refusal: tuple[str, str] | None = None

    def get(self, name: str) -> Any:
        if name in self.names[: len(self.args)]:
            return self.args[self.names.index(name)]
        return self.kwargs.get(name)

    def set(self, name: str, value: Any) -> None:
        if name in self.names[: len(self.args)]:
            self.args[self.names.index(name)] = value
        else:
            self.kwargs[name] = value

    def refuse(self, patch: str, reason: str) -> None:
        self.refusal = (patch, reason)

    def run(self, function: Function) -> Any:
        if self.refusal is None or tracing.dynamo_is_tracing():
            return function(*self.args, **self.kwargs)
        with notices.left_alone(*self.refusal):
            return function(*self.args, **self.kwargs)
