"""The script starts two real ranks over gloo on loopback, and makes its own assertions."""

from pathlib import Path

import pytest

from helpers import run_script

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent


@pytest.mark.patch("torch_fsdp_4bit")
def test_fsdp():
    stderr = run_script(HERE / "script_torch_fsdp_4bit.py").stderr
    assert "on rank 0" in stderr and "on rank 1" in stderr
