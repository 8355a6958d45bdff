"""Counts a command's steps, to show them on a terminal, and to end the program after `--steps` of them."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from dtype_autofix.context import dynamo
from dtype_autofix.core import callsites
from dtype_autofix.core.callsites import CallSite
from dtype_autofix.intercept.calls import BEFORE, Call, Plan
from dtype_autofix.output import text
from dtype_autofix.recording.layer_names import named_layers
from dtype_autofix.recording.locations import absolute
from dtype_autofix.recording.records import Stopped
from dtype_autofix.recording.session import Session
from dtype_autofix.source import stack

_SECONDS_BETWEEN_LINES, _SECONDS_FOR_OTHER_RANKS = 5, 30
_POOLS = ("multiprocessing.pool", "concurrent.futures.process")


class _ThreadState(threading.local):
    is_in_a_step = is_in_a_model = False


class Steps:
    def __init__(self, limit: int | None, run: str, sink: Callable[[Any], None], close: Callable[[], None]) -> None:
        """`run` is the number of the command's run, if it has several. `close` writes the process's last records."""
        self._limit, self._run, self._sink, self._close = limit, run, sink, close
        self._steps, self._model_calls, self._last_line = 0, Counter[int](), 0.0
        self._has_an_optimizer = self._has_stopped = False
        self._thread, self._has_a_terminal = _ThreadState(), os.isatty(2)

    def watch(self) -> None:
        if not (self._limit or self._has_a_terminal):
            return
        session = Session("--steps")
        register_optimizer_step_post_hook(self._after_an_optimizers_step)
        # These may skip the optimizer's step, as they do at each step of a job whose gradients are NaN.
        session.add(
            getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler, "step", BEFORE, self._as_one_step
        )
        session.when_imported("deepspeed", lambda module: self._watch_deepspeed(session, module))
        if self._limit:
            session.add(Optimizer, "__init__", BEFORE, lambda call: setattr(self, "_has_an_optimizer", True))
            session.add(torch.nn.Module, "__call__", BEFORE, self._as_a_model_call, self._counts_model_calls)

    def _watch_deepspeed(self, session: Session, deepspeed: ModuleType) -> None:
        session.add(deepspeed.DeepSpeedEngine, "_take_model_step", BEFORE, self._as_one_step)

    @dynamo.skip_frames_of
    def _after_an_optimizers_step(self, *_: Any) -> None:
        if not (dynamo.is_tracing() or self._thread.is_in_a_step):
            dynamo.call_without_dynamo(self._count_unless_nested)

    def _count_unless_nested(self) -> None:
        """An optimizer may wrap others, as ZeroRedundancyOptimizer does."""
        frames = (each for each in stack.frames() if stack.module_name(each) == "torch.optim.optimizer")
        if sum(each.f_code.co_name == "wrapper" for each in frames) <= 1:
            self._count_a_step()

    def _as_one_step(self, call: Call) -> Plan | None:
        return None if self._thread.is_in_a_step else self._while("is_in_a_step", self._count_a_step)

    def _counts_model_calls(self, *_: Any, **__: Any) -> bool:
        return not (self._has_an_optimizer or dynamo.is_tracing() or self._thread.is_in_a_model)

    def _as_a_model_call(self, call: Call) -> Plan | None:
        """A loss, and a transform of a data set, are modules too."""
        model = call.args[0]

        def count() -> None:
            self._model_calls[id(model)] += 1
            self._reach(self._model_calls[id(model)], "call")

        is_a_model = any(layer._parameters for _, layer in named_layers(model))
        return self._while("is_in_a_model", count) if is_a_model and not torch.utils.data.get_worker_info() else None

    def _while(self, flag: str, afterwards: Callable[[], None]) -> Plan:
        def finish(result: Any) -> Any:
            afterwards()
            return result

        setattr(self._thread, flag, True)
        return Plan(cleanup=lambda: setattr(self._thread, flag, False), finish=finish)

    def _count_a_step(self) -> None:
        self._steps += 1
        self._reach(self._steps, "step")

    def _reach(self, number: int, unit: str) -> None:
        is_due = number in (1, 2, self._limit) or time.monotonic() > self._last_line + _SECONDS_BETWEEN_LINES
        if self._has_a_terminal and is_due and not callsites.rank():
            self._last_line = time.monotonic()
            text.say(f"run {self._run or 1}, {unit} {number}{f' of {self._limit}' if self._limit else ''}")
        if self._limit and number >= self._limit and not _is_in_a_pool():
            # One rank alone may evaluate before any has an optimizer. Then it goes on.
            have_all_arrived = self._has_stopped or _meet_the_other_ranks(unit, is_arriving=number == self._limit)
            if have_all_arrived or unit == "step":
                self._stop(unit)

    def _stop(self, unit: str) -> None:
        """SystemExit lets `finally` blocks run, and passes `except Exception`."""
        has_been_caught, self._has_stopped = self._has_stopped, True
        if not has_been_caught:
            users = (
                CallSite(each.f_code.co_filename, each.f_lineno) for each in stack.frames() if stack.is_users(each)
            )
            self._sink(Stopped(self._limit or 0, unit == "step", tuple(map(absolute, users))))
            atexit.register(_leave_the_process_group)
            if threading.current_thread() is threading.main_thread():
                raise SystemExit(0)
        self._close()
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(0)


def _is_in_a_pool() -> bool:
    """A pool would wait for ever for a worker that has ended."""
    return any(stack.module_name(each) in _POOLS and each.f_code.co_name.endswith("worker") for each in stack.frames())


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _leave_the_process_group() -> None:
    if _is_distributed():
        torch.distributed.destroy_process_group()


def _meet_the_other_ranks(unit: str, is_arriving: bool) -> bool:
    """One that left early would break the others' last collective. A barrier could meet another collective."""
    if _is_distributed():
        store, key = torch.distributed.distributed_c10d._get_default_store(), f"dtype-autofix/last {unit}"
        end = time.monotonic() + _SECONDS_FOR_OTHER_RANKS * is_arriving
        with contextlib.suppress(RuntimeError):  # The rank that serves the store has seen them all, and left.
            store.add(key, int(is_arriving))
            while store.add(key, 0) < torch.distributed.get_world_size():
                if time.monotonic() >= end:
                    return False
                time.sleep(0.01)
    return True
