import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

from helpers import has, toy_llama

pytestmark = pytest.mark.current_stack
kernels = pytest.importorskip("torch.nn.attention")
SDPBackend, sdpa_kernel = kernels.SDPBackend, kernels.sdpa_kernel
KERNELS = [
    ("cpu", SDPBackend.MATH),
    *(
        pytest.param("cuda", kernel, marks=pytest.mark.cuda)
        for kernel in (SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION)
    ),
]
PADDED = torch.ones(64, 64, dtype=torch.bool).tril() & (torch.arange(64) >= 3)


def operands(device, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return [torch.randn(2, 2, 64, 64).to(device, dtype).requires_grad_() for _ in range(3)]


def additive(keep, dtype):
    return torch.zeros_like(keep, dtype=dtype).masked_fill(~keep, torch.finfo(dtype).min)


def in_float64(query, key, value, bias):
    return (query.double() @ key.double().mT / 8 + bias).softmax(-1) @ value.double()


@pytest.mark.parametrize(("device", "kernel"), KERNELS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mask", [PADDED, PADDED.long(), additive(PADDED, torch.float32)], ids=["bool", "int", "float"])
def test_left_padding_gives_the_right_rows_and_gradients(device, kernel, dtype, mask):
    qkv = operands(device, dtype)
    with sdpa_kernel(kernel):
        got = attend(*qkv, mask.to(device))[:, :, 3:]
    want = in_float64(*qkv, additive(PADDED, torch.float32).to(device))[:, :, 3:]
    assert (got - want).abs().max() < 0.08
    for ours, theirs in zip(*(torch.autograd.grad(each.sum(), qkv) for each in (got, want))):
        assert (ours - theirs).abs().max() < 0.25


@pytest.mark.parametrize(("device", "kernel"), KERNELS)
def test_a_float32_bias_is_read_rightly_and_cast_only_where_it_has_to_be(device, kernel, notices):
    qkv, bias = operands(device), torch.randn(2, 1, 64, 64, device=device)
    with sdpa_kernel(kernel), torch.no_grad():
        assert (attend(*qkv, bias) - in_float64(*qkv, bias)).abs().max() < 0.08
    if kernel == SDPBackend.MATH or has("torch", "<2.14"):
        assert bool(notices) == (kernel != SDPBackend.MATH)


@pytest.mark.parametrize(("device", "kernel"), KERNELS)
def test_a_float32_cache(device, kernel, notices):
    query, key, value = operands(device)
    with sdpa_kernel(kernel):
        assert torch.equal(attend(query, key.float(), value.float()), attend(query, key, value)) and notices


@pytest.mark.parametrize(("device", "kernel"), KERNELS)
@pytest.mark.parametrize("is_4d", [False, True], ids=["a tokenizer's mask", "a float32 4-D mask"])
def test_a_left_padded_batch_trains_a_llama(device, kernel, is_4d):
    model = toy_llama(hidden_size=256, num_attention_heads=4).to(device, torch.bfloat16)
    ids, keep = torch.randint(64, (2, 64), device=device), PADDED.to(device).expand(2, 1, 64, 64)
    labels = ids.masked_fill(torch.arange(64, device=device) < 4, -100)

    def gradients(kernel, mask):
        with sdpa_kernel(kernel):
            loss = model(ids, attention_mask=mask, labels=labels).loss
            return torch.cat([each.float().flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])

    got = gradients(kernel, additive(keep, torch.float32) if is_4d else keep[:, 0, -1].long())
    want = gradients(SDPBackend.MATH, additive(keep, torch.bfloat16))
    assert (got - want).norm() < 0.03 * want.norm()
