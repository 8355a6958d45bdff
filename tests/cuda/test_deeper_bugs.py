"""Errors that are the only sign of a deeper bug stand, with their reason. What looks like them is still repaired."""

import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import stands

attend, BF16 = F.scaled_dot_product_attention, torch.bfloat16


def ones(x, dtype):
    return torch.ones(6, 6, device=x.device, dtype=dtype)


def image(x, highest=255):
    return (x.abs() * 99).clamp(max=highest).to(torch.uint8)


def counting(x, start, step, dtype=torch.float64):
    return (start + step * torch.arange(60, device=x.device, dtype=dtype))[:, None]


def linear(x, dtype=torch.float32):
    return nn.Linear(1, 2).to(x.device, dtype)


def predicted(x):
    return x.clone().requires_grad_().sigmoid()


def trained(loss):
    loss.backward()
    return loss


def self_attention(x, mask):
    return nn.MultiheadAttention(8, 2, batch_first=True).to(x.device)(x[0], x[0], x[0], attn_mask=mask)[0]


# Each takes a float32 tensor of the shape (1, 2, 6, 8).
STANDING = [
    ("hide nothing", lambda x: attend(x, x, x, ones(x, torch.float64).tril())),
    ("hide nothing", lambda x: attend(x, x, x, ones(x, torch.float16).tril())),
    ("hide nothing", lambda x: self_attention(x, ones(x, torch.float64).triu(1))),
    ("above the diagonal", lambda x: attend(x, x, x, ones(x, torch.uint8).triu(1))),
    ("above the diagonal", lambda x: attend(x, x, x, ones(x, torch.int64).triu(1).expand(1, 2, 6, 6))),
    ("swapped", lambda x: F.binary_cross_entropy((x > 0).double(), predicted(x))),
    ("swapped", lambda x: F.binary_cross_entropy((x > 0).long(), predicted(x))),
    ("uint8 image", lambda x: trained(F.huber_loss(predicted(x), image(x)))),
    ("uint8 image", lambda x: image(x).clamp_(0.0, 1.0)),
    ("uint8 image", lambda x: image(x).clamp_(max=x.new_ones(()))),
    ("-1 and 1", lambda x: trained(F.soft_margin_loss(predicted(x), x > 0))),
    ("end in -1", lambda x: F.multilabel_margin_loss(x[0, 0], x[0, 0] > 0)),
    ("Unix times", lambda x: linear(x)(counting(x, 1.7e9, 1))),
    ("Unix times", lambda x: nn.BatchNorm1d(1).to(x.device)(counting(x, 1.7e9, 1))),
    ("Unix times", lambda x: nn.GRU(1, 2).to(x.device)(counting(x, 1.7e9, 1))),
    ("Unix times", lambda x: x.new_zeros(60, 1).index_put_((counting(x, 0, 1)[:, 0].long(),), counting(x, 1.7e9, 1))),
    ("become 0", lambda x: linear(x, torch.float16)(counting(x, 0, 1e-12, torch.float32))),
    ("as bytes", lambda x: x.to("cpu", BF16).numpy().tobytes()),
    ("as bytes", lambda x: np.asarray(x.to("cpu", BF16)).ravel()[:4].view(np.uint16)),
    ("as bytes", lambda x: io.BytesIO().write(np.ascontiguousarray(x.to("cpu", BF16).numpy()))),
]


@pytest.mark.parametrize(("reason", "fault"), STANDING)
def test_the_error_stands_with_its_reason(reason, fault, device, notices):
    torch.manual_seed(0)
    for _ in range(2):
        with stands((RuntimeError, TypeError, ValueError)) as caught:
            fault(torch.randn(1, 2, 6, 8, device=device))
        assert reason in "".join([*getattr(caught.value, "__notes__", ()), *notices])
    assert not any(": repaired" in notice for notice in notices)


