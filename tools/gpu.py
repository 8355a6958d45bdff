"""Runs the CUDA tests and the GPU benchmark on a machine that has no network.

That machine needs Linux on x86-64 with pip, torch, transformers, accelerate, peft, pytest and wrapt. Nothing is
installed there: each run uses a temporary environment that sees those, and in which the package's .pth file is active.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / ".gpu"
# Their dependencies are listed too, since pip would otherwise fetch torch.
DOWNLOADED = "bitsandbytes==0.50.2 executing importlib-metadata zipp expecttest einops hjson msgpack ninja py-cpuinfo"
DEEPSPEED = "deepspeed==0.18.9"  # It has no wheel. Both of its patches apply to this release.
PLATFORMS = [f"--platform=manylinux{name}_x86_64" for name in ("2014", "_2_17", "_2_24", "_2_28")]
COMMANDS = {
    "test": ["-m", "pytest", "tests/cuda", "-rs"],
    "benchmark": ["tools/benchmark.py", "gpu"],
    "python": [],
}


def pip(*arguments):
    environment = {**os.environ, "DS_BUILD_OPS": "0"}
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], env=environment, check=True)


def prepare(python_version):
    shutil.rmtree(WHEELS, ignore_errors=True)
    download = ["download", "--dest", WHEELS, "--only-binary=:all:", f"--python-version={python_version}", *PLATFORMS]
    pip(*download, "--no-deps", *DOWNLOADED.split())
    pip(*download, "pydantic")
    pip("wheel", "--no-deps", "--wheel-dir", WHEELS, DEEPSPEED, ROOT)
    size = sum(wheel.stat().st_size for wheel in WHEELS.iterdir())
    print(f"{WHEELS.name}/ takes {size / 2**20:.0f} MiB. Copy it with the checkout, and prepare again after a change.")


def run(arguments):
    if not (wheels := sorted(WHEELS.glob("*.whl"))):
        sys.exit(f"{WHEELS} has no wheels. Run `python tools/gpu.py prepare` on a machine that has a network.")
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, symlinks=True)
        python, (site,) = Path(folder, "bin/python"), Path(folder).glob("lib/*/site-packages")
        pip("--python", python, "install", "--no-index", "--no-deps", *wheels)
        # Not --system-site-packages, which skips the environment that this Python may itself be in.
        (site / "machine.pth").write_text("\n".join(sys.path[1:]))
        path = os.pathsep.join([str(python.parent), os.environ["PATH"]])
        return subprocess.call([python, *arguments], cwd=ROOT, env={**os.environ, "PATH": path, "HF_HUB_OFFLINE": "1"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python-version", default="3.12", help="that of the GPU machine, for prepare")
    parser.add_argument("command", choices=["prepare", *COMMANDS])
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="more arguments for pytest or Python")
    args = parser.parse_args()
    if args.command == "prepare":
        prepare(args.python_version)
    else:
        sys.exit(run([*COMMANDS[args.command], *args.arguments]))
