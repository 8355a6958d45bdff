import functools

import pytest
import torch
from torch import nn, optim

from helpers import needs, passes, run_code


class LoggingAdam(optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


def stepped(kind, dtype, gradients, with_closure=False):
    weight = nn.Parameter(torch.ones(4, dtype=dtype))
    optimizer = kind([weight])
    for gradient in gradients:

        def closure(gradient=gradient):
            optimizer.zero_grad()
            (weight.float() * gradient).sum().backward()

        optimizer.step(closure if with_closure else closure())
    return weight.detach()


FUSED = functools.partial(optim.AdamW, fused=True)
RELATIVES = [optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Adagrad, LoggingAdam, FUSED]


@needs("torch", ">=2.4")
@pytest.mark.parametrize("kind", RELATIVES)
@pytest.mark.parametrize("with_closure", [False, True])
def test_weights_that_would_be_ruined_become_float32(kind, with_closure, notices):
    got, want = (stepped(kind, dtype, [2**-14, 0, 0], with_closure) for dtype in (torch.float16, torch.float32))
    assert got.dtype is torch.float32 and torch.equal(got, want)
    assert len(notices) == 1 and "torch_fp16_master_weights at" in notices[0]


@needs("torch", ">=2.4")
@pytest.mark.parametrize(
    ("kind", "gradients"),
    [
        (optim.AdamW, [1, 0, 0.5]),
        (FUSED, [0, 0, 1]),
        (optim.Adamax, [2**-14]),
        (functools.partial(optim.Adam, weight_decay=0.1), [0]),
        (functools.partial(optim.AdamW, eps=1e-4), [0, 2**-14]),
        (functools.partial(optim.SGD, lr=0.1), [0]),
    ],
)
def test_weights_that_are_sound_stay_float16(kind, gradients, notices):
    weight = stepped(kind, torch.float16, gradients)
    assert weight.dtype is torch.float16 and weight.isfinite().all() and not notices


@needs("torch", ">=2.4")
def test_a_ruinous_gradient_at_a_later_step_is_caught():
    got, want = (stepped(FUSED, dtype, [0, 0, 2**-14, 0]) for dtype in (torch.float16, torch.float32))
    assert got.dtype is torch.float32 and torch.allclose(got, want, atol=1e-4)


@needs("torch", ">=2.4")
def test_sparse_gradients():
    table = nn.Embedding(4, 2, sparse=True).half()
    (table(torch.tensor([1])).float().sum() * 2**-14).backward()
    optim.SparseAdam(table.parameters()).step()
    assert table.weight.dtype is torch.float32 and table.weight.isfinite().all()


@needs("torch", ">=2.3")
@pytest.mark.patch("torch_fp16_master_weights")
def test_a_gradient_that_is_a_transposed_view_is_no_flat_buffer():
    weight = torch.ones(2, 3, dtype=torch.float16, requires_grad=True)
    weight.grad = torch.full((3, 2), 1e-4, dtype=torch.float16).T
    torch.optim.Adam([weight]).step()
    assert weight.dtype is torch.float32 and weight.isfinite().all()


@pytest.mark.slow
@needs("torch", ">=2.4")
def test_under_all_master_weights_come_at_the_first_step_whatever_the_gradients():
    code = """
        import torch
        weight = torch.nn.Parameter(torch.ones(2).half())
        weight.grad = torch.ones_like(weight)
        torch.optim.Adam([weight]).step()
        torch.testing.assert_close(weight.detach(), torch.full((2,), 0.999))
    """
    said = passes(run_code(code, DTYPE_AUTOFIX="all")).stderr
    assert said.count("dtype-autofix:") == 1 and "torch_fp16_master_weights at" in said
