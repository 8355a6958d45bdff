"""Each program starts two real ranks over gloo on loopback, and makes its own assertions."""

import pytest

from helpers import run_program


@pytest.mark.patch("deepspeed_zero_nonfinite")
def test_zero():
    stderr = run_program("zero").stderr
    assert "on rank 0" in stderr and "on rank 1" in stderr


@pytest.mark.patch("deepspeed_zero_nonfinite")
def test_zero_through_trainer():
    assert "deepspeed_zero_nonfinite" in run_program("zero_trainer").stderr


@pytest.mark.patch("torch_fsdp_4bit")
def test_fsdp():
    stderr = run_program("fsdp_4bit").stderr
    assert "on rank 0" in stderr and "on rank 1" in stderr
