"""Tensor operators, each beside the call corrected by hand. tools/refusals.py goes through all of them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import ROOT, needs, passes, refused, run, run_code, stands, toy_llama

WIDE = torch.linspace(-1, 1, 9).view(3, 3)
NARROW, INDEX, MASK = WIDE.bfloat16(), torch.tensor([2, 0, 1]), WIDE > 0


def same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


class TestNumpy:
    def test_every_way_into_numpy_is_exact(self, notices):
        for array in NARROW.numpy(), np.asarray(NARROW), np.stack(list(NARROW)), nn.Parameter(NARROW).numpy(force=True):
            assert array.dtype == np.float32 and array.tolist() == NARROW.tolist()
        assert notices

    def test_a_write_raises_instead_of_vanishing(self):
        for array in NARROW.numpy(), np.asarray(NARROW):
            with stands(ValueError, match="read-only"):
                array[0] = 1
        assert np.array(NARROW).flags.writeable  # A copy that was asked for.

    def test_other_dtypes_still_share_memory(self, notices):
        tensor = torch.zeros(2)
        tensor.numpy()[0] = 1
        assert tensor[0] == 1 and not notices

    def test_a_tensor_that_needs_a_gradient_keeps_its_error(self):
        with stands(RuntimeError, match="requires grad"):
            nn.Parameter(NARROW).numpy()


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


class TestMasks:
    @needs("torch", ">=2.4")
    def test_integer_masks(self, notices):
        same(WIDE.masked_fill(MASK.long(), 5), WIDE.masked_fill(MASK, 5))
        assert "the positions that hold 1" in notices[0]
        same(torch.where(MASK.int(), WIDE, 0), torch.where(MASK, WIDE, 0))
        with refused("boolean masks", "other than 0 and 1"):
            WIDE.masked_fill(~MASK.long(), 5)


class TestFill:
    @pytest.mark.parametrize("value", [-1e9, np.finfo(np.float32).min])
    def test_a_diagonal(self, value):
        same(torch.ones(2, 2).half().fill_diagonal_(value), torch.ones(2, 2).half().fill_diagonal_(-65504))

    FILLS = (
        lambda x, value: x.masked_fill(MASK, value),
        lambda x, value: x.masked_fill_(MASK.long(), value=value),
        lambda x, value: x.masked_fill(MASK, torch.tensor(value)),
        lambda x, value: torch.full_like(x, value),
        lambda x, value: torch.full((2,), value, dtype=x.dtype),
        lambda x, value: x.new_full((2,), value),
        lambda x, value: x.fill_(value),
        lambda x, value: x.clamp(min=value) + F.pad(x, (1, -1), value=value),
    )

    @pytest.mark.parametrize("fill", FILLS)
    @pytest.mark.parametrize(("dtype", "value"), [(torch.float16, -1e9), (torch.bfloat16, torch.finfo().min)])
    def test_the_minimum_is_written(self, fill, dtype, value, notices):
        same(fill(WIDE.to(dtype), value), fill(WIDE.to(dtype), torch.finfo(dtype).min))
        assert any("loses precision" in line for line in notices)

    def test_a_positive_value_keeps_its_error(self):
        with refused("overflow", "positive"):
            WIDE.half().masked_fill(MASK, 1e9)
        with refused("overflow", "positive"):
            F.pad(WIDE.half(), (1, 1), value=1e9)

    def test_a_line_that_was_repaired_keeps_a_later_value_that_fits(self):
        assert [WIDE.half().fill_(value)[0, 0] for value in (-1e9, -1e9, -3.0, -torch.inf)] == [
            -65504,
            -65504,
            -3,
            -torch.inf,
        ]


class TestAverages:
    def test_a_wider_average_takes_narrower_weights(self):
        same(WIDE.clone().lerp_(NARROW, 0.1), WIDE.clone().lerp_(NARROW.float(), 0.1))
        same(NARROW.lerp(WIDE, 0.1), NARROW.float().lerp(WIDE, 0.1))

    @pytest.mark.parametrize("weights", [WIDE, WIDE.half()])
    def test_a_narrower_average_keeps_its_error(self, weights):
        with refused("dtype", "w.copy_(w.float().lerp(z, weight))"):
            NARROW.clone().lerp_(weights, 0.001)

    @pytest.mark.parametrize("weight", [0.25, [WIDE.abs()] * 4])
    def test_each_tensor_of_a_list_is_updated_once(self, weight):
        ends = [WIDE * 3, NARROW * 3, WIDE * 5, NARROW * 5]
        got, want = ([WIDE.clone() for _ in ends] for _ in range(2))
        out_of_place = torch._foreach_lerp(got, ends, weight)
        for _ in range(2):
            torch._foreach_lerp_(got, ends, weight)
            torch._foreach_lerp_(want, [end.float() for end in ends], weight)
            same(got, want)
        same(out_of_place, torch._foreach_lerp([WIDE] * 4, [end.float() for end in ends], weight))

    def test_a_wrong_shape_earlier_in_the_list_is_not_skipped(self):
        with stands(RuntimeError):
            torch._foreach_lerp_([WIDE.clone(), WIDE.clone()], [torch.ones(5), NARROW], 0.5)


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
        assert got.dtype is (dtype if comes_back else torch.float32) and "torch_half_kernels" in notices[0]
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


UNSIGNED = [
    pytest.param(getattr(torch, name, None), marks=needs("torch", ">=2.3"), id=name) for name in ("uint16", "uint32")
]


class TestIds:
    @pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, *UNSIGNED])
    @pytest.mark.parametrize(
        "use",
        [
            lambda ids, table: F.embedding(ids, table),
            lambda ids, table: F.embedding(ids, table.clone(), max_norm=1.0),
            lambda ids, table: F.embedding_bag(ids, table),  # Its offsets pass 255.
            lambda ids, table: F.embedding_bag(ids[0], table, torch.zeros(1, dtype=ids.dtype)),
            lambda ids, table: F.one_hot(ids),
            lambda ids, table: table.gather(0, ids[:, :3]),
            lambda ids, table: torch.zeros(5, 100).scatter_(1, ids, 1.0),
            lambda ids, table: table.index_add(0, ids[0], table[:90]),
            lambda ids, table: F.cross_entropy(table.T[None].expand(5, 3, 100).mT, ids[:, :3]),
        ],
    )
    def test_ids_are_widened(self, use, dtype, notices):
        ids, table = torch.randint(100, (5, 90)), torch.randn(100, 3)
        same(use(ids.to(dtype), table), use(ids, table))
        assert "(exact)" in notices[0]

    @pytest.mark.parametrize("dtype", UNSIGNED)
    def test_a_language_model_with_its_ids_as_labels(self, dtype):
        model, ids = toy_llama(), torch.randint(64, (2, 8))
        same(model(ids.to(dtype), labels=ids.to(dtype)).loss, model(ids, labels=ids).loss)

    @pytest.mark.parametrize("dtype", UNSIGNED)
    @pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True, "repetition_penalty": 1.3}])
    def test_generating_from_an_unsigned_prompt(self, dtype, options, notices):
        model, ids = toy_llama(pad_token_id=0).eval(), torch.randint(3, 64, (2, 6))

        def generate(*args, **kwargs):
            torch.manual_seed(0)
            return model.generate(*args, **kwargs, max_new_tokens=6, **options)

        want = generate(ids)
        assert not notices
        same(generate(ids.to(dtype)), want)
        same(generate(input_ids=ids.to(dtype)), want)
        assert "the prompt's ids" in notices[0] and "generate(ids.to(dtype).long())" in notices[0]

    @needs("torch", ">=2.3")
    def test_a_loop_of_ones_own_joins_an_unsigned_prompt_with_its_tokens(self):
        code = """
            import torch
            table = torch.nn.Embedding(9, 9)
            def extend(ids):
                token = table(ids)[:, -1].argmax(-1, keepdim=True)
                return torch.cat((ids, token), dim=1)
            want = extend(prompt := torch.tensor([[1, 2], [3, 4]]))
            for _ in range(2):
                torch.testing.assert_close(extend(prompt.to(torch.uint16)), want)
            torch.testing.assert_close(torch.compile(extend, backend="aot_eager", fullgraph=True)(prompt), want)
            assert torch.cat([prompt.to(torch.uint16)] * 2).dtype is torch.uint16
        """
        assert passes(run_code(code)).stderr.count("torch_narrow_ids at") >= 2
        assert "'indices' to have one of" in run_code(code, DTYPE_AUTOFIX="off").stderr
        with stands(RuntimeError, "Promotion"):
            torch.cat([INDEX.to(torch.uint16), INDEX.short()])

    @needs("torch", ">=2.3")
    def test_a_prompt_that_is_too_narrow_for_its_vocabulary_keeps_its_error(self):
        prompt = torch.tensor([[1, 2]]).to(torch.uint16)
        with stands(RuntimeError, "indices|UInt16") as caught:
            toy_llama(vocab_size=2**16 + 1).generate(prompt, max_new_tokens=1, pad_token_id=0)
        assert "wrapped around" in caught.notes
        with refused("Promotion", "wrapped around"):
            torch.cat([torch.tensor([[128000]]), prompt], 1)

    @needs("torch", ">=2.3")
    def test_labels_that_were_padded_with_minus_100(self):
        labels, logits = torch.tensor([3, 7, -100]), torch.randn(3, 65536)
        same(F.cross_entropy(logits[:, :9], labels.to(torch.uint16)), F.cross_entropy(logits[:, :9], labels))
        with refused("Long", "wraps around"):
            F.cross_entropy(logits, labels.to(torch.uint16))


class TestClamp:
    def test_a_bound_from_numpy(self):
        assert torch.arange(4).clamp_(0, np.float32(2)).tolist() == [0, 1, 2, 2]

    @pytest.mark.parametrize("bound", [19.0, torch.tensor(19.0), torch.tensor([19.0, 19, 19]).bfloat16()])
    def test_a_whole_number(self, bound):
        cells = torch.tensor([3, 20, -1])
        assert cells.clamp_(max=bound) is cells and cells.clamp_(0.0, torch.inf).tolist() == [3, 19, 0]

    @pytest.mark.parametrize("bound", [18.5, torch.tensor(18.5), torch.nan, -1.0, torch.tensor(300.0)])
    def test_any_other_bound_keeps_its_error(self, bound):
        cells = torch.tensor([3, 20], dtype=torch.uint8)
        with refused("can't be cast", "whole number"):
            cells.clamp_(max=bound)
        assert cells.tolist() == [3, 20]


def test_the_patch_for_layers_turns_off_gpt2s_conv1d():
    code = "import torch; from transformers.pytorch_utils import Conv1D; Conv1D(2, 2)(torch.ones(2).double())"
    assert "turned off by" in run_code(code, DTYPE_AUTOFIX_DISABLE="torch_layer_input").stderr


@needs("torch", ">=2.4")
@pytest.mark.parametrize("disabled", ["", "torch_half_kernels"])
def test_a_sample_of_torchs_own_refusals(disabled):
    """The second run shows that the check can fail."""
    done = run(ROOT / "tools/refusals.py", "--sample", 12 if disabled else 110, DTYPE_AUTOFIX_DISABLE=disabled)
    assert done.returncode == bool(disabled) and "layers:" in done.stdout, done.stdout + done.stderr
