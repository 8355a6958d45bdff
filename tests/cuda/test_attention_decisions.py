"""What attention's patch decides for CUDA, tested on the CPU.

A stand-in makes tensors say that they are on a GPU, and names the kernel that CUDA would pick. The calls go through the
real wrapper, and the masks that the kernel is handed are real.
"""

import math

import pytest
import torch
from dtype_autofix.patches.torch_sdpa_mask import hidden_rows, kernels
from torch.nn.functional import scaled_dot_product_attention as attend

from dtype_autofix.core import gates
from dtype_autofix.intercept import calls, rules
from dtype_autofix.numerics import attention, values
from helpers import has, needs

pytestmark = needs("torch", ">=2.4")
CUDNN = "CUDNN_ATTENTION"
KEEP = torch.ones(64, 64, dtype=torch.bool).tril()
PADDED = KEEP & (torch.arange(64) >= 3)


def operands(dtype=torch.bfloat16, length=64):
    torch.manual_seed(0)
    return [torch.randn(1, 2, length, 16).to(dtype).requires_grad_() for _ in range(3)]


def additive(keep, dtype, hidden=None):
    return torch.zeros_like(keep, dtype=dtype).masked_fill(~keep, hidden or torch.finfo(dtype).min)


@pytest.fixture
def handed(monkeypatch):
    """Calls attention, and returns the mask that its kernel got."""
    masks = []
    spy = rules.before(torch, attention.TABLE, lambda call: masks.append(call.get("attn_mask")))

    def hand(mask, dtype=torch.bfloat16, kernel=CUDNN, release="2.11", is_faulty=True, is_captured=False):
        qkv = operands(dtype, len(mask))
        with monkeypatch.context() as stand_in:
            stand_in.setattr(torch.Tensor, "is_cuda", True)
            stand_in.setattr(torch.Tensor, "is_cpu", False)
            stand_in.setattr(torch.cuda, "is_current_stream_capturing", lambda: is_captured)
            stand_in.setattr(kernels, "chosen", lambda call, dtype: kernel)
            stand_in.setattr(hidden_rows, "has_the_faulty_kernel", lambda device: is_faulty)
            stand_in.setattr(gates, "installed_version", lambda library: release)
            gates.has_release.cache_clear()
            attend(*qkv, mask)
        return masks[-1]

    spy.apply("~ after every patch")
    yield hand
    spy.undo("~ after every patch")
    gates.has_release.cache_clear()


def test_a_bool_mask_with_hidden_rows_is_written_with_infinity(handed, notices):
    assert torch.equal(handed(PADDED), additive(PADDED, torch.bfloat16, -math.inf)) and len(notices) == 1


def test_float16s_minimum_becomes_infinity_in_hidden_rows_only(handed):
    mask = additive(PADDED, torch.float16)
    got = handed(mask, torch.float16)
    assert got[:3].isneginf().all() and torch.equal(got[3:], mask[3:])


@pytest.mark.parametrize(
    ("mask", "setting"),
    [
        (KEEP, {}),
        (PADDED[:40, :40], {}),
        (PADDED.repeat(2, 2), {}),
        (additive(PADDED, torch.bfloat16), {}),
        (PADDED, {"kernel": "EFFICIENT_ATTENTION"}),
        (PADDED, {"kernel": "MATH"}),
        (PADDED, {"release": "2.12"}),
        (additive(PADDED, torch.float16), {"dtype": torch.float16, "is_faulty": False}),
        (torch.ones(64, 64), {"kernel": "MATH"}),
        (torch.ones(64, 64), {"release": "2.14"}),
    ],
)
def test_a_safe_mask_is_untouched(handed, mask, setting, notices):
    assert handed(mask, **setting) is mask and not notices


def test_a_mask_that_changes_in_place_is_looked_at_again(handed):
    mask = KEEP.clone()
    assert handed(mask) is mask
    mask[0] = False
    assert handed(mask).dtype is torch.bfloat16


def test_a_capture_repeats_what_its_warm_up_did(handed, notices, monkeypatch):
    monkeypatch.setattr(hidden_rows, "_kinds_with_hidden_rows", set())
    assert handed(KEEP) is handed(KEEP, is_captured=True) is KEEP and not notices
    assert torch.equal(handed(PADDED), handed(PADDED, is_captured=True))


def test_an_integer_mask_is_refused_once_and_takes_two_kernels_in_each_layer(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(hidden_rows, "has_the_faulty_kernel", lambda device: True)
    qkv, mask, operators = [each.detach() for each in operands()], KEEP.long(), []
    for _ in range(2):
        with torch.no_grad(), torch.profiler.profile() as profile:
            attend(*qkv, mask)
        operators = [event.name for event in profile.events() if event.cpu_parent is None]
    if has("torch", ">=2.5"):
        assert operators == ["aten::to", "aten::log_", "aten::scaled_dot_product_attention"]
    assert operators.count("aten::scaled_dot_product_attention") == 1


def test_a_float32_mask_is_cast_for_cudnn(handed):
    mask = torch.randn(64, 64)
    assert torch.equal(handed(mask, release="2.13"), mask.bfloat16())


@pytest.mark.parametrize("mask", [PADDED.long(), additive(PADDED, torch.float32)])
def test_a_repaired_mask_is_safe_for_cudnn_too(handed, mask):
    assert handed(mask, torch.float16)[:3].isneginf().all()


@pytest.mark.parametrize(
    "mask", [PADDED, PADDED.long(), additive(PADDED, torch.float32), additive(PADDED, torch.float16)]
)
def test_the_layers_of_a_model_read_their_mask_from_the_device_once(handed, mask, monkeypatch):
    reads, read, mask = [], values.read, mask.clone()
    monkeypatch.setattr(values, "read", lambda tensor: reads.append(tensor) or read(tensor))
    for _ in range(3):
        handed(mask[:], torch.float16)
    assert len(reads) == 1


@pytest.mark.parametrize(
    ("cudnn", "generation", "is_faulty"), [(92500, 9, True), (92600, 9, False), (91900, 10, False)]
)
def test_only_hoppers_kernel_before_cudnn_9_26_is_faulty(cudnn, generation, is_faulty, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 0))
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: cudnn)
    assert hidden_rows.has_the_faulty_kernel(torch.device("cuda")) == is_faulty


def test_the_kernel_is_named_for_symbolic_tensors_as_for_real_ones():
    from torch._subclasses import FakeTensorMode

    def kernel():
        return kernels.chosen(
            calls.Call(attend, tuple(operands()), {"scale": 0.5}, None, attention.OPERANDS), torch.bfloat16
        )

    with FakeTensorMode():
        symbolic = kernel()
    assert symbolic == kernel() == "FLASH_ATTENTION"
