"""Runs healthy inference and training under diagnose, on the architectures of compare.py, and lists what it finds."""

import argparse
import contextlib
import io
import sys
import warnings
from collections import Counter

from under_diagnose import restart_under_diagnose

PRECISIONS, STEPS = ("bfloat16", "float16 autocast"), 2


def first_result(output):
    """The loss or, for a model without one, the mean square of its first output."""
    import subjects

    results = subjects.tensors_in(dict(output) if isinstance(output, dict) else output)
    first = next(each for each in results if each.requires_grad)
    return first.float().square().mean() if first.dim() else first


def infer_and_train(model, inputs, precision, device, rate=1e-3, scale=2.0**16):
    import torch

    is_mixed = precision == "float16 autocast"
    with torch.no_grad(), torch.autocast(device, torch.float16, enabled=is_mixed):
        model.eval()(**inputs)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=rate)
    scaler = torch.amp.GradScaler(device, scale, enabled=is_mixed)
    for _ in range(STEPS):
        with torch.autocast(device, torch.float16, enabled=is_mixed):
            output = model(**inputs)
        scaler.scale(first_result(output)).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def findings_of(name, precision, sizes, device):
    """None if the architecture does not run in this precision."""
    import torch

    import subjects
    from dtype_autofix.diagnose import causes, findings

    torch.manual_seed(0)
    findings.forget()  # Every architecture is called from the same line, which would be told of only once.
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            toy = subjects.toy_model(name, precision, sizes, device, subjects.is_also_loaded(name))
            infer_and_train(*toy, precision, device)
        except Exception:
            return None
        finally:
            causes.tell_all()
    lines = (line.split(" ", 2) for line in said.getvalue().splitlines() if line.startswith("dtype-autofix: "))
    return [f"{kind} {rest}" for _, kind, rest in lines if not kind.startswith(("torch_", "dtype_origin"))]


def check(only, device):
    import subjects

    warnings.simplefilter("ignore")
    tally = Counter()
    for name in sorted(name.removeprefix("model/") for name in subjects.models()):
        if (only and name not in only) or not (sizes := subjects.toy_sizes(name)):
            continue
        tally["architectures"] += 1
        tally["loaded from disk"] += subjects.is_also_loaded(name)
        for precision in PRECISIONS:
            found = findings_of(name, precision, sizes, device)
            tally["runs that raise" if found is None else "runs with findings" if found else "clean runs"] += 1
            for line in found or ():
                print(f"{name}, {precision}: {line}", flush=True)
    print(", ".join(f"{count} {what}" for what, count in sorted(tally.items())))
    return int(bool(tally["runs with findings"] or not tally["clean runs"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="ARCHITECTURE", help="such as llama; default: all")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    args = parser.parse_args()
    restart_under_diagnose(HF_HUB_OFFLINE="1")
    sys.exit(check(args.only, args.device))
