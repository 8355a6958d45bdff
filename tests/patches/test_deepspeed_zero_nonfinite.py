"""Each script starts two real ranks over gloo on loopback, and makes its own assertions."""

from pathlib import Path

import pytest

from helpers import run_script

pytestmark = [pytest.mark.slow, pytest.mark.stack_2025]
HERE = Path(__file__).parent


@pytest.mark.patch("deepspeed_zero_nonfinite")
def test_zero():
    stderr = run_script(HERE / "script_deepspeed_zero_nonfinite.py").stderr
    assert "on rank 0" in stderr and "on rank 1" in stderr


@pytest.mark.patch("deepspeed_zero_nonfinite")
def test_zero_through_trainer():
    assert "deepspeed_zero_nonfinite at" in run_script(HERE / "script_deepspeed_zero_nonfinite_trainer.py").stderr
