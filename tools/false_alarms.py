"""Runs healthy models under `diagnose --precision`, and holds what it says against a real rerun in float32.

A run is one forward in eval mode and two training steps. A finding counts as true only if the rerun, with the same
weights, inputs and seed, is beyond a threshold too, in its first forward or its first gradients.
"""

import argparse
import itertools
import math
import statistics
import sys
import warnings
from collections import Counter, defaultdict

import torch
import transformers

import dtype_autofix
from dtype_autofix.diagnosis.shadows import drift
from inputs import subjects

PRECISIONS, STEPS = ("bfloat16", "float16 autocast"), 2
MOST_FALSE_ALARMS = 0.02
PRETRAINED = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
    "distilbert/distilgpt2": "AutoModelForCausalLM",
    "distilbert/distilbert-base-uncased": "AutoModelForMaskedLM",
}
TEXTS = ["The committee met on Tuesday to discuss the new budget, and agreed to meet again.", "Rain is expected."]


def build(name, precision, device):
    """A model and its inputs."""
    torch.manual_seed(0)
    if name not in PRETRAINED:
        return subjects.toy_model(name, precision, subjects.toy_sizes(name), device, subjects.is_also_loaded(name))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = dict(tokenizer(TEXTS, padding=True, return_tensors="pt").to(device))
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model = getattr(transformers, PRETRAINED[name]).from_pretrained(name, dtype=dtype).to(device)
    return model, {**inputs, "labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}


def loss_of(output):
    """The loss or, for a model without one, the mean square of its first output."""
    results = subjects.tensors_in(dict(output) if isinstance(output, dict) else output)
    first = next(each for each in results if each.requires_grad)
    return first.float().square().mean() if first.dim() else first


def infer_and_train(name, precision, device):
    model, inputs = build(name, precision, device)
    is_mixed = precision == "float16 autocast"
    # At the default scale, the scaler would skip both steps of a pretrained model.
    rate, scale = (1e-5, 2.0**8) if name in PRETRAINED else (1e-3, 2.0**16)
    with torch.no_grad(), torch.autocast(device, torch.float16, enabled=is_mixed):
        model.eval()(**inputs)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=rate)
    scaler = torch.amp.GradScaler(device, scale, enabled=is_mixed)
    for _ in range(STEPS):
        with torch.autocast(device, torch.float16, enabled=is_mixed):
            output = model(**inputs)
        scaler.scale(loss_of(output)).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def results_of(name, precision, device):
    """The outputs in eval mode by name, without padding, and the first gradients."""
    model, inputs = build(name, precision, device)
    mask, is_mixed = inputs.get("attention_mask"), precision == "float16 autocast"
    with torch.autocast(device, torch.float16, enabled=is_mixed):
        outputs = model.eval()(**inputs)
        scale, loss = 2.0**8 if is_mixed else 1.0, loss_of(model.train()(**inputs))
    (loss * scale).backward()
    results = {}
    for field, value in outputs.items() if isinstance(outputs, dict) else ():
        floats = [each for each in subjects.tensors_in(value) if each.is_floating_point()]
        for number, each in enumerate(floats):
            is_padded = mask is not None and each.dim() > 2 and each.shape[:2] == mask.shape
            results[f"{field}{number or ''}"] = each[mask != 0] if is_padded else each
    gradients = [each.grad.flatten().float() / scale for each in model.parameters() if each.grad is not None]
    return {**{field: each.detach().float() for field, each in results.items()}, "gradients": torch.cat(gradients)}


def rerun_drifts(name, precision, device):
    half, exact = results_of(name, precision, device), results_of(name, "float32", device)
    alike = [key for key in half if key in exact and half[key].shape == exact[key].shape]
    return {key: drift_between(half[key], exact[key]) for key in alike}


def drift_between(half, exact):
    """inf where only the half-precision result is not finite. NaN where nothing can be measured, as for zeros."""
    if exact.isfinite().all() and not half.isfinite().all():
        return math.inf
    return ((half - exact).norm() / exact.norm()).item()


def check(only, device):
    warnings.simplefilter("ignore")
    tally, drifts, ratios = Counter(), defaultdict(list), []
    names = only or [*sorted(name.removeprefix("model/") for name in subjects.models()), *PRETRAINED]
    for name, precision in itertools.product(names, PRECISIONS):
        if name not in PRETRAINED and not subjects.toy_sizes(name):
            continue
        try:
            with dtype_autofix.diagnose(precision=True) as report:
                infer_and_train(name, precision, device)
            rerun = rerun_drifts(name, precision, device)
        except Exception as error:
            print(f"{name}, {precision}: raises {error!r:.200}")
            tally["runs that raise"] += 1
            continue
        worst = {"values": 0.0, "gradients": 0.0}
        for row in report.drifts:
            kind = "gradients" if "gradients" in row.what else "values"
            worst[kind] = max(worst[kind], row.drift or 0)
        for kind, share in worst.items():
            drifts[precision, kind].append(share)
        for key in {"logits", "last_hidden_state"} & {key for key, share in rerun.items() if 0 < share < math.inf}:
            rows = sorted((row for row in report.drifts if f"the {key} " in row.what), key=lambda row: row.line)
            ratios += [row.drift / rerun[key] for row in rows[:1] if row.drift]
        found = [each for each in report.findings if not each.kind.startswith(("torch_", "dtype_origin"))]
        found += [each for each in report.unwatched if "failed" in each]
        is_true = any(share > drift.limit(key == "gradients") for key, share in rerun.items())
        verdict = "clean runs" if not found else "runs with a true finding" if is_true else "false alarms"
        tally[verdict] += 1
        if found or name in PRETRAINED:
            print(
                f"{name}, {precision}, {verdict}: {listed(worst)}; rerun: {listed(rerun)}",
                *found,
                sep="\n  ",
                flush=True,
            )
    for (precision, kind), shares in drifts.items():
        print(f"{precision}, {kind}: {spread(shares, '.2%')}")
    print(f"an output's drift over that of the rerun: {spread(ratios, '.2f')}")
    print(", ".join(f"{count} {what}" for what, count in sorted(tally.items())))
    return int(tally["false alarms"] > MOST_FALSE_ALARMS * tally.total() or not tally["clean runs"])


def listed(shares):
    return ", ".join(f"{name} {share:.1%}" for name, share in shares.items())


def spread(numbers, form):
    cuts = statistics.quantiles(numbers * 2, n=100, method="inclusive")
    return ", ".join(f"{percent}th percentile {cuts[percent - 1]:{form}}" for percent in (5, 50, 95, 99))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="MODEL", help="such as llama or distilbert/distilgpt2; default: all")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    args = parser.parse_args()
    torch.set_num_threads(1)
    sys.exit(check(args.only, args.device))
