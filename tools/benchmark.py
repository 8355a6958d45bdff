"""Measures what the package costs, and fails where a cost is over its bar.

Steps are timed in one process, with the wrappers swapped in and out, so that the machine's noise cancels. The control
is the baseline once more, so its distance from 1 is the noise that is left. Each measure has a new process, since a
repair leaves a replay behind that would slow the next program down.
"""

import argparse
import contextlib
import copy
import gc
import logging
import multiprocessing
import os
import platform
import re
import resource
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import tracemalloc
import venv
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
HEALTHY_BARS = {"toy": 1.05, "135m": 1.01, "1b": 1.05}
"""The steps of the 1B model run on a GPU, and like the toy's they wait for Python."""
REPAIRED_BAR, START_BAR, HOOK_BAR = 1.25, 1.10, 0.05
WATCHER_BARS = {
    "toy": {"diagnose": 3.3, "diagnose --precision": 10, "fix": 3},
    "135m": {"diagnose": 2, "diagnose --precision": 6, "fix": 2.5},
    "1b": {},
}
HOOKS_TAKEN_OFF = ({}, {})
TIME_THE_HOOK = """
import gc, time, dtype_autofix
spent, hand_over = [], dtype_autofix._hand_to_engine
def timed(module):
    gc.disable()  # A full collection of torch's objects is due by now, with or without the package.
    start = time.perf_counter()
    hand_over(module)
    spent.append(time.perf_counter() - start)
    gc.enable()
dtype_autofix._hand_to_engine = timed
start = time.perf_counter()
import torch
print(sum(spent), time.perf_counter() - start - sum(spent))
"""


def in_a_new_process(measure, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), quieten_notices) as process:
        return process.submit(measure, *args).result()


def quieten_notices():
    logging.getLogger("dtype_autofix").setLevel(logging.ERROR)


def compare(title, baseline, contender, rounds, bar):
    """Each argument is a function that returns one time. They take turns, and each round gives one ratio."""
    measures, times = [baseline, baseline, contender], [[], [], []]
    for turn in range(-3, rounds):
        for index in (turn % 3, (turn + 1) % 3, (turn + 2) % 3):
            seconds = measures[index]()
            times[index] += [seconds] if turn >= 0 else []
    control, ratio = (statistics.median(a / b for a, b in zip(each, times[0])) for each in times[1:])
    print(f"{title}: {statistics.median(times[0]) * 1000:.2f} ms, control {control:.3f}, ratio {ratio:.3f}", flush=True)
    return ratio <= bar


def set_wrapped(is_wrapped):
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    from dtype_autofix.intercept import targets

    for target in targets.by_wrapper.values():
        for place in target.places:
            targets.put(place, target.wrapper if is_wrapped else target.original)
    for hooks, taken_off in zip((_global_optimizer_pre_hooks, _global_optimizer_post_hooks), HOOKS_TAKEN_OFF):
        source, destination = (taken_off, hooks) if is_wrapped else (hooks, taken_off)
        destination.update(source)
        source.clear()


def timed(step):
    import torch

    start = time.perf_counter()
    step()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def timer(step, is_wrapped, repeats):
    def measure():
        # Every contender pays for a swap, which empties the interpreter's caches.
        for state in not is_wrapped, is_wrapped:
            set_wrapped(state)
        if repeats > 1:
            step()
        return statistics.median(timed(step) for _ in range(repeats))

    return measure


def healthy(size, device, rounds, repeats):
    """`rounds` has a count for the decode step, and one for the training step if that is to be timed."""
    from inputs import workloads

    verdicts = []
    builders = {"decode step": workloads.decode, "autocast training step": workloads.train}
    for (title, build), count in zip(builders.items(), rounds):
        step = build(workloads.llama(size, device))
        timers = timer(step, False, repeats), timer(step, True, repeats)
        verdicts.append(compare(f"{title}, {size}", *timers, count, HEALTHY_BARS[size]))
    return all(verdicts)


def repaired(title, size, device, rounds):
    import torch

    from inputs import workloads

    with torch.no_grad():
        written, by_hand = workloads.faults(workloads.llama(size, device))[title]
        return compare(f"{title}, {size}", timer(by_hand, False, 1), timer(written, True, 1), rounds, REPAIRED_BAR)


def start_up():
    """The worst case is an environment with nothing else in it."""

    def starting(folder, with_package):
        venv.create(folder, symlinks=True)
        if with_package:
            installed, (site,) = Path(sysconfig.get_path("purelib")), Path(folder).glob("lib/*/site-packages")
            shutil.copytree(installed / "dtype_autofix", site / "dtype_autofix")
            shutil.copy(installed / "dtype_autofix.pth", site)

        def measure():
            start = time.perf_counter()
            subprocess.run([Path(folder, "bin/python"), "-c", "pass"], check=True)
            return time.perf_counter() - start

        return measure

    with tempfile.TemporaryDirectory() as bare, tempfile.TemporaryDirectory() as ours:
        return compare("starting Python", starting(bare, False), starting(ours, True), 300, START_BAR)


