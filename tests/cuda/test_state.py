"""A repair leaves the statistics, gradients, random stream and memory of the program that is corrected by hand."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import run_program, stands, toy_llama

BF16, HALF, SINGLE, DOUBLE = torch.bfloat16, torch.float16, torch.float32, torch.float64


def same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("kernel", ["batch_norm", "nll_loss", "unscale", "binomial"])
def test_stand_ins_that_take_their_steps_in_cudas_order(kernel):
    assert "repaired" in run_program("cuda_stand_ins", kernel).stderr


@pytest.mark.parametrize("shape", [(32, 4), (8, 4, 3), (8, 4, 3, 3)])
@pytest.mark.parametrize(
    ("given", "dtype", "affine"),
    [(DOUBLE, SINGLE, True), (DOUBLE, SINGLE, False), (SINGLE, DOUBLE, True), (SINGLE, BF16, True), (BF16, HALF, True)],
)
def test_batch_norm(shape, given, dtype, affine, device, notices):
    def trained(cast):
        torch.manual_seed(0)
        norm = (nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d)(4, affine=affine).to(device, dtype)
        x = (torch.randn(shape, device=device) + 3).to(given).requires_grad_()
        for _ in range(3):
            norm(cast(x)).float().pow(3).mean().backward()
        # Without weights CUDA takes any input in evaluation, so there is nothing to repair.
        evaluated = norm.eval()(cast(x) if affine or device == "cpu" else x.to(dtype))
        return norm.state_dict(), x.grad, [weight.grad for weight in norm.parameters()], evaluated

    same(trained(lambda x: x), trained(lambda x: x.to(dtype)))
    assert notices


@pytest.mark.cuda
@pytest.mark.parametrize("is_compiled", [False, True])
def test_batch_norm_without_weights_keeps_float32_input_beside_bfloat16_statistics(is_compiled, notices):
    norm = nn.BatchNorm1d(4, affine=False).to("cuda", BF16)
    norm = torch.compile(norm, backend="aot_eager") if is_compiled else norm
    assert norm(torch.randn(8, 4, device="cuda")).dtype is SINGLE and not notices


@pytest.mark.parametrize(("tokens", "weight"), [(65_519, None), (65_520, None), (2000, 40.0)])
def test_the_gradient_of_a_float16_mean(tokens, weight, device, notices):
    torch.manual_seed(0)
    labels = torch.randint(6, (tokens,), device=device)
    logits = (F.one_hot(labels, 6) * 3).half().requires_grad_()
    weights = weight and torch.full((6,), weight, device=device)
    losses = (
        F.cross_entropy(logits, labels, weight and weights.half()),
        F.cross_entropy(logits.float(), labels, weights),
    )
    got, want = (torch.autograd.grad(loss * 1024, logits)[0].float() for loss in losses)
    assert (got - want).norm() < 0.02 * want.norm() and bool(notices) == (tokens != 65_519)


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


def test_running_out_of_memory_in_a_cast(device, notices):
    layer, row = nn.Linear(4, 2).to(device), torch.ones(1, 4, dtype=BF16, device=device)
    forward = lambda rows: layer(row.expand(rows, 4))  # noqa: E731
    with torch.no_grad():
        with stands(RuntimeError, match=r"out of memory|can't allocate memory"):
            forward(2**44)
        assert len(forward(8)) == 8 and not any("failed" in notice for notice in notices)


def share(weight):
    return weight.share_memory_()


def flatten_the_gradient(weight):
    weight.grad.data = (flat := weight.new_zeros(9))[:4].view(2, 2)
    return flat


def hook_the_accumulator(weight):
    accumulator = weight.expand_as(weight).grad_fn.next_functions[0][0]
    accumulator.register_hook(lambda *_: None)
    return accumulator


@pytest.mark.parametrize("has_a_scaler", [True, False])
@pytest.mark.parametrize(
    ("device", "hold", "reason"),
    [
        ("cpu", share, "other processes share"),
        ("cpu", flatten_the_gradient, "flat buffer"),
        ("cpu", hook_the_accumulator, "accumulators"),
        pytest.param("cuda", flatten_the_gradient, "flat buffer", marks=pytest.mark.cuda),
    ],
)
def test_weights_are_not_retyped_where_something_holds_the_old_ones(device, hold, reason, has_a_scaler, notices):
    weight = torch.ones(2, 2, dtype=HALF, device=device, requires_grad=True)
    optimizer, scaler = torch.optim.Adam([weight]), torch.amp.GradScaler(device, 1.0, enabled=has_a_scaler)
    scaler.scale(weight.float().sum() * 1e-4).backward()
    holder = hold(weight)
    with stands(ValueError) if has_a_scaler else contextlib.nullcontext() as caught:
        scaler.step(optimizer)
    notices += [caught.notes] if has_a_scaler else []
    del holder
    assert weight.dtype is HALF and len(notices) == 1 and reason in notices[0]
    assert ("torch_fp16_epsilon" in notices[0]) != has_a_scaler


def test_gradients_that_autograd_has_cut_from_one_tensor_are_no_buffer(device):
    weights = [torch.ones(2, dtype=HALF, device=device, requires_grad=True) for _ in range(2)]
    (torch.cat(weights) * torch.full((4,), 1e-4, dtype=HALF, device=device)).sum().backward()
    torch.optim.Adam(weights).step()
    assert weights[0].dtype is SINGLE


def test_a_resume_that_has_rounded_the_weights_is_stopped(device, notices):
    def job(saved=None):
        weight = torch.ones(2, dtype=HALF, device=device, requires_grad=True)
        weight.grad, optimizer = torch.full_like(weight, 1e-4), torch.optim.Adam([weight])
        optimizer.load_state_dict(saved or optimizer.state_dict())
        optimizer.step()
        return copy.deepcopy(optimizer.state_dict())

    saved = job()
    with stands(RuntimeError, r"resumes a checkpoint.*model\.float\(\)"):
        job(saved)
    assert len(notices) == 1 and "repaired" in notices[0], notices


@pytest.mark.parametrize("repeats", [1, 50_000], ids=["whole", "in pieces"])
def test_bfloat16_saturates_finite_values_and_keeps_the_others(repeats, device):
    x = torch.tensor([torch.finfo(SINGLE).min, torch.inf, -torch.inf, torch.nan, 1.5], device=device)[:, None]
    want = torch.tensor([torch.finfo(BF16).min, torch.inf, -torch.inf, torch.nan, 1.5], device=device)[:, None]
    x, want = x.repeat(repeats, 1), want.repeat(repeats, 1)
    for each in x, x.clone().requires_grad_():
        got = F.linear(each, torch.ones(1, 1, dtype=BF16, device=device))
        torch.testing.assert_close(got.float(), want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("with_gradients", [False, True])
def test_a_bfloat16_model_with_float32_norms_never_waits(with_gradients, device, notices, monkeypatch):
    model, ids = toy_llama(num_hidden_layers=32).to(device, BF16), torch.ones(1, 8, dtype=torch.int64, device=device)
    for name, weight in model.named_parameters():
        weight.data = weight.data.float() if "norm" in name else weight.data
    waits = []
    for name in "item", "tolist", "__bool__":
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda tensor, read=read: waits.append(1) or read(tensor))

    def waits_in_a_forward():
        waits.clear()
        with torch.set_grad_enabled(with_gradients):
            model(ids)
        return len(waits)

    *_, repaired = waits_in_a_forward(), waits_in_a_forward()
    model.to(BF16)
    assert notices and repaired == waits_in_a_forward()  # transformers has reads of its own.
