"""Tensor subclasses of other libraries stay as they are."""

import pytest

from helpers import needs, run

pytestmark = [pytest.mark.slow, pytest.mark.stack_2025, needs("torch", ">=2.13")]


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
