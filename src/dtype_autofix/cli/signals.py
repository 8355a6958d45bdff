"""Passes signals on to a command, once each.

A signal for the whole process group, such as Ctrl-C or a scheduler's, reaches the command by itself, and a second one
would cut its clean-up short. No system call tells whom a signal was meant for, so a witness in the group is asked.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM")
# It answers with the signal's number if that has not come to it too, and otherwise with 0.
_WITNESS = """
import os, signal, time
while question := os.read(0, 1):
    time.sleep(0.05)
    came = question[0] in signal.sigpending() and signal.sigwait(question)
    os.write(1, bytes(1) if came else question)
"""


@contextlib.contextmanager
def forwarded_to(child: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    """It gives the list of the signals that have come."""
    received: list[int] = []
    if os.name == "nt":  # There Ctrl-C goes to every process of the console, and nothing else can be caught.
        with _handled([signal.SIGINT], lambda number, frame: received.append(number)):
            yield received
        return
    numbers = [each for each in signal.Signals if each.name in _FORWARDED and signal.getsignal(each) != signal.SIG_IGN]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)  # The witness inherits this, so its signals stay pending.
    command = [sys.executable, "-I", "-S", "-c", _WITNESS]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as witness:

        def forward(number: int, frame: Any) -> None:
            received.append(number)
            answer = bytes([number])
            with contextlib.suppress(OSError, ValueError):  # The witness has gone.
                witness.stdin.write(answer)  # type: ignore[union-attr]
                answer = witness.stdout.read(1) or answer  # type: ignore[union-attr]
            if answer[0]:
                child.send_signal(answer[0])

        with _handled(numbers, forward):
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            yield received
        witness.kill()


@contextlib.contextmanager
def _handled(numbers: Sequence[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    earlier = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, each in earlier.items():
            signal.signal(number, each)
