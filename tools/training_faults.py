"""Trains SmolLM2-135M with each fault that raises nothing, and prints its loss as written, repaired and by hand."""

import argparse
import contextlib
import os
import subprocess
import sys

MODEL, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 3
TEXT = "The keeper of the lighthouse counts seven herons every morning, and writes them down in green ink."
PATCHES = ["torch_autocast_cache", "torch_fp16_master_weights", "torch_bf16_master_weights"]


def losses(patch, by_hand):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    half = torch.float16 if "fp16" in patch else torch.bfloat16
    one_block = patch == "torch_autocast_cache"
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32 if one_block else half)
    if by_hand:
        model.float()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    with torch.autocast("cpu", half) if one_block and not by_hand else contextlib.nullcontext():
        for _ in range(STEPS + 1):
            with torch.autocast("cpu", half) if one_block and by_hand else contextlib.nullcontext():
                loss = model(ids, labels=ids).loss
            yield f"{loss.item():.3f}"
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", choices=PATCHES, help="run this fault once, in this process")
    parser.add_argument("--by-hand", action="store_true")
    options = parser.parse_args()
    if options.one:
        print(*losses(options.one, options.by_hand))
    for patch in [] if options.one else PATCHES:
        for name, mode, flags in ("as written", "off", []), ("repaired", "on", []), ("by hand", "off", ["--by-hand"]):
            variables = {**os.environ, "DTYPE_AUTOFIX": mode, "DTYPE_AUTOFIX_ENABLE": patch}
            command = [sys.executable, __file__, "--one", patch, *flags]
            print(patch, name, subprocess.check_output(command, env=variables, text=True), end="", flush=True)