def import_hook():
    runs = [subprocess.check_output([sys.executable, "-c", TIME_THE_HOOK], text=True).split() for _ in range(15)]
    hook, torch = (statistics.median(map(float, column)) for column in zip(*runs))
    print(f"importing torch: {torch * 1000:.0f} ms, and {hook * 1000:.1f} ms in the hook, {hook / torch:.2%}")
    return hook / torch <= HOOK_BAR


def memory():
    import torch

    layer, x, done, heaps = torch.nn.Linear(2, 2), torch.ones(1, 2).bfloat16(), 0, []
    tracemalloc.start()
    for repairs in 1_000, 100_000, 1_000_000:
        for _ in range(repairs - done):
            layer(x)
        done, peak = repairs, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        heaps.append(tracemalloc.get_traced_memory()[0])
        print(f"after {repairs} repairs: Python heap +{heaps[-1]} B, peak RSS {peak} KiB")
    tracemalloc.stop()
    return heaps[2] - heaps[1] < 10_000


def watching(name):
    """The context in which a step runs under one of our commands, or under a peer."""
    import torch

    import dtype_autofix
    from dtype_autofix.fix.trace import tracer

    return {
        "diagnose": dtype_autofix.diagnose,
        "diagnose --precision": lambda: dtype_autofix.diagnose(precision=True),
        "fix": lambda: contextlib.closing(tracer.start(lambda record: None)),
        "detect_anomaly": torch.autograd.detect_anomaly,
    }.get(name, contextlib.nullcontext)()


def watchers(size, precision, device, rounds):
    """Time a training step of 128 tokens, or 32 for the toy. The first step under each watcher is not counted."""
    from transformers.debug_utils import DebugUnderflowOverflow

    from inputs import workloads

    warnings.simplefilter("ignore")
    model = workloads.llama(size, device)
    model = model.bfloat16() if precision == "bfloat16" else model
    DebugUnderflowOverflow(hooked := copy.deepcopy(model))
    step, hooked_step = (
        workloads.train(each, precision == "autocast", 32 if size == "toy" else 128) for each in (model, hooked)
    )
    times = {name: [] for name in ("plain", "detect_anomaly", "DebugUnderflowOverflow", *WATCHER_BARS["toy"])}
    for _ in range(rounds):
        for name, seconds in times.items():
            run = hooked_step if name == "DebugUnderflowOverflow" else step
            with watching(name):
                run()
                seconds.append(statistics.median(timed(run) for _ in range(5 if size == "toy" else 1)))
    plain = times.pop("plain")
    ratios = {name: statistics.median(a / b for a, b in zip(seconds, plain)) for name, seconds in times.items()}
    print(
        f"{size}, {precision}: {statistics.median(plain) * 1000:.0f} ms",
        *(f"{k} {v:.2f}" for k, v in ratios.items()),
        sep=", ",
        flush=True,
    )
    return all(ratios[name] <= bar for name, bar in WATCHER_BARS[size].items())


def memory_under(name):
    """The Python heap must not grow with a toy's steps. The peak is that of two bfloat16 steps of the 135M model."""
    from inputs import workloads

    step, heaps = workloads.train(workloads.llama("toy")), []
    with watching(name):
        tracemalloc.start()
        for _ in range(3):
            for _ in range(100):
                step()
            gc.collect()
            heaps.append(tracemalloc.get_traced_memory()[0] / 2**20)
        tracemalloc.stop()
        step = workloads.train(workloads.llama("135m").bfloat16(), is_mixed=False, tokens=128)
        for _ in range(2):
            step()
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20
    print(
        f"{name}: heap after 100, 200 and 300 steps",
        *(f"{each:.1f}" for each in heaps),
        f"MiB, peak {peak:.1f} GiB",
        flush=True,
    )
    return heaps[2] - heaps[1] < 1


FAULTS = ("a float32 head", "an integer mask", "float32 embeddings")
BENCHMARKS = {
    "start": [(start_up,)],
    "import": [(import_hook,)],
    "healthy": [(healthy, "toy", "cpu", (1500, 500), 3), (healthy, "135m", "cpu", (300,), 3)],
    "repaired": [(repaired, title, "135m", "cpu", 150) for title in FAULTS],
    "memory": [(memory,)],
    "watchers": [
        (watchers, "toy", "autocast", "cpu", 7),
        *((watchers, "135m", each, "cpu", 3) for each in ("float32", "bfloat16")),
    ],
    "watchers-memory": [(memory_under, name) for name in ("plain", *WATCHER_BARS["toy"])],
    "gpu": [
        (healthy, "1b", "cuda", (60, 30), 3),
        *((repaired, title, "1b", "cuda", 100) for title in FAULTS),
        (watchers, "1b", "autocast", "cuda", 5),
    ],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}; default: all but gpu")
    names = parser.parse_args().names or [name for name in BENCHMARKS if name != "gpu"]
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"no benchmark is called {', '.join(unknown)}")
    print(platform.platform(), f"Python {platform.python_version()}", flush=True)
    verdicts = {name: [in_a_new_process(*measure) for measure in BENCHMARKS[name]] for name in names}
    if over := [name for name in names if not all(verdicts[name])]:
        sys.exit(f"over the bar: {', '.join(over)}")
