"""tools/gpu.py works without a network. This machine's CPU stands in for the one with a GPU."""

import os
import subprocess
import sys

import pytest

from helpers import ROOT

TOOL = ROOT / "tools/gpu.py"
NO_NETWORK = {"PIP_NO_INDEX": "1"}
pytestmark = [
    pytest.mark.slow,
    pytest.mark.current_stack,
    pytest.mark.skipif(sys.platform != "linux", reason="its wheels are for Linux"),
]


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    command = [sys.executable, TOOL, "--wheels", tmp_path_factory.mktemp("wheels")]
    subprocess.run([*command, "--python-version={}.{}".format(*sys.version_info), "prepare"], check=True)

    def run(*arguments):
        done = subprocess.run([*command, *arguments], env=os.environ | NO_NETWORK, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_it_runs_tests_under_the_package(gpu):
    assert " passed" in gpu("test", "-m", "not cuda", "-k", "test_a_float32_cache")


def test_the_package_needs_nothing_from_the_machine(gpu):
    code = """if True:
        import sys
        sys.path[:] = [each for each in sys.path if "site-packages" not in each or each.startswith(sys.prefix)]
        import dtype_autofix.cli.commands, executing, importlib_metadata, packaging, pydantic, wrapt
    """
    gpu("python", "-c", code)


def test_the_machines_pth_files_run(gpu):
    gpu("python", "-c", "import sys; assert '_distutils_hack' in sys.modules; import deepspeed")
