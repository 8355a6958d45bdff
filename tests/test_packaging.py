import os
import shutil
import subprocess
import venv

import pytest

from helpers import ROOT, passes, run

pytestmark = [pytest.mark.slow, pytest.mark.current_stack]
IS_INSTALLED = "import sys; print(any(type(finder).__module__ == 'dtype_autofix' for finder in sys.meta_path))"


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for name in "src", "patches":
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, folder)
    for command in "init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm test":
        subprocess.run(["git", *command.split()], cwd=folder, check=True)
    passes(run("-m", "build", folder))
    return folder


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    venv.create(folder := tmp_path_factory.mktemp("venv"), with_pip=True, symlinks=True)
    passes(
        run(
            "-m",
            "pip",
            "install",
            "wrapt",
            "packaging",
            "importlib-metadata",
            "executing",
            "jinja2",
            python=folder / "bin/python",
        )
    )
    return folder / "bin/python"


@pytest.mark.parametrize("kind", ["wheel", "sdist", "editable", "git"])
def test_every_install_starts_the_hook_and_uninstalls_without_a_trace(kind, checkout, python):
    source = {
        "wheel": list(checkout.glob("dist/*.whl")),
        "sdist": list(checkout.glob("dist/*.tar.gz")),
        "editable": ["-e", checkout],
        "git": [f"git+file://{checkout}"],
    }[kind]
    passes(run("-m", "pip", "install", *source, python=python))
    assert run("-c", IS_INSTALLED, python=python).stdout == "True\n"
    assert "## Symptom" in passes(run("-m", "dtype_autofix", "explain", "torch_sdpa_mask", python=python)).stdout
    assert len(list(python.parents[1].rglob("dtype_autofix.start"))) == 1

    passes(run("-m", "pip", "uninstall", "-y", "dtype-autofix", python=python))
    assert not list(python.parents[1].rglob("*dtype?autofix*"))
    done = run("-c", IS_INSTALLED, python=python)
    assert (done.stdout, done.stderr) == ("False\n", "")


def test_sitecustomize_starts_it_where_no_pth_file_runs(checkout, python, tmp_path):
    passes(run("-m", "pip", "install", "--no-deps", "--target", tmp_path, *checkout.glob("dist/*.whl")))
    assert "did not run" in run("-m", "dtype_autofix", "list", python=python, PYTHONPATH=tmp_path).stdout
    path = f"{ROOT / 'sitecustomize_example'}{os.pathsep}{tmp_path}"
    assert run("-c", IS_INSTALLED, python=python, PYTHONPATH=path).stdout == "True\n"
