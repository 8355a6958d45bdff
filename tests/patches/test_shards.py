"""DTensors on two ranks over gloo on loopback, and the tensor subclasses that stay as they are."""

import json
import math

import pytest

from helpers import needs, run, run_program

pytestmark = needs("torch", ">=2.13")


def trained(*names, **variables):
    return json.loads(run_program("sharded_training", *names, **variables).stdout)


def test_repairs_are_the_casts_by_hand():
    checks = "operators", "blocks", "input_gradient", "checks_of_values", "parallel_loss"
    stderr = run_program("sharded_repairs", *checks).stderr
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


@needs("torchao")
@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig"])
def test_torchao_weights_are_left_as_they_are(config, tmp_path):
    (script := tmp_path / "serve.py").write_text(f"""
import torch, torchao.quantization as ao
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.GELU(), torch.nn.Linear(32, 32)).bfloat16()
ao.quantize_(model, ao.{config}())
print(model(torch.randn(2, 32).bfloat16()).tolist(), flush=True)
try:
    model(torch.randn(2, 32))
finally:
    print(type(model[0].weight), model[0].weight.dtype, model[0].weight.qdata.dtype)
""")
    on, off = run(script), run(script, DTYPE_AUTOFIX="off")
    assert on.stdout == off.stdout and on.stdout.count("\n") == 2
    assert on.returncode == off.returncode and "repaired an operand" not in on.stderr
