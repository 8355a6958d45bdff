import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import compiled_graphs, has, needs, refused

IDS, BITS = torch.tensor([0, 2, 1, 2]), torch.tensor([[0, 1, 1], [1, 0, 0], [0, 0, 0], [1, 1, 1]])
WEIGHTS = torch.tensor([0.37, 1.13, 4.21])


@pytest.fixture
def logits():
    torch.manual_seed(0)
    return torch.randn(4, 3, requires_grad=True)


REPAIRS = {
    "int32 ids": (lambda x: F.cross_entropy(x, IDS.int()), lambda x: F.cross_entropy(x, IDS)),
    "int16 ids by keyword": (lambda x: F.nll_loss(target=IDS.short(), input=x), lambda x: F.nll_loss(x, IDS)),
    "ids leave half logits alone": (
        lambda x: nn.CrossEntropyLoss()(x.bfloat16(), IDS.int()),
        lambda x: F.cross_entropy(x.bfloat16(), IDS),
    ),
    "float64 weights": (
        lambda x: nn.CrossEntropyLoss(WEIGHTS.double())(x, IDS),
        lambda x: F.cross_entropy(x, IDS, WEIGHTS),
    ),
    "integer weights": (
        lambda x: F.cross_entropy(x, IDS, torch.tensor([1, 2, 5])),
        lambda x: F.cross_entropy(x, IDS, torch.tensor([1.0, 2, 5])),
    ),
    "half logits": (
        lambda x: nn.NLLLoss(WEIGHTS)(x.bfloat16(), IDS),
        lambda x: F.nll_loss(x.bfloat16().float(), IDS, WEIGHTS),
    ),
    "one-hot": (lambda x: F.cross_entropy(x, F.one_hot(IDS)), lambda x: F.cross_entropy(x, F.one_hot(IDS).float())),
    "integer targets": (
        lambda x: nn.BCEWithLogitsLoss(pos_weight=WEIGHTS)(x, BITS),
        lambda x: F.binary_cross_entropy_with_logits(x, BITS.float(), pos_weight=WEIGHTS),
    ),
    "bool targets": (
        lambda x: F.binary_cross_entropy_with_logits(x, BITS.bool()),
        lambda x: F.binary_cross_entropy_with_logits(x, BITS.float()),
    ),
    "float64 targets": (
        lambda x: nn.BCELoss()(x.sigmoid(), BITS.double()),
        lambda x: F.binary_cross_entropy(x.sigmoid(), BITS.float()),
    ),
    "huber": (
        lambda x: F.huber_loss(x.bfloat16(), BITS / 3),
        lambda x: F.huber_loss(x.bfloat16().float(), BITS / 3),
    ),
}
if has("torch", ">=2.16"):  # It takes this mix as it is.
    del REPAIRS["huber"]


@pytest.mark.parametrize("name", REPAIRS)
def test_value_and_gradient_are_those_of_the_cast_by_hand(name, logits, heard):
    got, want = (loss(logits) for loss in REPAIRS[name])
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert torch.equal(*(torch.autograd.grad(loss, logits)[0] for loss in (got, want)))
    assert len(heard) == 1 and __file__ in heard[0]


@needs("torch", "==2.4.*")
def test_a_loss_that_fails_only_in_backward_is_announced_there(logits, heard):
    x, target = logits.bfloat16(), BITS / 3
    loss = F.mse_loss(x, target)
    torch.testing.assert_close(loss, inspect.unwrap(F.mse_loss)(x, target), rtol=0, atol=0)
    assert not heard
    loss.backward()
    assert heard


def test_labels_without_a_single_reading_keep_the_error(logits, heard):
    with refused("can't be cast", "not all 0 or 1"):
        F.binary_cross_entropy_with_logits(logits, BITS * 3)
    with refused("floating point type for target", "one-hot"):
        F.cross_entropy(logits, BITS)
    with pytest.raises(RuntimeError, match="Long"):
        F.cross_entropy(logits, IDS.float())
    assert not heard


def test_a_shape_error_stays_and_nothing_is_announced(logits, heard):
    with pytest.raises(ValueError, match="batch_size"):
        F.cross_entropy(logits, IDS[:2])
    assert not heard


@needs("torch", ">=2.4")
@pytest.mark.parametrize("name", ["int32 ids", "half logits", "integer targets"])
def test_repair_under_compile(name, logits, heard):
    written, by_hand = REPAIRS[name]
    got, _ = compiled_graphs(written, logits, fullgraph=False)
    assert torch.equal(got, by_hand(logits)) and heard
