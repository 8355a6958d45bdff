import warnings

import pytest
import torch

from helpers import needs, refused, same, stands

WIDE = torch.linspace(-1, 1, 9).view(3, 3)
NARROW = WIDE.bfloat16()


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
        lambda a, b: torch.linalg.multi_dot([a, b, a]),
        lambda a, b: b.clone().addmm_(a, a),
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
            with stands(RuntimeError):
                WIDE @ other
        assert not notices

    @needs("torch", ">=2.4")
    @pytest.mark.parametrize("backend", ["eager", "aot_eager"])
    @pytest.mark.parametrize("product", [*PRODUCTS[:5], lambda a, b: torch.addmm(a[0], b, a)])
    def test_under_compile(self, product, backend):
        torch._dynamo.reset()
        same(torch.compile(product, backend=backend, fullgraph=True)(NARROW, WIDE), product(NARROW.float(), WIDE))

    def test_in_place_the_destination_decides(self, notices):
        same(NARROW.clone().addmm_(WIDE, WIDE), NARROW.clone().addmm_(NARROW, NARROW))
        assert "(loses precision)" in notices[0]

    def test_out_has_to_be_the_widest(self):
        same(torch.mm(NARROW, WIDE, out=torch.empty(3, 3)), NARROW.float() @ WIDE)
        with refused("dtype|scalar type", "out="):
            torch.mm(NARROW, WIDE, out=NARROW.clone())

    def test_inside_a_custom_backward(self):
        class Project(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.bfloat16())
            backward = staticmethod(lambda ctx, gradient: gradient @ WIDE)

        x = WIDE.clone().requires_grad_()
        same(torch.autograd.grad(Project.apply(x).sum(), x)[0], torch.ones(3, 3) @ WIDE)


BF16, SINGLE = torch.bfloat16, torch.float32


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
        assert "(exact)" in notices[0] and "torch_matmul at" in notices[0]

    def test_a_complex_layer_takes_real_input(self):
        layer, x = torch.nn.Linear(3, 3, dtype=torch.complex64), torch.randn(2, 3)
        same(layer(x), layer(x.to(torch.complex64)))

    def test_nothing_drops_an_imaginary_part(self):
        real, other = torch.ones(3, 3), torch.ones(3, 3, dtype=torch.complex64)
        with refused("dtype|scalar type", "cannot hold"):
            real.addmm_(other, other)
        with stands(RuntimeError):
            torch.nn.Linear(3, 3)(other)
