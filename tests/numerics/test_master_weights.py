"""Weights become float32 only where nothing depends on the old ones."""

import contextlib
import copy

import pytest
import torch

from helpers import stands

pytestmark = pytest.mark.current_stack
HALF, SINGLE = torch.float16, torch.float32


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
