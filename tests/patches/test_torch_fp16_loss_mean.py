import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from helpers import needs

pytestmark = needs("torch", ">=2.4")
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
    assert got.dtype is torch.float32 and abs(got - want) < 2e-3 * abs(want) and "torch_fp16_loss_mean at" in notices[0]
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
