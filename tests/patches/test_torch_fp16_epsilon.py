import pytest
import torch
from torch import nn, optim

from helpers import needs, passes, run_code

pytestmark = needs("torch", ">=2.4")


def test_a_repair_that_is_refused_leaves_one_warning_with_the_reason(notices):
    weight = nn.Parameter(torch.ones(2).half())
    weight._fsdp_flattened, weight.grad = True, torch.zeros_like(weight)
    optimizer = optim.Adam([weight])
    optimizer.step(), optimizer.step()
    assert len(notices) == 1 and "flattened" in notices[0] and "bfloat16" not in notices[0]


@pytest.mark.slow
def test_a_repair_that_is_disabled_leaves_the_warning_which_strict_mode_raises():
    code = (
        "import torch; w = torch.ones(2).half().requires_grad_(); w.grad = w.detach() * 0; torch.optim.Adam([w]).step()"
    )
    off = {"DTYPE_AUTOFIX_DISABLE": "torch_fp16_master_weights"}
    assert "torch_fp16_epsilon at" in passes(run_code(code, **off)).stderr
    assert "StrictModeError" in run_code(code, DTYPE_AUTOFIX="strict", **off).stderr
