"""Runs each reproducer at the edges of its version range and just outside them, and prints the matrix.

`nox -s gates` builds the stacks and then runs this.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
STACKS = {
    "2022": "stack-2022",
    "2023": "stack-2023",
    "early-2024": "stack-early-2024",
    "2024": "stack-2024",
    "current": "tests",
    "newest": "newest",
}
SHOWN, WARNED, ABSENT, CANNOT_RUN = "repaired", "warned", "not needed", "inconclusive"

ANY_TORCH = ["layer_input", "loss_dtypes", "numpy_bf16", "matmul", "index_write", "mask_arithmetic", "fill_overflow"]
ANY_TORCH += ["half_kernels", "mixed_floats", "integer_masks", "integer_clamp", "integer_mean", "narrow_ids"]
ANY_TORCH += ["autocast_cache", "bf16_master_weights"]
SDPA = ["sdpa_mask", "sdpa_qkv"]
FLOAT16_TRAINING = ["grad_scaler", "fp16_master_weights"]
TRANSFORMERS_4_8 = "transformers==4.8.2 tokenizers==0.10.3 huggingface-hub==0.0.12"
TRANSFORMERS_4_9 = "transformers==4.9.0 tokenizers==0.10.3 huggingface-hub==0.0.12"
TRANSFORMERS_4_35 = "transformers==4.35.2 tokenizers==0.15.2"
TRANSFORMERS_4_57 = "transformers==4.57.6 tokenizers==0.22.1"

# Patch, stack, releases laid over the stack, and the verdict that the gate predicts.
MATRIX = [
    *((f"torch_{name}", stack, "", SHOWN) for name in ANY_TORCH + SDPA for stack in ("2023", "newest")),
    *((f"torch_{name}", "2022", "", CANNOT_RUN) for name in SDPA),
    *(("torch_bf16_lost_updates", stack, "", WARNED) for stack in ("2023", "newest")),
    *(("torch_ml_dtypes", stack, "ml_dtypes==0.5.1", SHOWN) for stack in ("2023", "newest")),
    *((f"torch_{name}", stack, "", SHOWN) for name in FLOAT16_TRAINING for stack in ("early-2024", "newest")),
    *(("torch_fp16_epsilon", stack, "", WARNED) for stack in ("early-2024", "newest")),
    *((f"torch_{name}", "2023", "", CANNOT_RUN) for name in [*FLOAT16_TRAINING, "fp16_epsilon"]),
    *(("torch_fp16_loss_mean", stack, "", SHOWN) for stack in ("2024", "newest")),
    *(("torch_fp16_sampling", stack, "", SHOWN) for stack in ("2024", "current")),
    ("torch_fp16_sampling", "newest", "", ABSENT),
    ("torch_fsdp_4bit", "early-2024", "bitsandbytes==0.49.2", SHOWN),
    ("torch_fsdp_4bit", "current", "bitsandbytes==0.46.0", CANNOT_RUN),
    ("torch_fsdp_4bit", "newest", "", SHOWN),
    *((f"transformers_{name}", "2022", TRANSFORMERS_4_8, CANNOT_RUN) for name in ("save_dtype", "dtype_names")),
    ("transformers_json", "2022", "transformers==4.0.0 tokenizers==0.9.4", CANNOT_RUN),
    ("transformers_json", "2022", TRANSFORMERS_4_8, SHOWN),
    *(
        (f"transformers_{name}", stack, pins, SHOWN)
        for name in ("save_dtype", "json", "dtype_names")
        for stack, pins in [("2022", TRANSFORMERS_4_9), ("2024", TRANSFORMERS_4_57), ("newest", "")]
    ),
    ("adapters_fp32_weights", "2024", f"adapters==0.1.0 {TRANSFORMERS_4_35} huggingface-hub==0.24.7", SHOWN),
    ("adapters_fp32_weights", "2024", f"adapters==1.3.0 {TRANSFORMERS_4_57}", SHOWN),
    ("deepspeed_bloom_mask", "2022", "deepspeed==0.7.7", CANNOT_RUN),
    *(("deepspeed_bloom_mask", "2022", f"deepspeed=={release}", SHOWN) for release in ("0.8.0", "0.8.2")),
    *(
        ("deepspeed_bloom_mask", "2023", f"deepspeed=={each}", SHOWN)
        for each in ("0.10.3", "0.11.0", "0.14.0", "0.14.1")
    ),
    ("deepspeed_bloom_mask", "newest", "", SHOWN),
    ("deepspeed_zero_nonfinite", "2023", "deepspeed==0.11.1", ABSENT),
    ("deepspeed_zero_nonfinite", "2023", "deepspeed==0.11.2", SHOWN),
    *(("deepspeed_zero_nonfinite", "early-2024", f"deepspeed=={each}", SHOWN) for each in ("0.13.1", "0.13.2")),
    *(
        ("deepspeed_zero_nonfinite", "2024", f"deepspeed=={each} einops", SHOWN)
        for each in ("0.17.0", "0.17.1", "0.19.7")
    ),
    ("deepspeed_zero_nonfinite", "2024", "deepspeed==0.19.8 einops", ABSENT),
    ("deepspeed_zero_nonfinite", "newest", "", ABSENT),
]


def python_of(stack):
    return ROOT / ".nox" / STACKS[stack] / "bin/python"


def overlay(stack, pin):
    folder = ROOT / ".nox/overlays" / stack / pin
    if not folder.exists():
        install = [python_of(stack), "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", folder]
        done = subprocess.run([*install, pin], env={**os.environ, "DS_BUILD_OPS": "0"}, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{done.stderr}\n{pin} does not install on the {stack} stack")
    return str(folder)


def verify(row):
    patch, stack, pins, _ = row
    path = os.pathsep.join(overlay(stack, pin) for pin in pins.split())
    command = [python_of(stack), "-m", "dtype_autofix", "verify", "--json", patch]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
    return json.loads(done.stdout)["results"][0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="parts of patch ids; default: every row")
    words = parser.parse_args().words or [""]
    rows = [row for row in MATRIX if any(word in row[0] for word in words)]
    for _, stack, pins, _ in rows:
        for pin in pins.split():
            overlay(stack, pin)
    surprises = 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for (patch, stack, pins, expected), result in zip(rows, pool.map(verify, rows)):
            print(f"| {patch} | {stack} | {pins} | {result['verdict']} |", flush=True)
            if result["verdict"] != expected:
                surprises += 1
                print(f"  expected {expected}: {result}", flush=True)
    print(f"{len(rows) - surprises} passed, {surprises} failed")
    return int(surprises > 0)


if __name__ == "__main__":
    sys.exit(main())
