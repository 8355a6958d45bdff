"""`diagnose` leaves CUDA's own kernels as they are, finds their overflows, and has shadows for them."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

from helpers import passes
from support.findings import diagnose_command, diagnosed, found_in, gaps_in, marked_in

pytestmark = pytest.mark.cuda
SCRIPT = Path(__file__).with_name("script_diagnose_kernels.py")
HALF = torch.float16


def test_an_overflow_in_a_fused_kernel_is_found_at_its_line():
    def program():
        nn.functional.dropout(torch.full((64, 64), 6e4, device="cuda", dtype=HALF), 0.2)  # overflow
        x, value = (torch.zeros(2, 2, 128, 64, device="cuda", dtype=HALF, requires_grad=True) for _ in range(2))
        result = nn.functional.scaled_dot_product_attention(x, x, value, is_causal=True)  # overflow
        result.backward(torch.full_like(result, 3e4))

    assert found_in(diagnosed(program)) == marked_in(program)


def test_a_4bit_layers_overflow_is_found():
    bnb = pytest.importorskip("bitsandbytes")
    layer = bnb.nn.Linear4bit(256, 256, bias=False, compute_dtype=HALF)
    layer.weight = bnb.nn.Params4bit(torch.rand(256, 256).half(), requires_grad=False, quant_type="nf4")
    x = torch.full((1, 256), 1000.0, device="cuda", dtype=HALF)
    assert [each.kind for each in diagnosed(layer.cuda(), x).findings] == ["overflow"]


def test_a_nan_in_a_later_batch_is_found_as_it_leaves_through_numpy():
    def program():
        for step in range(5):
            y = torch.full((8, 16), float(step != 3), device="cuda", dtype=torch.bfloat16)
            (y / y.norm(dim=1, keepdim=True)).float().cpu().numpy()  # nan

    assert found_in(diagnosed(program)) == marked_in(program)


@pytest.mark.parametrize("precision", [False, True])
@pytest.mark.parametrize("targets_device", ["cpu", "cuda"])
def test_ctc_loss_takes_its_lengths_from_the_cpu(precision, targets_device):
    scores, targets = torch.randn(50, 8, 16, device="cuda").log_softmax(-1), torch.randint(1, 16, (8, 10))
    arguments, losses = (scores, targets.to(targets_device), torch.full((8,), 50), torch.full((8,), 10)), []
    report = diagnosed(lambda: losses.append(nn.functional.ctc_loss(*arguments)), precision=precision)
    assert losses[0] == nn.functional.ctc_loss(*arguments) and not report.findings


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_capturable_adam_is_watched(dtype):
    model = nn.Linear(8, 8).to("cuda", dtype)
    model(torch.randn(4, 8).to("cuda", dtype)).sum().backward()
    report = diagnosed(torch.optim.Adam(model.parameters(), eps=1e-4, capturable=True).step, precision=True)
    assert not found_in(report) and not gaps_in(report)


def test_the_shadows_do_without_tf32_and_leave_the_program_with_it():
    x, weight = torch.randn(8, 64, 32, 32, device="cuda") * 0.02 + 100, torch.zeros(64, 64, 3, 3, device="cuda")
    weight[:, :, 0, 0], weight[:, :, 0, 1] = 1, -1
    before = nn.functional.conv2d(x, weight)

    def program():
        nn.functional.conv2d(x.half(), weight.half()).tolist()  # precision_lost
        assert nn.functional.conv2d(x, weight).equal(before) and torch.backends.cudnn.allow_tf32

    assert found_in(diagnosed(program, precision=True)) == marked_in(program)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_cudnns_rnn_has_the_drift_of_a_real_rerun(kind):
    exact, x, results = kind(32, 64, 2, bidirectional=True).cuda(), torch.randn(20, 8, 32, device="cuda"), []

    def run(model):
        output = model(x.to(model.weight_ih_l0.dtype))[0]
        output.float().square().sum().backward()
        results.append(torch.cat([each.grad.flatten() for each in model.parameters()]))
        torch.optim.SGD(model.parameters(), 0.0).step()

    report = diagnosed(lambda: run(copy.deepcopy(exact).half()), precision=True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        run(exact)
    (half, wide), table = results, {row.what: row.drift for row in report.drifts}
    assert table["the gradients"] == pytest.approx(((half - wide).norm() / wide.norm()).item(), rel=0.1)
    assert len(report.drifts) == 3 and not report.findings and not gaps_in(report)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_a_position_buffer_is_checked_as_it_moves_and_is_cast(dtype):
    def program():
        (model := nn.Module()).register_buffer("positions", torch.arange(2048, dtype=torch.float32))
        copy.deepcopy(model).to("cuda", torch.bfloat16)  # whole_numbers_rounded
        model.cuda().to(torch.bfloat16)  # whole_numbers_rounded
        torch.arange(2048, dtype=dtype, device="cuda").bfloat16()  # whole_numbers_rounded

    assert found_in(diagnosed(program)) == marked_in(program)


@pytest.mark.slow
@pytest.mark.parametrize(
    "program, gap",
    [
        ("reduce_overhead", "torch.compile"),
        ("graphed_callables", "CUDA graphs"),
        ("captured_step", "CUDA graphs"),
        ("device_assertion", "after the device's error"),
        ("triton_overflow", "what made the NaN or inf"),
        ("triton_writes_a_row", "written without torch's operators"),
    ],
)
def test_what_cannot_be_watched_runs_as_it_would_and_is_named(program, gap):
    *_, summary = (said := passes(diagnose_command(SCRIPT, program, flags=["--precision"])).stderr).splitlines()
    assert "no findings, but it could not watch" in summary and gap in summary and "diagnose failed" not in said
