"""One fault of each patch that acts on tensors, with the program corrected by hand beside it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import swa_utils

from dtype_autofix.advice import lines
from helpers import needs, passes, run_code, stands, toy_llama

pytestmark = pytest.mark.current_stack
BF16 = torch.bfloat16


def written_into(destination, index, source):
    destination[index] = source
    return destination


# Each takes a float32 matrix, and a function that is either the cast by hand or nothing.
FAULTS = {
    "torch_layer_input": [
        lambda x, cast: nn.Linear(4, 4).to(x.device, BF16)(cast(x, BF16)),
        lambda x, cast: nn.Conv1d(4, 4, 1).to(x.device, torch.float16)(cast(x, torch.float16)),
        lambda x, cast: nn.LayerNorm(4).to(x.device, BF16)(cast(x, BF16)),
        lambda x, cast: nn.LSTM(4, 4).to(x.device)(cast(x.half(), torch.float32))[0],
        lambda x, cast: nn.BatchNorm1d(4).to(x.device)(cast(x.double(), torch.float32)),
    ],
    "torch_loss_dtypes": [
        lambda x, cast: F.cross_entropy(x, cast(x.argmax(1).int(), torch.int64)),
        lambda x, cast: F.cross_entropy(cast(x.to(BF16), torch.float32), x.argmax(1), x[0].detach().abs()),
        lambda x, cast: F.binary_cross_entropy_with_logits(x, cast((x > 0).long(), torch.float32)),
    ],
    "torch_matmul": [lambda x, cast: cast(x.to(BF16), torch.float32) @ x],
    "torch_index_write": [lambda x, cast: written_into(x.to(BF16), x.argsort()[0], cast(x, BF16))],
    "torch_mixed_floats": [lambda x, cast: x.clone().lerp_(cast(x.to(BF16) * 2, torch.float32), 0.1)],
    "torch_half_kernels": [
        lambda x, cast: torch.linalg.svdvals(cast(x.to(BF16), torch.float32)),
        lambda x, cast: torch.fft.rfft(cast(x.to(BF16), torch.float32)),
    ],
    "torch_narrow_ids": [lambda x, cast: F.embedding(cast(x.argmax(1).short(), torch.int64), x)],
    "torch_integer_mean": [lambda x, cast: cast(x.new_ones(4, 2).tril().bool(), torch.float32).mean(0)],
    "torch_integer_clamp": [lambda x, cast: x.argmax(1).clamp_(max=cast(x.new_ones(()), torch.int64))],
    "torch_integer_masks": [lambda x, cast: x.masked_fill(cast((x > 0).long(), torch.bool), 0)],
    "torch_fill_overflow": [lambda x, cast: x.half().masked_fill(x > 0, -65504 if cast is torch.Tensor.to else -1e9)],
    "torch_numpy_bf16": [lambda x, cast: torch.tensor(cast(x.to(BF16), torch.float32).numpy(force=True))],
}


@pytest.mark.parametrize(
    ("patch", "fault"),
    [pytest.param(patch, fault, marks=pytest.mark.patch(patch)) for patch in FAULTS for fault in FAULTS[patch]],
)
def test_the_repair_is_the_cast_by_hand(patch, fault, device, notices):
    results = []
    for cast in torch.Tensor.to, lambda tensor, dtype: tensor:
        torch.manual_seed(0)
        result = fault(x := torch.randn(4, 4, device=device, requires_grad=True), cast)
        gradient = torch.autograd.grad(result.abs().float().square().sum(), x) if result.requires_grad else ()
        results.append((result, gradient, torch.rand(1, device=device)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert len(notices) == 1 and patch in notices[0]


@pytest.mark.patch("torch_fp16_master_weights")
@pytest.mark.parametrize("fused", [False, True])
def test_float16_weights_under_adam(fused, device):
    weight = torch.ones(2, dtype=torch.float16, device=device, requires_grad=True)
    weight.grad = torch.full_like(weight, 1e-4)
    torch.optim.Adam([weight], fused=fused).step()
    torch.testing.assert_close(weight.detach().cpu(), torch.full((2,), 0.999))


def test_a_loop_inside_one_autocast_block(device, notices):
    def train(**options):
        torch.manual_seed(0)
        layer, x = nn.Linear(8, 8, device=device), torch.randn(8, 8, device=device)
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)
        with torch.autocast(device, BF16, **options):
            for _ in range(3):
                layer(x).float().square().mean().backward()
                optimizer.step(), optimizer.zero_grad()
        return layer.weight

    assert torch.equal(train(), train(cache_enabled=False)) and "torch_autocast_cache" in notices[0]


def test_a_float16_loss_whose_sum_overflows(device, notices):
    logits, labels = torch.zeros(80_000, 6, device=device), torch.zeros(80_000, device=device).long()
    got, want = (F.cross_entropy(each, labels, reduction="sum") for each in (logits.half(), logits))
    assert torch.equal(got, want) and "torch_fp16_loss_mean" in notices[0]


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_float32_average_of_a_half_model(device, notices):
    """Like CUDA, the meta device has AveragedModel refuse the mix as it groups the tensors."""
    model = nn.Linear(4, 2).to(BF16)
    got, want = (
        swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9)).float() for _ in range(2)
    )
    for each in model, got.module, want.module:
        each.to(device)
    for _ in range(3):
        model.weight.data += 1
        want.update_parameters(copy.deepcopy(model).float())
        got.update_parameters(model)
    assert "torch_mixed_floats" in notices[0] and got.n_averaged == 3
    assert device == "meta" or torch.equal(got.module.weight, want.module.weight)


def test_a_half_average_of_a_float32_model_gets_advice_about_the_average(device):
    model = nn.Linear(4, 2).to(device)
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn()).to(BF16)
    average.update_parameters(model)
    with stands(RuntimeError) as caught:
        average.update_parameters(model)
    said = " ".join([caught.notes, *lines.advice_for(caught.value)])
    assert "keep the average in float32" in said and "optimizer" not in said


def test_bfloat16_updates_that_are_lost(device, notices):
    weight = torch.ones(64, dtype=BF16, device=device, requires_grad=True)
    optimizer, weight.grad = torch.optim.AdamW([weight], lr=1e-5), torch.ones_like(weight)
    for _ in range(10):
        optimizer.step()
    assert len(notices) == 1 and "100% of AdamW's updates" in notices[0]


@pytest.mark.slow
def test_bfloat16_master_weights(device):
    code = f"""
        import torch
        weight = torch.ones(64, dtype=torch.bfloat16, device={device!r}, requires_grad=True)
        optimizer, weight.grad = torch.optim.Adam([weight], lr=1e-3), torch.ones_like(weight)
        for _ in range(100):
            optimizer.step()
        assert torch.equal(weight, torch.full_like(weight, 0.9))
    """
    passes(run_code(code, DTYPE_AUTOFIX_ENABLE="torch_bf16_master_weights"))


@pytest.mark.stack_2025
@needs("adapters")
def test_a_float32_adapter_on_a_half_model(device, notices):
    import adapters

    adapters.init(model := toy_llama().to(BF16))
    model.add_adapter("task", adapters.LoRAConfig(init_weights="bert"), set_active=True)
    ids = torch.randint(64, (2, 8), device=device)
    got, want = (each.to(device).eval()(ids).logits for each in (model, copy.deepcopy(model).float()))
    assert (got - want).norm() < 0.02 * want.norm() and notices


def test_a_config_is_saved_with_a_value_from_the_device(device, tmp_path, notices):
    model = toy_llama().to(device, BF16)
    model.config.temperature_seen = torch.tensor(0.5, device=device)
    model.save_pretrained(tmp_path)
    assert type(model.config).from_pretrained(tmp_path).temperature_seen == 0.5 and notices
