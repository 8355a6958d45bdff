"""Times a training step of a 135M model under diagnose, beside the two tools that it replaces.

The contenders take turns in one process, so that the machine's noise cancels. It fails where diagnose is over its bar.
`shadows` measures `--precision` on the bfloat16 step. It uses a process for each contender, to see their peak memory.
"""

import argparse
import contextlib
import copy
import functools
import gc
import json
import os
import re
import statistics
import subprocess
import sys
import time
import tracemalloc
import warnings
from pathlib import Path

from dtype_autofix.core.settings import FINDINGS_VARIABLE
from under_diagnose import DIAGNOSE, restart_under_diagnose

BAR, ROUNDS = 2.0, 7
SHADOWS_TIME_BAR, SHADOWS_MEMORY_BAR, SHADOWS_GROWTH_BAR = 8.0, 4.0, 1.05
PRECISIONS = ("float32", "bfloat16", "autocast")


@contextlib.contextmanager
def watched():
    from dtype_autofix.diagnose import mode

    leave = mode.enter()
    yield
    leave()


def times(precision, tokens, device):
    import torch
    from transformers.debug_utils import DebugUnderflowOverflow

    import workloads

    model = workloads.llama("135m", device).to(torch.bfloat16 if precision == "bfloat16" else torch.float32)
    DebugUnderflowOverflow(hooked := copy.deepcopy(model))
    step, hooked_step = (workloads.train(each, precision == "autocast", tokens) for each in (model, hooked))
    contenders = {
        "plain": (step, contextlib.nullcontext),
        "diagnose": (step, watched),
        "DebugUnderflowOverflow": (hooked_step, contextlib.nullcontext),
        "detect_anomaly": (step, torch.autograd.detect_anomaly),
    }
    seconds = {name: [] for name in contenders}
    for _ in range(1 + ROUNDS):
        for name, (run, context) in contenders.items():
            with context():
                start = time.perf_counter()
                run()
                torch.get_device_module(device).synchronize()
                seconds[name].append(time.perf_counter() - start)
    plain = seconds.pop("plain")[1:]
    ratios = {name: statistics.median(a / b for a, b in zip(each[1:], plain)) for name, each in seconds.items()}
    print(f"{precision}: {statistics.median(plain):.2f} s", *(f"{k} {v:.2f}" for k, v in ratios.items()), sep=", ")
    return ratios["diagnose"] <= BAR


def memory():
    import workloads

    step, heaps = workloads.train(workloads.llama("toy"), is_mixed=True), []
    tracemalloc.start()
    with watched():
        for stretch in range(1, 4):
            for _ in range(50):
                step()
            gc.collect()
            heaps.append(tracemalloc.get_traced_memory()[0])
            print(f"after {stretch * 50} steps of a toy: Python heap +{heaps[-1] / 2**20:.2f} MiB")
    return heaps[2] - heaps[1] < 2**19


def peak_resident_bytes():
    """`ru_maxrss` would start at the peak of the parent."""
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def steps_alone(tokens, device):
    """Prints the seconds and the peak memory so far, for each step."""
    import torch

    import workloads

    step, rows = workloads.train(workloads.llama("135m", device).bfloat16(), False, tokens), []
    for _ in range(1 + ROUNDS):
        start = time.perf_counter()
        step()
        torch.get_device_module(device).synchronize()
        peak = torch.cuda.max_memory_allocated() if device == "cuda" else peak_resident_bytes()
        rows.append((time.perf_counter() - start, peak))
    print(json.dumps(rows))


def shadows(tokens, device):
    alone = [sys.executable, __file__, "--alone", f"--tokens={tokens}", f"--device={device}"]
    starts = {"plain": [], "diagnose": [*DIAGNOSE, "--"], "--precision": [*DIAGNOSE, "--precision", "--"]}
    variables = {name: value for name, value in os.environ.items() if name != FINDINGS_VARIABLE}
    figures = {}
    for name, start in starts.items():
        rows = json.loads(subprocess.check_output([*start, *alone], env=variables, stderr=subprocess.DEVNULL))
        figures[name] = seconds, peak, growth = (
            statistics.median(row[0] for row in rows[1:]),
            rows[-1][1],
            rows[-1][1] / rows[3][1],
        )
        print(f"bfloat16, {name}: {seconds:.2f} s, {peak / 2**20:,.0f} MiB, {growth:.3f} times that after four steps")
    time_ratio, memory_ratio, _ = (ours / plain for ours, plain in zip(figures["--precision"], figures["plain"]))
    print(f"--precision takes {time_ratio:.2f} times the time, and {memory_ratio:.2f} times the memory")
    return time_ratio <= SHADOWS_TIME_BAR and memory_ratio <= SHADOWS_MEMORY_BAR and growth <= SHADOWS_GROWTH_BAR


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(PRECISIONS)}, memory, shadows")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--alone", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.alone:
        sys.exit(steps_alone(options.tokens, options.device))
    if unknown := set(options.names) - {*PRECISIONS, "memory", "shadows"}:
        parser.error(f"no benchmark is called {', '.join(unknown)}")
    restart_under_diagnose()

    import torch  # noqa: F401 (importing it starts the watch)

    from dtype_autofix.diagnose import mode

    mode.leave()
    warnings.simplefilter("ignore")
    names = options.names or ["float32", "memory", "shadows"]  # Many CPUs are too slow in bfloat16 to show a cost.
    benchmarks = {name: functools.partial(times, name, options.tokens, options.device) for name in PRECISIONS}
    benchmarks.update(memory=memory, shadows=functools.partial(shadows, options.tokens, options.device))
    verdicts = {name: benchmarks[name]() for name in names}
    if over := [name for name in names if not verdicts[name]]:
        sys.exit(f"over the bar: {', '.join(over)}")
