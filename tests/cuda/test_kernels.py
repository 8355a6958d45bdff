"""Repairs and advice for what only CUDA's kernels do."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dtype_autofix.advice import lines
from helpers import run_script, same, stands

pytestmark = pytest.mark.current_stack
HERE = Path(__file__).parent
BF16, HALF, SINGLE = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["batch_norm", "nll_loss", "unscale", "binomial"])
def test_stand_ins_that_take_their_steps_in_cudas_order(kernel):
    assert "repaired" in run_script(HERE / "script_kernels.py", kernel).stderr


@pytest.mark.cuda
@pytest.mark.parametrize("is_compiled", [False, True])
def test_batch_norm_without_weights_keeps_float32_input_beside_bfloat16_statistics(is_compiled, notices):
    norm = nn.BatchNorm1d(4, affine=False).to("cuda", BF16)
    norm = torch.compile(norm, backend="aot_eager") if is_compiled else norm
    assert norm(torch.randn(8, 4, device="cuda")).dtype is SINGLE and not notices


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [BF16, HALF])
def test_dropout_in_efficient_attention(dtype):
    def attended(cast):
        torch.manual_seed(0)
        x, bias = torch.randn(2, 2, 64, 64, device="cuda").to(dtype).requires_grad_(), torch.randn(64, 64).cuda()
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.EFFICIENT_ATTENTION):
            results = [F.scaled_dot_product_attention(x, x, x, cast(bias), dropout_p=0.5) for _ in range(2)]
        return results, torch.cuda.get_rng_state()

    same(attended(lambda bias: bias), attended(lambda bias: bias.to(dtype)))


@pytest.mark.cuda
def test_a_scaler_with_a_fused_optimizer_and_bfloat16_weights(notices):
    def stepped(dtype):
        weight = torch.ones(2, dtype=dtype, device="cuda", requires_grad=True)
        optimizer, scaler = torch.optim.AdamW([weight], fused=True), torch.amp.GradScaler(init_scale=8.0)
        scaler.scale(weight.float().sum()).backward()
        scaler.step(optimizer)
        return weight, optimizer.state[weight]

    same(stepped(BF16), stepped(SINGLE))
    assert "torch_grad_scaler" in notices[0]


@pytest.mark.cuda
def test_sampling_on_a_gpu_is_left_alone(notices):
    probabilities = torch.zeros(2000, 50_000, device="cuda", dtype=torch.float16)
    probabilities[:, :2] = 0.5
    assert torch.multinomial(probabilities, 1).max() < 2 and not notices


@pytest.mark.cuda
def test_the_advice_for_bce_under_autocast():
    logits, target = torch.randn(4, device="cuda"), torch.ones(4, device="cuda")
    with torch.autocast("cuda"):
        with stands(RuntimeError) as caught:
            F.binary_cross_entropy(logits.sigmoid(), target)
        assert F.binary_cross_entropy_with_logits(logits, target).isfinite()
    assert lines.advice_for(caught.value)[-1].endswith("explain bce_under_autocast")


@pytest.mark.cuda
def test_the_advice_for_a_half_precision_batch_norm():
    norm, x = nn.BatchNorm2d(2).cuda().half().eval(), torch.randn(2, 2, 3, 3, device="cuda")
    with stands(RuntimeError) as caught:
        torch.ops.aten.batch_norm(x, norm.weight, norm.bias, norm.running_mean, norm.running_var, False, 0, 1e-5, True)
    assert lines.advice_for(caught.value)[-1].endswith("explain batch_norm_weights")
    assert norm.float()(x).isfinite().all() and norm(x.half()).isfinite().all()
