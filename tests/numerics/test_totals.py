"""A write that adds to a narrower total is the cast by hand, or keeps its error where the sum would be wrong."""

import pytest
import torch

from helpers import refused, stands

pytestmark = pytest.mark.current_stack
BF16 = torch.bfloat16
# Each adds rows of terms to the rows of a total that an index names.
WRITES = [
    lambda total, index, terms: total.index_add_(0, index, terms),
    lambda total, index, terms: torch.index_add(input=total, dim=-2, index=index.short(), source=terms),
    lambda total, index, terms: total.T.index_add_(1, index, terms.T).T,
    lambda total, index, terms: total.index_put_((index,), terms, accumulate=True),
    lambda total, index, terms: total.scatter_add_(0, index[:, None].expand_as(terms), terms),
    lambda total, index, terms: total.scatter_reduce(0, index[:, None].expand_as(terms), terms, "sum"),
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("width", [2, 300])
def test_a_count_is_right_or_keeps_its_error(write, width, device):
    total, index = torch.zeros(2, width, dtype=BF16, device=device), torch.arange(4000, device=device) % 2
    terms = torch.ones(4000, width, device=device)
    by_hand = write(total.clone(), index, terms.to(BF16))
    if (by_hand == 2000).all():  # Some kernels add in float32.
        assert torch.equal(write(total, index, terms), by_hand)
    else:
        with refused("", "create the total in float32"):
            write(total, index, terms)
        assert not total.any()


@pytest.mark.parametrize("write", WRITES)
def test_experts_outputs_are_the_cast_by_hand(write, device):
    got, want = (torch.zeros(64, 512, dtype=BF16, device=device) for _ in range(2))
    for _ in range(40):
        index, terms = torch.randperm(64, device=device)[:12], torch.randn(12, 512, device=device)
        terms[:, 0] *= 2000  # As in the outlier features of a language model.
        got, want = write(got, index, terms), write(want, index, terms.to(BF16))
    assert torch.equal(got, want)


def test_one_busy_cell_among_many(device):
    index = torch.cat([torch.arange(5000), torch.zeros(300).long()]).to(device)
    with refused("same scalar type", "round away"):
        torch.zeros(5000, dtype=BF16, device=device).index_add_(0, index, torch.ones(5300, device=device))


@pytest.mark.parametrize(
    ("dtype", "count", "wraps"), [(torch.uint8, 255, False), (torch.uint8, 300, True), (torch.int16, 300, False)]
)
def test_an_integer_total(dtype, count, wraps, device):
    total, hits = torch.zeros(1, dtype=dtype, device=device), torch.ones(count, dtype=torch.bool, device=device)
    if wraps:
        with refused("same scalar type", "wrap around"):
            total.index_add_(0, hits.long() - 1, hits)
    else:
        assert total.index_add_(0, hits.long() - 1, hits) == count


@pytest.mark.parametrize(
    "add",
    [
        lambda total, batch: total.addmm_(batch.T, batch),
        lambda total, batch: total.data.addmm_(mat2=batch, mat1=batch.T, alpha=0.5),
        lambda total, batch: total.index_add(0, torch.arange(4, device=total.device), batch[:4].abs()),
        lambda total, batch: total.index_add_(0, torch.arange(4, device=total.device), batch[:4]),
    ],
)
def test_a_total_that_grows_over_many_calls_stops_before_it_is_wrong(add, device):
    total, wanted, calls = torch.zeros(4, 4, dtype=BF16, device=device), torch.zeros(4, 4, device=device), 0
    with refused("", "round away"), torch.no_grad():
        for batch in torch.randn(5000, 8, 4, device=device):
            total, wanted, calls = add(total, batch), add(wanted, batch), calls + 1
    assert calls > 30 and (total - wanted).norm() < 0.025 * wanted.norm()


def test_an_average_that_never_moves_stops_at_its_16th_call(device):
    average, row, calls = torch.ones(2, 2, dtype=BF16, device=device), torch.full((1, 2), 1e-3, device=device), 0
    with refused("dtype", "round away"):
        for calls in range(1, 99):  # noqa: B007
            average.addmm_(row.T, row)
    assert calls == 16


def test_a_total_that_is_reset_at_each_step_and_adapters_that_are_merged_once(device):
    gradient, weights = torch.zeros(8, 8, dtype=BF16, device=device), torch.randn(40, 8, 8, device=device).to(BF16)
    for weight in weights:
        gradient.zero_()
        for batch in torch.randn(16, 4, 8, device=device):
            gradient.addmm_(batch.T, batch)
        want = weight.clone().addmm_(batch.T.to(BF16), (batch * 1e-5).to(BF16))
        assert torch.equal(weight.addmm_(batch.T, batch * 1e-5), want)


def test_a_wrong_index_is_not_hidden():
    with stands(RuntimeError, "same scalar type") as caught:
        torch.zeros(2, dtype=BF16).index_add_(0, torch.tensor([5]), torch.ones(1))
    assert "still fails" in caught.notes


def test_gradients_flow_through_the_write(device):
    terms, index = torch.randn(4, 2, device=device, requires_grad=True), torch.tensor([0, 1, 1, 0], device=device)
    total = torch.zeros(2, 2, dtype=BF16, device=device).index_add_(0, index, terms)
    assert torch.autograd.grad(total.sum(), terms)[0].eq(1).all()
