"""Runs healthy models under `diagnose --precision`, and holds what it says against a real rerun in float32.

A run is one forward in eval mode and two training steps. A finding counts as true only if the rerun, with the same
weights, inputs and seed, is also beyond the limit in its first forward or its first gradients.
"""

import argparse
import contextlib
import io
import itertools
import json
import os
import statistics
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path

from dtype_autofix.core.settings import FINDINGS_VARIABLE
from false_alarms import PRECISIONS, first_result, infer_and_train
from under_diagnose import restart_under_diagnose

MOST_FALSE_ALARMS = 0.02
PRETRAINED = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
    "distilbert/distilgpt2": "AutoModelForCausalLM",
    "distilbert/distilbert-base-uncased": "AutoModelForMaskedLM",
}
TEXTS = ["The committee met on Tuesday to discuss the new budget, and agreed to meet again.", "Rain is expected."]


def pretrained(name, precision, device):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = dict(tokenizer(TEXTS, padding=True, return_tensors="pt").to(device))
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model = getattr(transformers, PRETRAINED[name]).from_pretrained(name, dtype=dtype).to(device)
    return model, {**inputs, "labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}


def build(name, precision, device):
    import torch

    import subjects

    torch.manual_seed(0)
    if name in PRETRAINED:
        return pretrained(name, precision, device)
    return subjects.toy_model(name, precision, subjects.toy_sizes(name), device, subjects.is_also_loaded(name))


def watched_run(name, precision, device):
    """Its findings, and the drifts that it has recorded."""
    from dtype_autofix.diagnose import findings, mode
    from dtype_autofix.diagnose.precision import ledger

    (records := Path(os.environ[FINDINGS_VARIABLE])).write_text("")
    findings.forget()
    # At the default scale, the scaler would skip both steps of a pretrained model.
    options = {"rate": 1e-5, "scale": 2.0**8} if name in PRETRAINED else {}
    leave = mode.enter()
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            infer_and_train(*build(name, precision, device), precision, device, **options)
        finally:
            leave()
            ledger.close()
    lines = [line for line in said.getvalue().splitlines() if "precision_lost" in line or "--precision" in line]
    return lines, [record for record in map(json.loads, records.read_text().splitlines()) if "drift" in record]


def results_of(name, precision, device):
    """The outputs in eval mode by name, without padding, and the first gradients."""
    import torch

    import subjects

    model, inputs = build(name, precision, device)
    mask, is_mixed = inputs.get("attention_mask"), precision == "float16 autocast"
    with torch.autocast(device, torch.float16, enabled=is_mixed):
        outputs = model.eval()(**inputs)
        scale, loss = 2.0**8 if is_mixed else 1.0, first_result(model.train()(**inputs))
    (loss * scale).backward()
    results = {}
    for name, value in outputs.items() if isinstance(outputs, dict) else ():
        floats = [each for each in subjects.tensors_in(value) if each.is_floating_point()]
        for number, each in enumerate(floats):
            is_padded = mask is not None and each.dim() > 2 and each.shape[:2] == mask.shape
            results[f"{name}{number or ''}"] = each[mask != 0] if is_padded else each
    gradients = [each.grad.flatten().float() / scale for each in model.parameters() if each.grad is not None]
    return {**{name: each.detach().float() for name, each in results.items()}, "gradients": torch.cat(gradients)}


def rerun_drifts(name, precision, device):
    half, exact = results_of(name, precision, device), results_of(name, "float32", device)
    alike = [key for key in half if key in exact and half[key].shape == exact[key].shape]
    return {key: ((half[key] - exact[key]).norm() / exact[key].norm()).item() for key in alike}


def check(only, device):
    import subjects
    from dtype_autofix.diagnose import mode
    from dtype_autofix.diagnose.precision import drift

    mode.leave()
    warnings.simplefilter("ignore")
    tally, drifts, ratios = Counter(), defaultdict(list), []
    names = [*sorted(name.removeprefix("model/") for name in subjects.models()), *PRETRAINED]
    for name, precision in itertools.product(only or names, PRECISIONS):
        if name not in PRETRAINED and not subjects.toy_sizes(name):
            continue
        try:
            (found, records), rerun = watched_run(name, precision, device), rerun_drifts(name, precision, device)
        except Exception as error:
            print(f"{name}, {precision}: raises {error!r:.200}")
            tally["runs that raise"] += 1
            continue
        worst = {"values": 0.0, "gradients": 0.0}
        for record in records:
            kind = "gradients" if "gradients" in record["place"] else "values"
            worst[kind] = max(worst[kind], record["drift"])
        for kind, share in worst.items():
            drifts[precision, kind].append(share)
        for key in {"logits", "last_hidden_state"} & {key for key, share in rerun.items() if share > 0}:
            ratios += [each["drift"] / rerun[key] for each in records if f"the {key} " in each["place"]][:1]
        is_true = any(share > drift.limit(key == "gradients") for key, share in rerun.items())
        tally["clean runs" if not found else "runs with a true finding" if is_true else "false alarms"] += 1
        if found or name in PRETRAINED:
            print(f"{name}, {precision}: {listed(worst)}; rerun: {listed(rerun)}", *found, sep="\n  ", flush=True)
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
    restart_under_diagnose("--precision")
    sys.exit(check(args.only, args.device))
