"""A seeded part of tools/compare.py."""

import pytest

from helpers import ROOT, needs, passes, run

pytestmark = [pytest.mark.slow, pytest.mark.current_stack, needs("expecttest")]
COMPARE = ROOT / "tools/compare.py"


def test_a_sample_shows_no_difference():
    assert " 0 DIFFERENT" in passes(run(COMPARE, "--sample", 10, "--seed", 0)).stdout


def test_a_planted_fault_is_caught():
    done = run(COMPARE, "--plant", "--only", "model/vit", "layer/nn.TransformerEncoderLayer", "model/resnet")
    assert done.returncode == 1 and "DIFFERENT: model/resnet autocast" in done.stdout


def test_models_from_disk_are_the_same_under_diagnose():
    assert (
        "12 identical, 0 DIFFERENT"
        in passes(run(COMPARE, "--mode", "diagnose", "--only", "model/llama", "model/bert")).stdout
    )
