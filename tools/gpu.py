"""Runs the CUDA tests and the GPU benchmark on a machine that has no network.

That machine needs Linux on x86-64 with pip, torch, transformers, accelerate, peft and pytest. Nothing is
installed there: each run uses a temporary environment that sees those, and in which the package's .pth file is active.
"""

import argparse
import importlib.metadata
import os
import re
import site
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BITSANDBYTES = "bitsandbytes==0.50.2"
DEEPSPEED = "deepspeed==0.18.9"  # It has no wheel. Both of its patches apply to this release.
ON_THE_MACHINE = ("torch", "numpy")
PLATFORMS = [f"--platform=manylinux{name}_x86_64" for name in ("2014", "_2_17", "_2_24", "_2_28")]
COMMANDS = {
    "test": ["-m", "pytest", "-m", "cuda", "-rs"],
    "benchmark": ["tools/benchmark.py", "gpu"],
    "python": [],
}


def pip(*arguments):
    environment = {**os.environ, "DS_BUILD_OPS": "0"}
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], env=environment, check=True)


def prepare(wheels, python_version):
    for old in wheels.glob("*.whl"):
        old.unlink()
    download = ["download", "--dest", wheels, "--only-binary=:all:", f"--python-version={python_version}", *PLATFORMS]
    # Given these three, pip would fetch torch. So it is given their other requirements.
    pip(*download, "--no-deps", BITSANDBYTES)
    pip("wheel", "--no-deps", "--wheel-dir", wheels, DEEPSPEED, ROOT)
    packages = importlib.metadata.distributions(path=[str(wheel) for wheel in wheels.glob("*.whl")])
    needed = [each for package in packages for each in package.requires]
    pip(*download, "expecttest", *(each for each in needed if re.match(r"[\w-]+", each)[0] not in ON_THE_MACHINE))
    size = sum(wheel.stat().st_size for wheel in wheels.glob("*.whl"))
    print(f"{wheels.name}/ takes {size / 2**20:.0f} MiB. Copy it with the checkout, and prepare again after a change.")


def run(wheels, arguments):
    if not (files := sorted(wheels.glob("*.whl"))):
        sys.exit(f"{wheels} has no wheels. Run `python tools/gpu.py prepare` on a machine that has a network.")
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, symlinks=True)
        python, (own_site,) = Path(folder, "bin/python"), Path(folder).glob("lib/*/site-packages")
        pip("--python", python, "install", "--no-index", "--no-deps", *files)
        # Not --system-site-packages, which skips the environment that this Python may itself be in.
        # addsitedir runs the machine's .pth files. DeepSpeed gets its distutils from that of setuptools.
        sites = [each for each in sys.path if each in (*site.getsitepackages(), site.getusersitepackages())]
        (own_site / "machine.pth").write_text("".join(f"import site; site.addsitedir({each!r})\n" for each in sites))
        path = os.pathsep.join([str(python.parent), os.environ["PATH"]])
        return subprocess.call([python, *arguments], cwd=ROOT, env={**os.environ, "PATH": path, "HF_HUB_OFFLINE": "1"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python-version", default="3.12", help="that of the GPU machine, for prepare")
    parser.add_argument("--wheels", type=Path, default=ROOT / ".gpu", help="their folder; default: .gpu")
    parser.add_argument("command", choices=["prepare", *COMMANDS])
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="more arguments for pytest or Python")
    args = parser.parse_args()
    if args.command == "prepare":
        prepare(args.wheels, args.python_version)
    else:
        sys.exit(run(args.wheels, [*COMMANDS[args.command], *args.arguments]))
