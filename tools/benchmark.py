"""Measures what the package costs. Runs are interleaved, and a second off run shows how much of a ratio is noise."""

import argparse
import contextlib
import os
import platform
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path

WORKLOADS = Path(__file__).with_name("workloads.py")
IMPORT = "import torch; from transformers import LlamaForCausalLM"


def environment(mode):
    return {**os.environ, "DTYPE_AUTOFIX": mode, "OMP_NUM_THREADS": "1"}


def process(code, mode, python=sys.executable):
    def measure():
        start = time.perf_counter()
        subprocess.run([python, "-c", code], env=environment(mode), check=True)
        return time.perf_counter() - start

    return contextlib.nullcontext(measure)


@contextlib.contextmanager
def worker(workload, mode):
    command = [sys.executable, WORKLOADS, *workload.split()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment(mode), text=True, **pipes) as child:

        def measure():
            print(file=child.stdin, flush=True)
            return float(child.stdout.readline() or sys.exit(f"failed: {' '.join(map(str, command))}"))

        yield measure


def compare(title, contenders, rounds, restarts=1):
    """The first contender is the baseline. Restarts even out the luck of each process's memory layout."""
    times = {name: [] for name in contenders}
    for _ in range(restarts):
        with contextlib.ExitStack() as stack:
            running = [(name, stack.enter_context(start())) for name, start in contenders.items()]
            for _, measure in running:
                measure()
            for turn in range(rounds):
                for name, measure in running[turn % len(running) :] + running[: turn % len(running)]:
                    times[name].append(measure())
    (baseline, base), *others = times.items()
    ratios = (f"{name} {statistics.median(a / b for a, b in zip(each, base)):.3f}" for name, each in others)
    print(f"{title}: {baseline} {statistics.median(base) * 1000:.2f} ms, {', '.join(ratios)}", flush=True)


def modes(start):
    return {name: lambda name=name: start(name.split()[0]) for name in ("off", "off again", "on", "all")}


def bare_python(folder, with_package):
    """The worst case for start-up: an environment with nothing else in it."""
    venv.create(folder, symlinks=True)
    if with_package:
        installed, (site,) = Path(sysconfig.get_path("purelib")), Path(folder).glob("lib/*/site-packages")
        shutil.copytree(installed / "dtype_autofix", site / "dtype_autofix")
        shutil.copy(installed / "dtype_autofix.pth", site)
    return Path(folder, "bin/python")


def start_up():
    with tempfile.TemporaryDirectory() as bare, tempfile.TemporaryDirectory() as ours:
        without, python = bare_python(bare, False), bare_python(ours, True)
        contenders = modes(lambda mode: process("pass", mode, python))
        compare("starting Python", {**contenders, "not installed": lambda: process("pass", "off", without)}, 300)


def healthy(workload, rounds, restarts):
    compare(workload, modes(lambda mode: worker(workload, mode)), rounds, restarts)


def repaired(fault):
    ways = {"by hand": "off", "by hand again": "off", "as written": "on", "autocast": "off"}
    if fault == "mask":  # Autocast does not repair a mask.
        del ways["autocast"]
    contenders = {
        way: lambda way=way, mode=mode: worker(f"{fault} 135m {way.split()[0]}", mode) for way, mode in ways.items()
    }
    compare(f"repaired {fault}", contenders, 12)


def memory():
    with tempfile.TemporaryDirectory() as folder:
        variables = {**environment("on"), "DTYPE_AUTOFIX_LOG": folder}
        subprocess.run([sys.executable, WORKLOADS, "memory"], env=variables, check=True, stderr=subprocess.DEVNULL)


BENCHMARKS = {
    "start": start_up,
    "import": lambda: compare("importing", modes(lambda mode: process(IMPORT, mode)), 12),
    "toy": lambda: healthy("decode toy", 60, 6),
    "decode": lambda: healthy("decode 135m", 24, 2),
    "train": lambda: healthy("train 135m", 16, 1),
    "repaired": lambda: [repaired(fault) for fault in ("head", "mask", "embeddings")],
    "memory": memory,
    "gpu": lambda: [healthy(f"{step} 1b", 30, 2) for step in ("decode", "train")],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}; default: all but gpu")
    names = parser.parse_args().names or [name for name in BENCHMARKS if name != "gpu"]
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"no benchmark is called {', '.join(unknown)}")
    print(platform.platform(), f"Python {platform.python_version()}")
    for name in names:
        BENCHMARKS[name]()
