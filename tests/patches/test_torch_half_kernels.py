import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import needs, same

WIDE = torch.linspace(-1, 1, 9).view(3, 3)
NARROW = WIDE.bfloat16()


class TestHalfKernels:
    @pytest.mark.parametrize("kind", [torch.distributions.Beta, torch.distributions.Gamma])
    def test_sampling(self, kind):
        def draw(shapes):
            torch.manual_seed(0)
            return kind(shapes, shapes).sample()

        same(draw(torch.ones(4).bfloat16()), draw(torch.ones(4)))

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    @pytest.mark.parametrize(
        ("operator", "comes_back"),
        [
            (lambda x: torch.linalg.svd(x).S, False),
            (lambda x: torch.fft.rfft(x * 6e4).real, False),
            (lambda x: torch.cdist(x, x * 2), False),
            (lambda x: x.quantile(0.3), False),
            (lambda x: torch.view_as_complex(x[:, :2].bfloat16().contiguous()).abs(), False),
            (lambda x: F.interpolate(x[None, None], 2, mode="bicubic", antialias=True), True),
            (lambda x: F.avg_pool3d(x[None, None], 1), True),
        ],
    )
    def test_dtype_value_and_gradient(self, operator, comes_back, dtype, notices):
        x = (WIDE + torch.eye(3)).mul(0.5).to(dtype).requires_grad_()
        got, want = operator(x), operator(x.float())
        assert got.dtype is (dtype if comes_back else torch.float32) and "torch_half_kernels at" in notices[0]
        torch.testing.assert_close(got.to(dtype), want.to(dtype), rtol=0.01, atol=0.01)
        torch.testing.assert_close(
            *(torch.autograd.grad(each.mean() / 8, x) for each in (got, want)), rtol=0.02, atol=0.02
        )

    def test_indices_keep_their_dtype(self):
        factors, pivots = torch.linalg.lu_factor(NARROW + torch.eye(3).bfloat16())
        assert (factors.dtype, pivots.dtype) == (torch.float32, torch.int32)

    @needs("torch", "<2.2")
    def test_float16_layers_on_an_old_cpu(self, notices):
        def run(dtype):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Dropout(), nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU(True)).half().to(dtype)
            return [model(WIDE.half().to(dtype)).half(), model[2].running_mean.half(), torch.rand(1)]

        torch.testing.assert_close(run(torch.float16), run(torch.float32), rtol=0.01, atol=0.01)
        assert "far faster" in notices[0]


@pytest.mark.patch("torch_half_kernels")
class TestSparseProducts:
    DENSE = torch.tensor([[0, 1.5, 0], [2.25, 0, 3]])

    @pytest.mark.parametrize("product", [torch.sparse.mm, torch.mm, torch.spmm, lambda a, b: a @ b])
    def test_halves_come_back_as_halves(self, product, notices):
        states = torch.linspace(0, 1, 6).view(3, 2).bfloat16().requires_grad_()
        got = product(self.DENSE.bfloat16().to_sparse_csr(), states)
        same(got, (self.DENSE @ states.float()).bfloat16())
        same(torch.autograd.grad(got.sum(), states)[0], self.DENSE.sum(0)[:, None].expand(3, 2).bfloat16())
        assert "sparse product" in notices[0]

    @pytest.mark.parametrize("product", [torch.sparse.mm, torch.mm])
    def test_under_autocast_the_fix_turns_it_off(self, product, notices):
        states = torch.linspace(0, 1, 6).view(3, 2)
        with torch.autocast("cpu", torch.bfloat16):
            got = product(self.DENSE.to_sparse_csr(), states)
            assert torch.mm(states.T, states).dtype is torch.bfloat16
        same(got, product(self.DENSE.to_sparse_csr(), states))
        assert "torch.autocast('cpu', enabled=False)" in notices[0]


@needs("torch", "<2.1")
@pytest.mark.patch("torch_half_kernels")
class TestConstructors:
    def test_the_result_is_rounded_from_float32(self, notices):
        same(torch.eye(2, 3, dtype=torch.bfloat16), torch.eye(2, 3).bfloat16())
        same(torch.hann_window(8, dtype=torch.float16), torch.hann_window(8).half())
        same(torch.logspace(0, 2, 5, dtype=torch.float16), torch.logspace(0, 2, 5).half())
        assert torch.eye(2, dtype=torch.bfloat16, requires_grad=True).is_leaf
        assert "dtype=torch.float32" in notices[0]

    def test_a_default_device_still_applies(self):
        with torch.device("meta"):
            assert torch.eye(2).is_meta and torch.hann_window(4).is_meta

    def test_a_weight_is_initialized_in_place(self):
        weight = torch.nn.init.eye_(torch.nn.Linear(3, 2).bfloat16().weight)
        assert weight.requires_grad and np.array_equal(weight.detach().float(), np.eye(2, 3))
