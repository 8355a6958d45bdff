"""The casting rules against float64, on seeded random values."""

import pytest
import torch
import torch.nn.functional as F

from dtype_autofix.intercept.calls import Decline
from dtype_autofix.numerics import casting
from helpers import needs, stands

pytestmark = needs("torch", ">=2.4")
hypothesis = pytest.importorskip("hypothesis")
given, st = hypothesis.given, pytest.importorskip("hypothesis.strategies")
seeded = hypothesis.settings(derandomize=True, deadline=None, database=None, max_examples=150)
dtypes, seeds = st.sampled_from(casting.FLOATS), st.integers(0, 2**31)


def normal(seed, *shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def rounding(*dtypes):
    return max(torch.finfo(dtype).eps for dtype in dtypes)


@seeded
# Some compiled extensions turn subnormals off for the whole process.
@given(st.lists(st.floats(allow_subnormal=False), max_size=6), dtypes, dtypes)
def test_a_cast_is_refused_or_saturated_exactly_when_it_would_make_inf(values, source, target):
    tensor = torch.tensor(values, dtype=torch.float64).to(source)
    overflows = tensor.to(target).isinf() & tensor.isfinite()
    if (source, target) == (torch.float32, torch.bfloat16):
        want = torch.where(overflows, tensor.sign() * torch.finfo(target).max, tensor).to(target)
        for each in tensor, tensor.clone().requires_grad_():
            torch.testing.assert_close(casting.to(target)(each), want, rtol=0, atol=0, equal_nan=True)
    elif overflows.any():
        with pytest.raises(Decline):
            casting.to(target)(tensor)
    else:
        result = casting.to(target)(tensor)
        exact = not casting.loses_precision(source, target)
        tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": rounding(target), "atol": torch.finfo(target).tiny}
        torch.testing.assert_close(result.double(), tensor.double(), equal_nan=True, **tolerance)


@pytest.mark.parametrize("source", casting.FLOATS)
@pytest.mark.parametrize("target", casting.FLOATS)
def test_a_cast_is_called_lossy_exactly_when_some_value_changes(source, target):
    values = torch.cat([normal(0, 99), torch.tensor([torch.finfo(source).max], dtype=torch.float64)]).to(source)
    assert casting.repair_of("", source, target).lossy != torch.equal(values.to(target).double(), values.double())


@seeded
@given(seeds, dtypes, dtypes, st.integers(-3, 7))
def test_a_linear_layer_is_right_or_raises(seed, input_dtype, weight_dtype, exponent):
    layer = torch.nn.Linear(8, 4, bias=False, dtype=weight_dtype)
    layer.weight.data = (normal(seed, 4, 8) / 16).to(weight_dtype)
    x = (normal(seed + 1, 3, 8) * 10**exponent).clamp(torch.finfo(input_dtype).min, torch.finfo(input_dtype).max)
    x, weight = x.to(input_dtype), layer.weight.double()
    if x.to(weight_dtype).isinf().any():
        with stands(RuntimeError, match="dtype"):
            layer(x)
    else:
        bound = 8 * rounding(weight_dtype) * (x.double().abs() @ weight.abs().T) + 1e-6
        assert ((layer(x) - x.double() @ weight.T).abs() <= bound).all()


@seeded
@given(seeds, dtypes, st.sampled_from([*casting.FLOATS, *casting.INTEGERS]), st.integers(1, 70))
def test_attention_with_any_mask(seed, dtype, mask_dtype, length):
    query, key, value = normal(seed, 3, 1, 2, length, 8).to(dtype)
    keep = (normal(seed + 1, length, length) > 0) | torch.eye(length, dtype=torch.bool)
    mask = keep.to(mask_dtype)
    if mask_dtype.is_floating_point:
        mask = torch.zeros_like(mask).masked_fill(~keep, torch.finfo(mask_dtype).min)
    want = (query.double() @ key.double().mT / 8**0.5).masked_fill(~keep, -torch.inf).softmax(-1) @ value.double()
    got = F.scaled_dot_product_attention(query, key, value, mask)
    torch.testing.assert_close(got.double(), want, rtol=0, atol=32 * rounding(dtype))


@seeded
@given(seeds, dtypes, dtypes, st.sampled_from(casting.INTEGERS))
def test_cross_entropy_with_any_labels_and_weights(seed, dtype, weight_dtype, label_dtype):
    logits, weight = normal(seed, 6, 4).to(dtype), (normal(seed + 1, 4).abs() + 0.1).to(weight_dtype)
    labels = normal(seed + 2, 6, 4).argmax(1)
    got = F.cross_entropy(logits, labels.to(label_dtype), weight)
    want = F.cross_entropy(logits.double(), labels, weight.double())
    torch.testing.assert_close(got.double(), want, rtol=8 * rounding(got.dtype), atol=0)
