"""Measures the `fix` command: the reproducers that it frees, the speed of what it writes, and its own cost."""

import argparse
import gc
import importlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import benchmark
from dtype_autofix.core import gates, registry

TOOLS = Path(__file__).resolve().parent
COST_BAR, NOISE = 2.5, 0.03
FAULTS = ("an integer mask", "float32 embeddings")
# fix has no edit for these: they change weights or state, the bug is in a library, or the operand is no tensor.
BEYOND_AN_EDIT = """
    adapters_fp32_weights deepspeed_bloom_mask deepspeed_zero_nonfinite transformers_dtype_names transformers_json
    transformers_save_dtype torch_autocast_cache torch_bf16_master_weights torch_fp16_master_weights torch_fsdp_4bit
    torch_grad_scaler torch_mask_arithmetic torch_ml_dtypes
"""


def run(folder, *arguments, **variables):
    command, environment = [sys.executable, *arguments], {**os.environ, **variables}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def fix(folder, *arguments, flags=("--write",), **variables):
    return run(folder, "-m", "dtype_autofix", "fix", *flags, "--", sys.executable, *arguments, **variables)


def reproducers():
    """Each checks its own result, so one that passes with the package off has been freed."""
    verdicts = {}
    for patch in registry.patches().values():
        if gates.version_gate(patch).is_open and not patch.only_warns:
            with tempfile.TemporaryDirectory() as folder:
                shutil.copy(patch.advice.folder / "reproduce.py", folder)
                status = fix(folder, "reproduce.py", DTYPE_AUTOFIX_ENABLE=patch.id).returncode
                mode = "on" if status else "off"
                passes = not run(folder, "reproduce.py", DTYPE_AUTOFIX=mode, DTYPE_AUTOFIX_ENABLE=patch.id).returncode
            verdicts[patch.id] = "BROKEN" if not passes else "still repaired" if status else "freed"
            print(f"{patch.id}: {verdicts[patch.id]}", flush=True)
    print(f"{list(verdicts.values()).count('freed')} of {len(verdicts)} freed")
    return all(verdicts[name] == ("still repaired" if name in BEYOND_AN_EDIT.split() else "freed") for name in verdicts)


def speed():
    """`fix` edits a copy of the benchmark's faults, on a toy. The copy is then timed at full size."""
    import torch

    import workloads

    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(TOOLS / "workloads.py", Path(folder, "edited.py"))
        code = f"import edited; faults = edited.faults(edited.llama('toy')); [faults[name][0]() for name in {FAULTS}]"
        print((done := fix(folder, "-c", code)).stdout)
        sys.path.insert(0, folder)
        edited = importlib.import_module("edited")
    model, verdicts = workloads.llama("135m"), [done.returncode == 0]
    with torch.no_grad():
        for title in FAULTS:
            by_hand, written = workloads.faults(model)[title][1], edited.faults(model)[title][0]
            timers = benchmark.timer(by_hand, False, 1), benchmark.timer(written, True, 1)
            verdicts.append(benchmark.compare(f"{title}, after fix", *timers, 60, 1 + NOISE))
    return all(verdicts)


def print_step_times():
    import workloads

    step, seconds = workloads.train(workloads.llama("135m"), is_mixed=False, tokens=128), []
    for _ in range(6):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    print("RESULT", json.dumps([seconds[0], statistics.median(seconds[1:])]))


def print_heaps():
    import workloads

    faults, heaps = workloads.faults(workloads.llama("toy")), []
    tracemalloc.start()
    for _ in range(3):
        for _ in range(25):
            [written() for written, _ in faults.values()]
        gc.collect()
        heaps.append(tracemalloc.get_traced_memory()[0])
    print("RESULT", json.dumps(heaps))


def result_of(done):
    return json.loads((done.stdout + done.stderr).partition("RESULT")[2].splitlines()[0])


def cost():
    command = "-c", "import fixes; fixes.print_step_times()"
    plain, watched = result_of(run(TOOLS, *command, DTYPE_AUTOFIX="off")), result_of(fix(TOOLS, *command, flags=()))
    ratios = [ours / theirs for ours, theirs in zip(watched, plain)]
    print(f"a step takes {plain[1]:.2f} s. Under fix: the first {ratios[0]:.2f} times, later ones {ratios[1]:.2f}")
    return max(ratios) <= COST_BAR


def memory():
    heaps = result_of(fix(TOOLS, "-c", "import fixes; fixes.print_heaps()", flags=()))
    print("Python heap after 25, 50 and 75 repaired steps of a toy:", *(f"{each / 2**20:.2f} MiB" for each in heaps))
    return heaps[2] - heaps[1] < 2**16


MEASURES = {measure.__name__: measure for measure in (reproducers, speed, cost, memory)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MEASURES)}; default: reproducers")
    names = parser.parse_args().names or ["reproducers"]
    if unknown := set(names) - set(MEASURES):
        parser.error(f"no measure is called {', '.join(unknown)}")
    if failed := [name for name in names if not MEASURES[name]()]:
        sys.exit(f"failed: {', '.join(failed)}")
