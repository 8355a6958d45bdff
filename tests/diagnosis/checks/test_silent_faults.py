"""float64 that spreads, masks that hide nothing and dropped imaginary parts, with their healthy neighbours.

A comment marks each line that a finding has to name. With `fixed`, each has the fix by hand that its finding gives.
"""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from support.findings import diagnosed, found_in, marked_in

pytestmark = pytest.mark.filterwarnings("ignore:Casting complex", "ignore:Complex modules")


def narrowed(tensor, fixed):
    return tensor.to(torch.float32) if fixed else tensor


def float64_spreads(fixed):
    model, x = nn.Linear(8, 512), torch.randn(256, 8)
    prior = narrowed(torch.from_numpy(np.linspace(0, 1, 512)), fixed)  # float64_spread
    (model(x) + prior).square().mean().backward()
    weights = narrowed(torch.tensor(np.ones((256, 1))), fixed)  # float64_spread
    with torch.inference_mode():
        small = model(x).mean(1, keepdim=True) * weights
        small * model(x)
    window = narrowed(torch.from_numpy(np.hanning(257)), fixed)  # float64_spread
    torch.fft.irfft(torch.fft.rfft(model(x)) * window)


def float64_is_meant():
    model, x = nn.Linear(8, 512), torch.randn(256, 8)
    total = torch.zeros(256, 512, dtype=torch.float64) + model(x)
    total += model(x)
    model(x).double() * torch.from_numpy(np.ones(512)) + model(x)
    model(x) - torch.randn(256, 512).double()
    model(x) * torch.tensor(0.5, dtype=torch.float64)
    model(x).sum(1) * torch.from_numpy(np.ones(256))
    torch.randn(256, 512) - torch.from_numpy(np.ones(512))
    model.double()(x.double()) + torch.randn(512)


def masks_hide_nothing(fixed):
    x, causal = torch.randn(2, 2, 6, 8), torch.ones(6, 6).tril()
    attend, hide = (causal.bool(), causal == 0) if fixed else (causal, 1 - causal)
    functional.scaled_dot_product_attention(x, x, x, attn_mask=attend)  # mask_hides_nothing
    functional.scaled_dot_product_attention(x, x, x, attn_mask=attend, dropout_p=0.1)  # mask_hides_nothing
    layer, x = nn.MultiheadAttention(8, 2, batch_first=True), x[0]
    layer(x, x, x, attn_mask=hide)  # mask_hides_nothing
    layer(x, x, x, key_padding_mask=hide[2:4], need_weights=False)  # mask_hides_nothing
    layer(x, x, x, attn_mask=causal.log(), key_padding_mask=hide[2:4])  # mask_hides_nothing
    additive = (1 - causal) * torch.finfo(x.dtype).min
    (x @ x.mT + (additive if fixed else causal.bool())).softmax(-1)  # mask_hides_nothing
    scores = x @ x.mT
    scores = scores + (additive if fixed else causal)  # mask_hides_nothing
    scores.softmax(-1)


def biases_are_no_masks():
    x, causal = torch.randn(2, 2, 6, 8), torch.ones(6, 6).tril()
    for bias in torch.zeros(6, 6), torch.ones(6, 6), torch.rand(6, 6).tril(), causal.log(), causal.bool():
        functional.scaled_dot_product_attention(x, x, x, attn_mask=bias)
    (x @ x.mT + (causal.T + torch.eye(6)).triu(1) * -1e9).softmax(-1)
    (torch.randn(4, 6) + torch.eye(6)[:4]).softmax(-1)
    (x[0] + (x[1] > 0).float()).softmax(-1)


class Filter(nn.Module):
    def __init__(self, as_a_buffer, fixed=False):
        super().__init__()
        response = (
            torch.view_as_real(torch.randn(4, dtype=torch.cfloat)) if fixed else torch.randn(4, dtype=torch.cfloat)
        )
        if as_a_buffer:
            self.register_buffer("response", response)
        else:
            self.response = nn.Parameter(response)


def imaginary_parts_are_dropped(fixed):
    Filter(False, fixed).to(torch.bfloat16)  # imaginary_part_dropped
    Filter(True, fixed).to("cpu", torch.float32)  # imaginary_part_dropped
    Filter(False, fixed).response.to(torch.float32)  # imaginary_part_dropped
    layer = Filter(True, fixed)
    {name: each.half() for name, each in layer.state_dict().items()}  # imaginary_part_dropped
    weight = nn.Parameter(torch.zeros(4, dtype=torch.cfloat if fixed else torch.float32))
    with torch.no_grad():
        weight.copy_(torch.randn(4, dtype=torch.cfloat))  # imaginary_part_dropped


def complex_weights_are_kept():
    Filter(False).half().float().to("cpu")
    nn.Parameter(torch.ones(4, dtype=torch.cfloat)).float()
    torch.fft.fft(torch.randn(6)).float()
    signal = torch.randn(6, requires_grad=True)
    (torch.fft.ifft(torch.fft.fft(signal)).float() * signal.cfloat().abs()).sum().backward()


@pytest.mark.parametrize("fault", [float64_spreads, masks_hide_nothing, imaginary_parts_are_dropped])
def test_each_finding_names_its_line_and_its_fix_ends_it(fault):
    assert found_in(diagnosed(fault, False)) == marked_in(fault)
    assert not diagnosed(fault, True).findings


@pytest.mark.parametrize("program", [float64_is_meant, biases_are_no_masks, complex_weights_are_kept])
def test_a_look_alike_is_no_finding(program):
    assert not diagnosed(program).findings
