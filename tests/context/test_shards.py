"""DTensors on two ranks over gloo on loopback."""

import json
import math
from pathlib import Path

import pytest

from helpers import needs, run_script

pytestmark = [pytest.mark.slow, needs("torch", ">=2.13")]
HERE = Path(__file__).parent


def trained(*names, **variables):
    return json.loads(run_script(HERE / "script_shards_training.py", *names, **variables).stdout)


def test_repairs_are_the_casts_by_hand():
    checks = "operators", "blocks", "input_gradient", "checks_of_values", "parallel_loss"
    stderr = run_script(HERE / "script_shards_repairs.py", *checks).stderr
    assert "on rank 0" in stderr and "on rank 1" in stderr


def test_healthy_runs_are_identical_and_silent():
    names = "float32", "policy", "bfloat16", "autocast", "uncached", "parallel", "parallel bfloat16"
    assert trained(*names, DTYPE_AUTOFIX="all") == trained(*names, DTYPE_AUTOFIX="off")


def test_a_loop_inside_one_autocast_block_learns():
    runs = trained("uncached", "one block", "parallel uncached", "parallel one block")
    assert runs["one block"]["numbers"] == runs["uncached"]["numbers"]
    assert runs["parallel one block"]["numbers"] == runs["parallel uncached"]["numbers"]
    assert "torch_autocast_cache" in runs["one block"]["notices"]


def test_the_other_silent_faults_are_repaired_or_warned_of():
    runs = trained("lost updates", "float16 adam", "large loss")
    assert "torch_bf16_lost_updates" in runs["lost updates"]["notices"]
    assert "torch_fp16_epsilon" in runs["float16 adam"]["notices"]
    assert "torch_fp16_loss_mean" in runs["large loss"]["notices"] and math.isfinite(runs["large loss"]["numbers"][0])


def test_master_weights_are_those_of_the_unsharded_run():
    runs = trained("small updates", "small updates unsharded", DTYPE_AUTOFIX_ENABLE="torch_bf16_master_weights")
    assert runs["small updates"]["numbers"] == runs["small updates unsharded"]["numbers"]
    assert "torch_bf16_master_weights" in runs["small updates"]["notices"]
