import math

import pytest
import torch
import torch.nn.functional as F

from helpers import needs, refused, run_code, stands

attend = F.scaled_dot_product_attention
KEEP = torch.ones(64, 64, dtype=torch.bool).tril()
PADDED = KEEP & (torch.arange(64) >= 3)
TORCH_DTYPE_ERROR = "attn_mask dtype"


def operands(dtype=torch.bfloat16, length=64):
    torch.manual_seed(0)
    return [torch.randn(1, 2, length, 16).to(dtype).requires_grad_() for _ in range(3)]


def additive(keep, dtype, hidden=None):
    return torch.zeros_like(keep, dtype=dtype).masked_fill(~keep, hidden or torch.finfo(dtype).min)


@pytest.mark.parametrize(
    "mask",
    [
        PADDED.long(),
        PADDED.to(torch.uint8),
        (PADDED.int() - 1) * 10**9,
        additive(PADDED, torch.float16),
        additive(PADDED, torch.float64),
        additive(PADDED, torch.float64, -math.inf),
    ],
    ids=["int64", "uint8", "additive int32", "float16", "float64", "float64 -inf"],
)
def test_left_padding_gives_the_right_rows_and_finite_gradients(mask, notices):
    qkv, before = operands(), mask.clone()
    got, want = attend(*qkv, mask), attend(*qkv, additive(PADDED, torch.bfloat16))
    assert got.isfinite().all() and torch.equal(got[:, :, 3:], want[:, :, 3:])
    for ours, theirs in zip(*(torch.autograd.grad(out[:, :, 3:].sum(), qkv) for out in (got, want))):
        assert torch.equal(ours, theirs)
    assert torch.equal(mask, before) and len(notices) == 1


def test_a_learned_bias_keeps_its_gradient(notices):
    qkv, bias = operands(torch.float32), torch.randn(64, 64, dtype=torch.float64, requires_grad=True)
    got, want = (torch.autograd.grad(attend(*qkv, mask).sum(), bias)[0] for mask in (bias, bias.float()))
    assert torch.equal(got, want) and "loses precision" in notices[0]


ONES = KEEP.long()


@pytest.mark.parametrize("mask", [ONES * 0, ONES * 2, ONES * 2 - 1, ~ONES, ONES - 1, ~(ONES * 0), ~ONES * 10000])
def test_a_doubtful_integer_mask_keeps_its_error(mask, notices):
    with refused(TORCH_DTYPE_ERROR, "neither 0 and 1"):
        attend(*operands(), mask)
    assert not notices


def test_a_bias_that_would_become_inf_keeps_its_error():
    with refused(TORCH_DTYPE_ERROR, "inf"):
        attend(*operands(torch.float32), torch.full((64, 64), 1e300, dtype=torch.float64))


@needs("torch", ">=2.4")
@pytest.mark.parametrize("length", [2, 6, 8, 17, 64, 200])
def test_float64_queries_are_right_and_announced_only_where_torch_is_wrong(length, notices):
    qkv, mask = operands(torch.float64, length), torch.randn(length, length)
    want, stock = attend(*qkv, mask.double()), torch.ops.aten.scaled_dot_product_attention(*qkv, mask)
    assert torch.equal(attend(*qkv, mask), want)
    assert bool(notices) != torch.equal(stock, want)


@needs("torch", ">=2.4")
def test_autocast_is_left_its_own_work(notices):
    query, key, value = operands(torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        want = attend(query, key.bfloat16(), value, additive(KEEP, torch.float16))
        assert not notices
        assert torch.equal(attend(query, key, value, KEEP.long()), want)


def test_keyword_arguments():
    query, key, value = operands()
    got = attend(value=value.float(), key=key, query=query, attn_mask=KEEP.long())
    assert torch.equal(got, attend(query, key, value, KEEP))


@needs("torch", ">=2.4")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_reads_each_integer_mask_as_it_runs(backend, notices):
    torch._dynamo.reset()
    qkv = [operand.detach() for operand in operands(torch.float32)]
    compiled = torch.compile(lambda mask: attend(*qkv, mask), fullgraph=True, backend=backend)
    for mask in KEEP.long(), (KEEP.long() - 1) * 10000:
        torch.testing.assert_close(compiled(mask), attend(*qkv, KEEP))
    assert notices
    with stands(RuntimeError, match=TORCH_DTYPE_ERROR):
        compiled(KEEP.long() * 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("off", "fails", "works"),
    [("torch_sdpa_mask", "q, q, q, m", "q, q.float(), q"), ("torch_sdpa_qkv", "q, q.float(), q", "q, q, q, m")],
)
def test_each_patch_turns_off_alone(off, fails, works):
    code = f"""
        import torch
        q, m = torch.ones(1, 1, 2, 4).bfloat16(), torch.ones(2, 2).long()
        assert torch.equal(torch.nn.functional.scaled_dot_product_attention({works}), q)
        torch.nn.functional.scaled_dot_product_attention({fails})
    """
    assert f"{off} repairs this, but is turned off" in run_code(code, DTYPE_AUTOFIX_DISABLE=off).stderr


@pytest.mark.parametrize(("hidden", "remark"), [(0, "(exact)"), (-256, "(exact)"), (-257, "(loses precision)")])
def test_an_integer_mask_is_called_exact_only_where_it_is(hidden, remark, notices):
    attend(*operands(), (~KEEP).long() * hidden if hidden else KEEP.long())
    assert remark in notices[0]
