"""Asks the installed torch which dtypes it accepts, since that differs by release, device and autocast state."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from dtype_autofix.notices import runs_when_traced

# For fast paths, where naming the device would cost too much. Only the patches for torch 2 use it.
is_any_autocast_enabled = getattr(torch._C, "_is_any_autocast_enabled", bool)


@runs_when_traced
def autocast_dtype(device_type: str) -> torch.dtype | None:
    if hasattr(torch, "get_autocast_dtype"):
        enabled = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
        return torch.get_autocast_dtype(device_type) if enabled else None
    if device_type == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


def probe(experiment: Callable[..., Any]) -> Callable[..., Any]:
    """Turn `experiment(device, *constants)`, which tries torch on tiny tensors, into a question that is asked once.

    It runs under the caller's autocast state but in a thread of its own, where no tracer, mode or saved-tensor hook
    of the program can see it. An answer of None means "could not tell", and is asked for again.
    """
    answers: dict[tuple[Any, ...], Any] = {}

    def run(key: tuple[Any, ...]) -> None:
        autocast, device, *constants = key
        if autocast:
            # Never left, as the state ends with the thread. Leaving would clear the program's cache of cast weights,
            # and a weight that is cast twice sums its gradient in another order.
            torch.autocast(device.type, autocast, cache_enabled=False).__enter__()
        answers[key] = experiment(device, *constants)

    def ask(device: torch.device, *constants: Any) -> Any:
        key = (autocast_dtype(device.type), device, *constants)
        if answers.get(key) is None:
            thread = threading.Thread(target=run, args=(key,), name="dtype-autofix probe")
            thread.start()
            thread.join()
        return answers.get(key)

    return runs_when_traced(ask)


def runs(function: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
    try:
        function(*args, **kwargs)
    except Exception:  # torch rejects dtypes with several kinds of error.
        return False
    return True
