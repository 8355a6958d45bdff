"""The opt-in patches. These run under DTYPE_AUTOFIX=all."""

import numpy as np
import pytest
import torch
from torch import nn

from helpers import compiled_graphs, needs, refused

WIDE = torch.linspace(-1, 1, 9).view(3, 3)
NARROW, INDEX, MASK = WIDE.bfloat16(), torch.tensor([2, 0, 1]), WIDE > 0


def same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.patch("torch_numpy_bf16")
class TestNumpy:
    def test_every_way_into_numpy_is_exact(self, notices):
        for array in NARROW.numpy(), np.asarray(NARROW), np.stack(list(NARROW)), nn.Parameter(NARROW).numpy(force=True):
            assert array.dtype == np.float32 and array.tolist() == NARROW.tolist()
        assert notices

    def test_a_write_raises_instead_of_vanishing(self):
        for array in NARROW.numpy(), np.asarray(NARROW):
            with pytest.raises(ValueError, match="read-only"):
                array[0] = 1
        assert np.array(NARROW).flags.writeable  # A copy that was asked for.

    def test_other_dtypes_still_share_memory(self, notices):
        tensor = torch.zeros(2)
        tensor.numpy()[0] = 1
        assert tensor[0] == 1 and not notices

    def test_a_tensor_that_needs_a_gradient_keeps_its_error(self):
        with pytest.raises(RuntimeError, match="requires grad"):
            nn.Parameter(NARROW).numpy()


@pytest.mark.patch("torch_matmul")
class TestMatmul:
    PRODUCTS = (
        lambda a, b: a @ b,
        lambda a, b: b[0] @ a,
        lambda a, b: torch.matmul(input=a, other=b),
        lambda a, b: a[None].bmm(b[None]),
        lambda a, b: torch.addmm(b, a, b, alpha=2),
        lambda a, b: torch.einsum("ij,jk->ik", a, b),
        lambda a, b: torch.einsum("ij,jk->ik", [a, b]),
        lambda a, b: torch.tensordot(a, b, ([1], [0])),
    )

    @pytest.mark.parametrize("product", PRODUCTS)
    def test_result_and_gradient(self, product, notices):
        a = NARROW.clone().requires_grad_()
        got, want = product(a, WIDE), product(a.float(), WIDE)
        same(got, want)
        same(*(torch.autograd.grad(result.sum(), a) for result in (got, want)))
        assert len(notices) == 1

    def test_errors_that_stand(self, notices):
        with refused("dtype|scalar type", "neither is the wider"):
            NARROW @ WIDE.half()
        for other in WIDE.to(torch.int8), torch.ones(2, 2):
            with pytest.raises(RuntimeError):
                WIDE @ other
        assert not notices

    @needs("torch", ">=2.4")
    def test_under_compile(self):
        same(compiled_graphs(torch.compiler.allow_in_graph(lambda a, b: a @ b), NARROW, WIDE)[0], NARROW.float() @ WIDE)


@pytest.mark.patch("torch_index_write")
class TestIndexWrite:
    WRITES = (
        lambda x, source: x.__setitem__(INDEX, source) or x,
        lambda x, source: x.index_put((INDEX,), source, accumulate=True),
        lambda x, source: x.masked_scatter(MASK, source),
        lambda x, source: x.masked_scatter_(MASK.long(), source),
        lambda x, source: x.index_add_(0, INDEX, source=source),
        lambda x, source: torch.index_copy(x, 0, INDEX, source),
        lambda x, source: x.scatter_add_(0, INDEX.expand(3, 3), source),
    )

    @pytest.mark.parametrize("write", WRITES)
    def test_the_write_happens_once(self, write):
        same(write(NARROW.clone(), WIDE * 3), write(NARROW.clone(), (WIDE * 3).bfloat16()))

    def test_errors_that_stand_write_nothing(self, notices):
        ids, half = torch.zeros(3, 3, dtype=torch.int64), torch.zeros(3, 3).half()
        with refused("dtypes match", "fractions"):
            ids[INDEX] = WIDE
        with refused("dtypes match", "inf"):
            half[INDEX] = WIDE * 1e6
        assert not ids.any() and not half.any() and not notices


@pytest.mark.patch("torch_mask_arithmetic")
class TestMasks:
    def test_one_minus_a_mask(self):
        same(1 - MASK, ~MASK)
        same((1.0 - MASK) * -9, (1.0 - MASK.float()) * -9)
        same(1 - MASK.long(), (~MASK).long())
        with pytest.raises(RuntimeError, match="Subtraction"):
            2 - MASK

    @needs("torch", ">=2.4")
    def test_integer_masks(self):
        same(WIDE.masked_fill(MASK.long(), 5), WIDE.masked_fill(MASK, 5))
        same(torch.where(MASK.int(), WIDE, 0), torch.where(MASK, WIDE, 0))
        with refused("boolean masks", "other than 0 and 1"):
            WIDE.masked_fill(~MASK.long(), 5)


@pytest.mark.patch("torch_fill_overflow")
class TestFill:
    FILLS = (
        lambda x, value: x.masked_fill(MASK, value),
        lambda x, value: x.masked_fill_(MASK.long(), value=value),
        lambda x, value: x.masked_fill(MASK, torch.tensor(value)),
        lambda x, value: torch.full_like(x, value),
        lambda x, value: torch.full((2,), value, dtype=x.dtype),
        lambda x, value: x.new_full((2,), value),
        lambda x, value: x.fill_(value),
    )

    @pytest.mark.parametrize("fill", FILLS)
    @pytest.mark.parametrize(("dtype", "value"), [(torch.float16, -1e9), (torch.bfloat16, torch.finfo().min)])
    def test_the_minimum_is_written(self, fill, dtype, value, notices):
        same(fill(WIDE.to(dtype), value), fill(WIDE.to(dtype), torch.finfo(dtype).min))
        assert any("loses precision" in line for line in notices)

    def test_a_positive_value_keeps_its_error(self):
        with refused("overflow", "positive"):
            WIDE.half().masked_fill(MASK, 1e9)


@pytest.mark.patch("torch_fp16_master_weights")
def test_master_weights_replace_the_warning(notices):
    weight = nn.Parameter(torch.ones(2).half())
    weight.grad = torch.full_like(weight, 1e-4)
    torch.optim.Adam([weight]).step()
    torch.testing.assert_close(weight.detach(), torch.full((2,), 0.999))
    assert len(notices) == 1 and "torch_fp16_master_weights at" in notices[0]
