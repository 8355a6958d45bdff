import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import compiled_graphs, needs, refused, stands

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
    "bool multi-label targets": (
        lambda x: F.multilabel_soft_margin_loss(x, BITS.bool()),
        lambda x: F.multilabel_soft_margin_loss(x, BITS.float()),
    ),
    "one-hot rows in kl_div": (
        lambda x: F.kl_div(x, F.one_hot(IDS), reduction="sum"),
        lambda x: F.kl_div(x, F.one_hot(IDS).float(), reduction="sum"),
    ),
}


@pytest.mark.parametrize("name", REPAIRS)
def test_value_and_gradient_are_those_of_the_cast_by_hand(name, logits, notices):
    got, want = (loss(logits) for loss in REPAIRS[name])
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert torch.equal(*(torch.autograd.grad(loss, logits)[0] for loss in (got, want)))
    assert len(notices) == 1 and __file__ in notices[0]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("mse_loss", marks=needs("torch", "<2.12")),
        pytest.param("huber_loss", marks=needs("torch", "<2.16")),
    ],
)
@pytest.mark.parametrize("target", [BITS.double() / 3, BITS], ids=["float64", "int64"])
def test_a_loss_that_fails_only_in_backward_keeps_its_value_and_is_announced_there(name, target, logits, notices):
    loss = getattr(F, name)(logits, target)
    torch.testing.assert_close(loss.detach(), getattr(torch.ops.aten, name)(logits.detach(), target), rtol=0, atol=0)
    assert not notices
    wider = torch.promote_types(logits.dtype, target.dtype)
    by_hand = getattr(F, name)(logits.to(wider), target.to(wider))
    assert torch.equal(*(torch.autograd.grad(each, logits)[0] for each in (loss, by_hand)))
    assert len(notices) == 1 and __file__ in notices[0]


@needs("torch", "<2.16")
@pytest.mark.parametrize(("value", "remark"), [(2**24, "(exact)"), (2**24 + 1, "(loses precision)")])
def test_integers_are_called_exact_only_where_float32_holds_them(value, remark, notices):
    F.huber_loss(torch.zeros(1, requires_grad=True), torch.tensor([value])).backward()
    assert remark in notices[0]


def test_labels_without_a_single_reading_keep_the_error(logits, notices):
    with refused("can't be cast", "not all 0 or 1"):
        F.binary_cross_entropy_with_logits(logits, BITS * 3)
    with refused("floating point type for target", "one-hot"):
        F.cross_entropy(logits, BITS)
    for ids in IDS[:, None], BITS * 2:
        with refused("Integral", "class ids"):
            F.kl_div(logits, ids, reduction="sum")
    with stands(RuntimeError, match="Long"):
        F.cross_entropy(logits, IDS.float())
    assert not notices


def test_a_shape_error_stays_and_nothing_is_announced(logits, notices):
    with stands(ValueError, match="batch_size"):
        F.cross_entropy(logits, IDS[:2])
    assert not notices


@needs("torch", ">=2.4")
@pytest.mark.parametrize("name", ["int32 ids", "half logits", "integer targets"])
def test_repair_under_compile(name, logits, notices):
    written, by_hand = REPAIRS[name]
    got, _ = compiled_graphs(written, logits, fullgraph=False)
    assert torch.equal(got, by_hand(logits)) and notices
