"""The faults of float16 that raise nothing: Adam's second moment, large losses, and sampling."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils._python_dispatch import TorchDispatchMode

from helpers import needs, passes, run_code

pytestmark = needs("torch", ">=2.4")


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


@pytest.mark.parametrize("kind", RELATIVES)
@pytest.mark.parametrize("with_closure", [False, True])
def test_weights_that_would_be_ruined_become_float32(kind, with_closure, notices):
    got, want = (stepped(kind, dtype, [2**-14, 0, 0], with_closure) for dtype in (torch.float16, torch.float32))
    assert got.dtype is torch.float32 and torch.equal(got, want)
    assert len(notices) == 1 and "torch_fp16_master_weights at" in notices[0]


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


def test_a_ruinous_gradient_at_a_later_step_is_caught():
    got, want = (stepped(FUSED, dtype, [0, 0, 2**-14, 0]) for dtype in (torch.float16, torch.float32))
    assert got.dtype is torch.float32 and torch.allclose(got, want, atol=1e-4)


def test_sparse_gradients():
    table = nn.Embedding(4, 2, sparse=True).half()
    (table(torch.tensor([1])).float().sum() * 2**-14).backward()
    optim.SparseAdam(table.parameters()).step()
    assert table.weight.dtype is torch.float32 and table.weight.isfinite().all()


def test_a_repair_that_is_refused_leaves_one_warning_with_the_reason(notices):
    weight = nn.Parameter(torch.ones(2).half())
    weight._fsdp_flattened, weight.grad = True, torch.zeros_like(weight)
    optimizer = optim.Adam([weight])
    optimizer.step(), optimizer.step()
    assert len(notices) == 1 and "flattened" in notices[0] and "bfloat16" not in notices[0]


def test_a_repair_that_is_disabled_leaves_the_warning_which_strict_mode_raises():
    code = (
        "import torch; w = torch.ones(2).half().requires_grad_(); w.grad = w.detach() * 0; torch.optim.Adam([w]).step()"
    )
    off = {"DTYPE_AUTOFIX_DISABLE": "torch_fp16_master_weights"}
    assert "torch_fp16_epsilon at" in passes(run_code(code, **off)).stderr
    assert "StrictModeError" in run_code(code, DTYPE_AUTOFIX="strict", **off).stderr


LOSSES = {
    "cross entropy": lambda x, ids: F.cross_entropy(x, ids),
    "a small loss, whose count overflows": lambda x, ids: F.cross_entropy(x + 6 * F.one_hot(ids), ids),
    "a sum that overflows before the count": lambda x, ids: F.cross_entropy(x[:40_000], ids[:40_000]),
    "class weights": lambda x, ids: F.nll_loss(x[:2000] / 99, ids[:2000], torch.full((6,), 99, dtype=x.dtype)),
    "smoothing": lambda x, ids: F.cross_entropy(x.view(15, -1), ids[:15], label_smoothing=0.1),
    "probabilities": lambda x, ids: F.cross_entropy(x, F.one_hot(ids).to(x.dtype)),
    "kl_div": lambda x, ids: F.kl_div(x - 3, F.one_hot(ids).to(x.dtype), reduction="batchmean"),
    "a sum": lambda x, ids: F.l1_loss(x, torch.zeros_like(x), reduction="sum"),
    "weighted l1": lambda x, ids: F.l1_loss(x, torch.zeros_like(x), weight=torch.ones_like(x)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_that_overflows_gets_the_float32_value_and_gradients(name, notices):
    if name == "weighted l1" and "weight" not in F.l1_loss.__code__.co_varnames:
        pytest.skip("this torch has no such weights")
    torch.manual_seed(0)
    x, ids = torch.randn(80_000, 6).half().requires_grad_(), torch.randint(6, (80_000,))
    got, want = LOSSES[name](x, ids), LOSSES[name](x.float(), ids)
    assert got.dtype is torch.float32 and abs(got - want) < 2e-3 * abs(want) and "torch_fp16_loss_mean" in notices[0]
    ours, theirs = (torch.autograd.grad(loss * 1024, x)[0].float() for loss in (got, want))
    assert (ours - theirs).norm() < 0.01 * theirs.norm()


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(str(function))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(("size", "value"), [(8, 1.0), (20_000, 1.0), (80_000, 0.0), (80_000, torch.nan)])
def test_other_losses_keep_their_bits_and_no_mode_sees_a_read(size, value, notices):
    x, ids = torch.full((size, 2), value).half(), torch.zeros(size).long()
    with Operators() as ours:
        got = F.nll_loss(x, ids)
    with Operators() as stock:
        want = torch.ops.aten.nll_loss_nd(x, ids)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert ours.names == stock.names and not notices


@pytest.mark.parametrize(("targets", "reads"), [(1023, 0), (1024, 1)])
def test_a_small_loss_is_not_read(targets, reads, monkeypatch):
    seen = []
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: seen.append(tensor) or [1.0, 0.0])
    F.cross_entropy(torch.ones(targets, 50).half(), torch.zeros(targets).long())
    assert len(seen) == reads


@pytest.mark.patch("torch_fp16_sampling")
@pytest.mark.parametrize("count", [1, 3])
def test_only_a_wrong_draw_is_redone_and_the_random_stream_is_kept(count, notices):
    probabilities = torch.zeros(500, 150_000, dtype=torch.float16)
    probabilities[:, :10] = 0.1
    generators = [torch.Generator().manual_seed(0) for _ in range(2)]
    stock = torch.ops.aten.multinomial(probabilities, count, generator=generators[0])
    ours = probabilities.multinomial(count, generator=generators[1])
    was_right = (stock < 10).all(1)
    assert not was_right.all() and ours.max() < 10 and torch.equal(ours[was_right], stock[was_right])
    assert torch.equal(*(each.get_state() for each in generators)) and len(notices) == 1


def test_asking_for_more_categories_than_are_possible_is_left_alone(notices):
    assert torch.multinomial(torch.tensor([1.0, 0, 0]).half(), 2)[0] == 0 and not notices
