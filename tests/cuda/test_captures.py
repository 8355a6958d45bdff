"""Each program has a process of its own, since a capture that fails spoils the device for every later test."""

from pathlib import Path

import pytest

from helpers import run_script

pytestmark = [pytest.mark.slow, pytest.mark.current_stack]
HERE = Path(__file__).parent
STEPS = ["layer", "labels", "large_loss", "healthy_loss"]


@pytest.mark.parametrize("step", STEPS)
def test_a_captured_step_does_what_its_warm_up_did(step, device):
    """On the CPU, the capture is a stand-in that fails at any read."""
    said = run_script(HERE / "script_captures.py", step, device).stderr
    assert ("repaired" in said) == (step != "healthy_loss") and "failed" not in said


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("program", "is_announced"),
    [
        ("healthy_mask", False),
        ("reduce_overhead", True),
        ("weights_of_a_graph", False),
        ("weights_of_a_compiled_graph", False),
    ],
)
def test_on_a_gpu(program, is_announced):
    assert ("dtype-autofix" in run_script(HERE / "script_captures.py", program, "cuda").stderr) == is_announced
