"""The opt-in patches. These run under DTYPE_AUTOFIX=all."""

import contextlib

import pytest
import torch
from torch import nn

import dtype_autofix

MASK = torch.tensor([True, False])


def same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.patch("torch_mask_arithmetic")
def test_one_minus_a_mask():
    same(1 - MASK, ~MASK)
    same((1.0 - MASK) * -9, (1.0 - MASK.float()) * -9)
    same(1 - MASK.long(), (~MASK).long())
    with pytest.raises(RuntimeError, match="Subtraction"):
        2 - MASK


@pytest.mark.patch("torch_fp16_master_weights")
def test_master_weights_come_at_the_first_step_whatever_the_gradients(notices):
    weight = nn.Parameter(torch.ones(2).half())
    weight.grad = torch.ones_like(weight)
    torch.optim.Adam([weight]).step()
    torch.testing.assert_close(weight.detach(), torch.full((2,), 0.999))
    assert len(notices) == 1 and "torch_fp16_master_weights at" in notices[0]


def test_all_leaves_bfloat16_weights_as_they_are():
    assert dtype_autofix.status()["patches"]["torch_bf16_master_weights"]["state"] == "opt-in"


@pytest.mark.patch("torch_mask_arithmetic")
def test_all_repairs_a_statement_that_has_a_fallback():
    with contextlib.suppress(RuntimeError):
        product = torch.ones(2).bfloat16() @ torch.ones(2)
    assert product == 2
