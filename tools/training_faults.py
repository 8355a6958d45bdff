"""Trains SmolLM2-135M with each fault that raises nothing, and prints its loss as written, repaired and by hand."""

import argparse
import contextlib
import os
import subprocess
import sys

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The keeper of the lighthouse counts seven herons every morning, and writes them down in green ink."
PATCHES = ["torch_autocast_cache", "torch_fp16_master_weights", "torch_bf16_master_weights", "torch_fp16_loss_mean"]
STEPS, REPEATS = 4, 4000


def load(dtype):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype), ids


def training_losses(patch, by_hand):
    import torch

    half = torch.float16 if "fp16" in patch else torch.bfloat16
    one_block = patch == "torch_autocast_cache"
    model, ids = load(torch.float32 if one_block else half)
    if by_hand:
        model.float()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    with torch.autocast("cpu", half) if one_block and not by_hand else contextlib.nullcontext():
        for step in range(STEPS + 1):
            with torch.autocast("cpu", half) if by_hand and half is torch.bfloat16 else contextlib.nullcontext():
                loss = model(ids, labels=ids).loss
            yield loss.item()
            if step < STEPS:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()


def loss_over_many_tokens(by_hand):
    """The model's float16 logits for the text's own words, repeated to the size of a large batch."""
    import torch

    model, ids = load(torch.float16)
    with torch.no_grad():
        words, labels = ids[0, 1:].unique(return_inverse=True)
        logits = model(ids).logits[0, :-1, words].repeat(REPEATS, 1)
    return torch.nn.functional.cross_entropy(logits.float() if by_hand else logits, labels.repeat(REPEATS)).item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", choices=PATCHES, help="run this fault once, in this process")
    parser.add_argument("--by-hand", action="store_true")
    options = parser.parse_args()
    if options.one == "torch_fp16_loss_mean":
        print(f"{loss_over_many_tokens(options.by_hand):.3f}")
    elif options.one:
        print(*(f"{loss:.3f}" for loss in training_losses(options.one, options.by_hand)))
    for patch in [] if options.one else PATCHES:
        for name, mode, flags in ("as written", "off", []), ("repaired", "on", []), ("by hand", "off", ["--by-hand"]):
            opt_in = patch if "bf16" in patch else ""
            variables = {**os.environ, "DTYPE_AUTOFIX": mode, "DTYPE_AUTOFIX_ENABLE": opt_in}
            command = [sys.executable, __file__, "--one", patch, *flags]
            print(patch, name, subprocess.check_output(command, env=variables, text=True), end="", flush=True)
