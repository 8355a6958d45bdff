"""Wraps the operators that sit in users' own expressions, for the opt-in patches.

The operator runs first, and a rule sees only a call that torch has refused. So whatever worked keeps its bits.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from dtype_autofix import notices
from dtype_autofix.tensors import builtin_wrappers, tracing
from dtype_autofix.tensors.calls import Call
from dtype_autofix.wrapping import Alias, Change, Function, Wrap

Rule = Callable[[Call], bool]
"""Mends the call's arguments and returns True, or returns False, with or without a refusal."""


def retrying(rule: Rule, signatures: Mapping[str, tuple[str, ...]]) -> Iterator[Change]:
    """`signatures` gives the parameters of each operator, by its path under `torch`."""
    for path, names in signatures.items():
        yield Wrap(torch, path, functools.partial(_wrap, rule, path, names))
        if path in torch.functional.__all__:
            yield Alias(torch.functional, path, torch)


def _wrap(rule: Rule, path: str, names: tuple[str, ...], original: Function) -> Function:
    retry = tracing.no_frame_of_its_own(_retry, host=torch.nn.functional.relu)
    was_bound = tracing.no_frame_of_its_own(builtin_wrappers.was_bound, host=torch.nn.functional.relu)
    has_override, dispatch = torch.overrides.has_torch_function, torch.overrides.handle_torch_function
    namespace, plain, is_builtin = torch, torch.Tensor, inspect.isbuiltin(inspect.unwrap(original))

    def operate(*args: Any, **kwargs: Any) -> Any:
        if is_builtin:
            if args and type(args[0]) is not plain and was_bound(args, path):
                return getattr(namespace, path)(*args[1:], **kwargs)
            # A builtin would name its old self to a subclass or a mode, where `func is torch.matmul` would fail.
            if has_override(operands := (*args, *kwargs.values())):
                return dispatch(getattr(namespace, path), operands, *args, **kwargs)
        try:
            return original(*args, **kwargs)
        except RuntimeError as error:
            call = retry(rule, names, args, kwargs, error)
            if call is None:
                raise
        return operate(*call.args, **call.kwargs)

    return builtin_wrappers.passing_for_builtin(original, operate, path)


def _retry(
    rule: Rule, names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception
) -> Call | None:
    if isinstance(error, (torch.cuda.OutOfMemoryError, notices.StrictModeError)):
        return None
    call = Call(names, args, kwargs)
    if rule(call):
        return call
    if call.refusal:
        notices.add_reason(error, *call.refusal)
    return None