# Each also takes the cast by hand, or a function that does nothing.
LOOK_ALIKES = [
    lambda x, to: attend(x, x, x, to(ones(x, torch.float64) * 0, x.dtype)),
    lambda x, to: attend(x, x, x, to(ones(x, torch.float64), x.dtype)),
    lambda x, to: attend(x, x, x, to(ones(x, torch.float64).tril().requires_grad_(), x.dtype)),
    lambda x, to: attend(x, x, x, to(ones(x, torch.uint8).triu(), torch.bool)),
    lambda x, to: F.binary_cross_entropy(predicted(x), to(predicted(x).double(), x.dtype)),
    lambda x, to: F.binary_cross_entropy(predicted(x), to(image(x, 1), x.dtype)),
    lambda x, to: F.huber_loss(predicted(x), to(image(x, 1), x.dtype)),
    lambda x, to: F.huber_loss(predicted(x)[0, 0], to(image(x)[0, 0], x.dtype)),
    lambda x, to: image(x).clamp_(max=to(x.new_full((), 99), torch.uint8)),
    lambda x, to: image(x, 1).clamp_(max=to(x.new_ones(()), torch.uint8)),
    lambda x, to: linear(x)(to(counting(x, 0, 0), x.dtype)),
    lambda x, to: linear(x)(to(counting(x, 1, 1e-17), x.dtype)),
    lambda x, to: linear(x)(to(counting(x, 1.7e9, 1)[:2], x.dtype)),
    lambda x, to: linear(x)(to(counting(x, 1.7e9, 3600), x.dtype)),
    lambda x, to: linear(x, BF16)(to(counting(x, 998, 0.01, x.dtype), BF16)),
    lambda x, to: torch.tensor(list(to(x.to("cpu", BF16), x.dtype).numpy().astype(np.float32).tobytes())),
    lambda x, to: torch.tensor(list(np.asarray(to(x.to("cpu", BF16), x.dtype), dtype=np.float32).tobytes())),
]


@pytest.mark.parametrize("fault", LOOK_ALIKES)
def test_a_look_alike_is_still_repaired(fault, device):
    results = []
    for cast in torch.Tensor.to, lambda tensor, dtype: tensor:
        torch.manual_seed(0)
        results.append(fault(torch.randn(1, 2, 6, 8, device=device), cast))
    torch.testing.assert_close(*results)


def test_a_line_that_has_passed_does_not_end_the_run_on_one_tiny_batch(device):
    layer = nn.Linear(1, 2).to(device)
    for size in 1.0, 1e-60:
        result = layer(torch.full((2, 1), size, dtype=torch.float64, device=device))
    assert torch.equal(result[0], layer.bias)


def test_least_squares_keeps_the_cut_off_of_float32_features():
    torch.manual_seed(0)
    parts = torch.randn(50, 2)
    features, targets = torch.cat([parts, parts.sum(1, True)], 1), (parts[:, :1] + torch.randn(50, 1) / 9).double()
    got, want = (torch.linalg.lstsq(features, each, driver="gelsd").solution for each in (targets, targets.float()))
    torch.testing.assert_close(got, want.double(), rtol=0, atol=1e-4)


def short_ids(x):
    return torch.zeros(2, dtype=torch.int16, device=x.device)


RISKS = [
    ("wrapped around", lambda x: F.embedding(short_ids(x), x.new_ones(2**15 + 1, 1))),
    ("wrapped around", lambda x: F.cross_entropy(x.new_ones(2, 2**15 + 1), short_ids(x))),
    ("wrapped around", lambda x: x.new_ones(2**15 + 1).gather(0, short_ids(x))),
    ("(exact)", lambda x: F.embedding(short_ids(x), x.new_ones(2**15, 1))),
    ("stops at 256", lambda x: x.to(BF16).index_add_(0, short_ids(x).long(), x)),
    ("stops at 256", lambda x: x.to(BF16).index_put_((short_ids(x).long(),), x, True)),
    ("stops at 256", lambda x: x.to(BF16).addmm_(x, x)),
    ("(loses precision)", lambda x: x.to(BF16).index_put_((short_ids(x).long(),), x)),
    ("(exact)", lambda x: x.clone().index_add_(0, short_ids(x).long(), x.to(BF16))),
]


@pytest.mark.parametrize(("words", "fault"), RISKS)
def test_a_notice_names_what_may_be_lost(words, fault, device, notices):
    fault(torch.ones(2, 2, device=device))
    (notice,) = notices
    assert words in notice and ("exact" in notice) == (words == "(exact)")
