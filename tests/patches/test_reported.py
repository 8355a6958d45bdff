"""Faults from public reports: three that are repaired, and three whose advice has to work."""

import warnings

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from dtype_autofix.advice import lines, matching
from helpers import needs, passes, refused, run_code, stands

BF16, SINGLE = torch.bfloat16, torch.float32


def same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def advice_for(caught):
    return " ".join([caught.notes, *lines.advice_for(caught.value)])


@needs("torch", ">=2.10")
@pytest.mark.parametrize(
    ("tokens", "experts", "autocast", "used"),
    [(SINGLE, BF16, None, BF16), (BF16, SINGLE, None, SINGLE), (BF16, SINGLE, BF16, BF16), (SINGLE, BF16, BF16, BF16)],
)
def test_a_grouped_product(tokens, experts, autocast, used, notices):
    x, weights = torch.randn(8, 16).to(tokens).requires_grad_(), torch.randn(2, 16, 32).to(experts).requires_grad_()
    ends, gradient = torch.tensor([3, 8], dtype=torch.int32), torch.randn(8, 32).to(used)
    with torch.autocast("cpu", autocast, enabled=bool(autocast)):
        got = torch.nn.functional.grouped_mm(x, weights, offs=ends)
    want = torch.nn.functional.grouped_mm(x.to(used), weights.to(used), offs=ends)
    same(*([each, *torch.autograd.grad(each, (x, weights), gradient)] for each in (got, want)))
    assert len(notices) == 1 and "torch_layer_input" in notices[0]


class TestComplex:
    PRODUCTS = (
        lambda real, other: real @ other,
        lambda real, other: other.mv(real[0]),
        lambda real, other: torch.einsum("ij,jk", [real, other]),
        lambda real, other: torch.addmm(other, other, mat2=real),
        lambda real, other: torch.tensordot(real, other, 1),
    )

    @pytest.mark.parametrize("product", PRODUCTS)
    @pytest.mark.parametrize("dtype", [BF16, SINGLE, torch.float64])
    def test_a_real_operand_is_promoted_and_its_gradient_stays_real(self, product, dtype, notices):
        real, other = torch.randn(3, 3).to(dtype).requires_grad_(), torch.randn(3, 3, dtype=torch.complex64)
        wide = (real * other).dtype
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            results = product(real, other), product(real.to(wide), other.to(wide))
            same(*([each, *torch.autograd.grad(each.abs().sum(), real)] for each in results))
        assert "(exact)" in notices[0] and "torch_matmul" in notices[0]

    def test_a_complex_layer_takes_real_input(self):
        layer, x = torch.nn.Linear(3, 3, dtype=torch.complex64), torch.randn(2, 3)
        same(layer(x), layer(x.to(torch.complex64)))

    def test_nothing_drops_an_imaginary_part(self):
        real, other = torch.ones(3, 3), torch.ones(3, 3, dtype=torch.complex64)
        with refused("dtype|scalar type", "cannot hold"):
            real.addmm_(other, other)
        with stands(RuntimeError):
            torch.nn.Linear(3, 3)(other)


@pytest.mark.patch("torch_ml_dtypes")
class TestArraysFromJax:
    @pytest.fixture
    def array(self):
        import ml_dtypes

        return np.linspace(-3, 3, 12).reshape(3, 4).astype(ml_dtypes.bfloat16).T

    @pytest.mark.parametrize("convert", ["from_numpy", "as_tensor", "asarray", "tensor"])
    def test_it_has_the_same_bits_and_shares_memory_as_float32_does(self, convert, array, notices):
        wide = array.astype(np.float32)
        got, want = getattr(torch, convert)(array), getattr(torch, convert)(wide)
        same(got, want.to(BF16))
        got[0, 0] = want[0, 0] = 7
        assert float(array[0, 0]) == wide[0, 0] and len(notices) == 1

    def test_options_and_a_default_device(self, array):
        with torch.device("cpu"):
            got = torch.tensor(array, dtype=SINGLE, requires_grad=True)
            assert got.is_leaf and got.requires_grad and got.tolist() == torch.from_numpy(array).tolist()

    def test_a_loader_collates_rows(self, array):
        rows = next(iter(torch.utils.data.DataLoader(list(array), batch_size=4)))
        same(rows, torch.from_numpy(array.astype(np.float32)).to(BF16))
        same(torch.tensor(list(array[:, 0])), rows[:, 0])


def test_nothing_is_wrapped_without_ml_dtypes():
    code = """
        from dtype_autofix.core import gates
        version_of = gates.installed_version
        gates.installed_version = lambda library: None if library == "ml_dtypes" else version_of(library)
        import torch, types
        assert type(torch.from_numpy) is types.BuiltinFunctionType is not type(torch.matmul)
    """
    passes(run_code(code))


@needs("torch", ">=2.4")
def test_an_in_place_product_under_the_other_half():
    def adapted(dtype):
        x = torch.ones(2, 2, dtype=BF16)
        with torch.autocast("cpu", dtype):
            return (x @ x).addmm_(x @ x, x)

    with stands(RuntimeError) as caught:
        adapted(torch.float16)
    assert advice_for(caught).count("Fix by hand") == 1 and "dtype=torch.bfloat16" in caught.notes
    assert adapted(BF16).eq(6).all()


def test_the_advice_for_lerp_into_a_narrower_weight_changes_the_weight():
    w, z, weight = torch.ones(2, dtype=BF16), torch.zeros(2), 0.5
    with stands(RuntimeError) as caught:
        w.lerp_(z, weight)
    pasted = matching.find(f'File "a.py", line 1, in f\n  w.lerp_(z, weight)\nRuntimeError: {caught.value}')[0].by_hand
    for advice in advice_for(caught), pasted:
        assert "w.copy_(w.float().lerp(z, weight))" in advice and "narrower operand up" not in advice
    assert w.copy_(w.float().lerp(z, weight)).tolist() == [0.5, 0.5]


@needs("torch", ">=2.1,<2.5")
def test_a_plain_checkpoint_after_a_forward_without_gradients():
    def backward(**options):
        layer, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)), torch.ones(4, 8)
        with torch.autocast("cpu", BF16, **options):
            torch.no_grad()(layer)(x)
            result = checkpoint(layer, x.requires_grad_(), use_reentrant=False)
        result.sum().backward()

    with stands(RuntimeError, "different metadata") as caught:
        backward()
    assert "cache_enabled=False" in advice_for(caught)
    backward(cache_enabled=False)


@needs("torch", ">=2.1")
def test_a_checkpoint_that_differs_without_autocast_gets_no_advice():
    sizes = iter([2, 3])
    result = checkpoint(
        lambda x: x[: next(sizes)].exp(), torch.ones(4, dtype=BF16).requires_grad_(), use_reentrant=False
    )
    with stands(RuntimeError, "different metadata") as caught:
        result.sum().backward()
    assert not lines.advice_for(caught.value)
