"""Errors that are the only sign of a deeper bug stand, with their reason. What looks like them is still repaired."""

import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import refused, stands

pytestmark = pytest.mark.current_stack
attend, BF16, LONG = F.scaled_dot_product_attention, torch.bfloat16, torch.int64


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


def texts(x, *lengths):
    """A tokenizer's mask."""
    return (torch.arange(6, device=x.device) < x.new_tensor(lengths)[:, None]).long()


def short_ids(x, count=2):
    return torch.zeros(count, dtype=torch.int16, device=x.device)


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
    ("ids == PAD", lambda x: attend(y := x.view(2, 1, 6, 8), y, y, 1 - texts(x, 4, 6)[:, None, None])),
    (
        "ids == PAD",
        lambda x: attend(y := x.view(2, 1, 6, 8), y, y, 1 - texts(x, 4, 6)[:, None, None] * ones(x, LONG).tril()),
    ),
    ("wrong way round", lambda x: x[0, :, :, 0].masked_fill(texts(x, 4, 5), -1e9)),
    ("wrong way round", lambda x: x[0, :, :, 0].masked_fill(texts(x, 6, 6), x.new_tensor(-torch.inf))),
    ("wrong way round", lambda x: x[0].half().masked_fill(texts(x, 4, 6)[..., None].repeat(1, 1, 8), -1e9)),
    ("wrong way round", lambda x: x[0, ..., :6].masked_fill(texts(x, 4, 6)[..., None] * texts(x, 4, 6)[:, None], -1e4)),
    ("wrong way round", lambda x: torch.where(texts(x, 4, 6), -torch.inf, x[0, :, :, 0])),
    ("wrong way round", lambda x: x[0, :, :, 0].where(1 - texts(x, 4, 6), -1e9)),
    ("wrapped around", lambda x: F.embedding(short_ids(x), x.new_ones(2**15 + 1, 1))),
    ("wrapped around", lambda x: F.embedding_bag(short_ids(x)[None], x.new_ones(2**15 + 1, 1))),
    ("wrapped around", lambda x: F.embedding_bag(short_ids(x, 300), x[0, 0], short_ids(x).byte())),
    ("wrapped around", lambda x: F.cross_entropy(x.new_ones(2, 2**15 + 1), short_ids(x))),
    ("wrapped around", lambda x: x.new_ones(2**15 + 1).gather(0, short_ids(x))),
    ("wrapped around", lambda x: F.one_hot(short_ids(x).byte(), 257)),
    ("may be a mask", lambda x: x.index_select(2, texts(x, 4)[0].byte())),
    ("may be a mask", lambda x: x[0, :, :, 0].gather(1, texts(x, 4, 6).byte())),
    ("may be a mask", lambda x: x.new_ones(300).index_fill_(0, short_ids(x, 300).byte(), 0)),
    ("marker such as", lambda x: x.half().fill_(-99999)),
    ("marker such as", lambda x: x.half().masked_fill(x > 0, x.new_tensor(-999999.0))),
    ("become 0", lambda x: linear(x, torch.float16)(counting(x, 0, 1e-12, torch.float32))),
    ("as bytes", lambda x: x.to("cpu", BF16).numpy().tobytes()),
    ("as bytes", lambda x: np.asarray(x.to("cpu", BF16)).ravel()[:4].view(np.uint16)),
    ("as bytes", lambda x: io.BytesIO().write(np.ascontiguousarray(x.to("cpu", BF16).numpy()))),
]


@pytest.mark.parametrize(("reason", "fault"), STANDING)
def test_the_error_stands_with_its_reason(reason, fault, device, notices):
    torch.manual_seed(0)
    for _ in range(2):
        with stands((RuntimeError, TypeError, ValueError, IndexError)) as caught:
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
    lambda x, to: attend(y := x.view(2, 1, 6, 8), y, y, to(texts(x, 4, 5).flip(1)[:, None, None], torch.bool)),
    lambda x, to: x[0, :, :, 0].masked_fill(to(1 - texts(x, 4, 6), torch.bool), -1e9),
    lambda x, to: x[0].masked_fill(to(1 - texts(x, 4, 6)[..., None].expand(2, 6, 8), torch.bool), -torch.inf),
    lambda x, to: x[..., :6].masked_fill(to(ones(x, LONG).triu(1)[None], torch.bool), -1e9),
    lambda x, to: x[0, :, :, 0].masked_fill(to(texts(x, 4, 5).byte(), torch.bool), -1e9),
    lambda x, to: x[0, :, :, 0].masked_fill(to(texts(x, 4, 5), torch.bool), 0),
    lambda x, to: torch.where(to(texts(x, 4, 5), torch.bool), x[0, :, :, 0], -1e9),
    lambda x, to: F.embedding(to(short_ids(x), LONG), x.new_ones(2**15, 1)),
    lambda x, to: F.embedding(to(texts(x, 1)[0, :2].byte(), LONG), x[0, :, 0]),
    lambda x, to: x.index_select(2, to(texts(x, 4)[0].byte() * 2, LONG)),
    lambda x, to: x.index_select(3, to(texts(x, 4)[0].byte(), LONG)),
    *(lambda x, to, v=v: x.half().fill_(-65504 if to is torch.Tensor.to else v) for v in (-1e5, -1e6, -(2**31))),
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


def test_a_masks_direction_is_decided_once_for_a_line_but_not_by_a_warm_up(device):
    scores = torch.zeros(2, 6, device=device)
    hide, other_line = lambda mask: scores.masked_fill(mask, -1e9), lambda mask: scores.masked_fill(mask, -1e9)
    with torch.no_grad():
        for padding in 1 - texts(scores, 4, 6), 1 - texts(scores, 4, 5):
            assert torch.equal(hide(padding), hide(padding.bool()))
        other_line(texts(scores, 0, 0))
        with refused("boolean masks", "wrong way round"):
            other_line(texts(scores, 4, 5))


def test_least_squares_keeps_the_cut_off_of_float32_features():
    torch.manual_seed(0)
    parts = torch.randn(50, 2)
    features, targets = torch.cat([parts, parts.sum(1, True)], 1), (parts[:, :1] + torch.randn(50, 1) / 9).double()
    got, want = (torch.linalg.lstsq(features, each, driver="gelsd").solution for each in (targets, targets.float()))
    torch.testing.assert_close(got, want.double(), rtol=0, atol=1e-4)
