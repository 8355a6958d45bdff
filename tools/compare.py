"""Compares the package off and on, bit for bit, over transformers' architectures and torch's own sample inputs."""

import argparse
import hashlib
import json
import os
import random
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

PRECISIONS = ("float32", "bfloat16", "autocast")
COMMANDS = {"diagnose": ["diagnose"], "precision": ["diagnose", "--precision"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", default="all", choices=["on", "all", *COMMANDS], help="what to compare with off")
    parser.add_argument("--sample", type=int, help="take this many subjects of each kind, and not all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=[], metavar="SUBJECT", help="such as model/llama, or op for all")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--plant", action="store_true", help="plant a fault, to show that the comparison can fail")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        args.worker.write_text(json.dumps(observe_all(args)))
        return 0
    with tempfile.TemporaryDirectory() as folder:
        paths = {mode: Path(folder, mode) for mode in ("off", args.mode)}
        workers = [start_worker(mode, path) for mode, path in paths.items()]
        if any([worker.wait() for worker in workers]):  # noqa: C419 (both have to end)
            sys.exit("a worker failed")
        return judge(*(json.loads(path.read_text()) for path in paths.values()))


def start_worker(mode, path):
    variables = {"DTYPE_AUTOFIX": mode, "OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0", "HF_HUB_OFFLINE": "1"}
    variables["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    command = [sys.executable, *sys.argv, "--worker", path]
    if mode in COMMANDS:
        command = [sys.executable, "-m", "dtype_autofix", *COMMANDS[mode], "--", *command]
        variables["DTYPE_AUTOFIX"] = "on"
    return subprocess.Popen(command, env={**os.environ, **variables})


def judge(off, on):
    """A run that raises with the package off is no healthy program, so it may be repaired."""
    tally, subjects = Counter(), set()
    for name, stock in off.items():
        ours = on.get(name, {"error": "missing", "repairs": 0})
        if "error" in stock:
            verdict = "fails either way" if "error" in ours else "repaired"
        else:
            verdict = "identical" if ours == stock else "DIFFERENT"
            subjects.add(name.split()[0])
        tally[verdict] += 1
        if verdict in ("DIFFERENT", "repaired"):
            print(f"{verdict}: {name}: {stock.get('error') or ours}")
    print(", ".join(f"{count} {kind}s" for kind, count in Counter(name.split("/")[0] for name in subjects).items()))
    print(
        ", ".join(
            f"{tally[verdict]} {verdict}" for verdict in ("identical", "DIFFERENT", "repaired", "fails either way")
        )
    )
    return int(bool(tally["DIFFERENT"] or not tally["identical"]))


def observe_all(args):
    import torch

    from inputs import subjects

    warnings.simplefilter("ignore")
    # A GPU adds in an order that differs from run to run. Kernels that cannot be told otherwise now raise.
    torch.use_deterministic_algorithms(args.device == "cuda")
    if args.plant and os.environ["DTYPE_AUTOFIX"] != "off":
        plant_fault()
    results = {}
    for kind in subjects.models(), subjects.layers(), subjects.operators():
        names = sorted(name for name in kind if {name, name.partition("/")[0]} & {*args.only} or not args.only)
        if args.sample:
            names = random.Random(args.seed).sample(names, min(args.sample, len(names)))
        for name in names:
            for precision in PRECISIONS:
                for number, run in enumerate(kind[name](precision, args.device)):
                    results[f"{name} {precision} #{number}"] = observe(run, precision, args.device)
    return results


def plant_fault():
    """The obvious implementation, made silent: cast every mismatched input, whether or not torch accepts it."""
    import torch

    from dtype_autofix.authoring import Plan, before

    def cast(call):
        return Plan(call=call.replace(input=call.get("input").to(call.get("weight").dtype)))

    before(torch, {"batch_norm": "input weight"}, cast).apply("the planted fault")


def observe(run, precision, device):
    import numpy
    import torch

    from dtype_autofix.output import counts

    repairs = sum(counts.by_patch().values())
    for seed in torch.manual_seed, numpy.random.seed, random.seed:
        seed(0)
    try:
        with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
            output, leaves = run()
        outputs = [leaf for leaf in torch.utils._pytree.tree_leaves(output) if isinstance(leaf, torch.Tensor)]
        losses = [each.to_dense().abs().float().square().sum() for each in outputs if each.requires_grad]
        leaves = [leaf for leaf in leaves if leaf.requires_grad]
        gradients = torch.autograd.grad(sum(losses), leaves, allow_unused=True) if losses and leaves else ()
        random_state = torch.cuda.get_rng_state() if device == "cuda" else torch.get_rng_state()
        tensors = [*outputs, *(gradient for gradient in gradients if gradient is not None), random_state]
        result = {"digest": digest(tensors)}
    except Exception as error:
        result = {"error": f"{type(error).__name__}: {error}"[:120]}
    return {**result, "repairs": sum(counts.by_patch().values()) - repairs}


def digest(tensors):
    import torch

    total = hashlib.sha256()
    for tensor in tensors:
        total.update(f"{tensor.dtype}{tensor.shape}".encode())
        flat = tensor.detach().to_dense().resolve_conj().resolve_neg().flatten().cpu()
        flat = flat.clone(memory_format=torch.contiguous_format)
        total.update(flat.view(torch.uint8).numpy().tobytes())
    return total.hexdigest()


if __name__ == "__main__":
    sys.exit(main())
