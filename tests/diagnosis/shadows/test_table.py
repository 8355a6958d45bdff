"""The drift table agrees with a real run in float32 after overflows too, and explains each row over the threshold."""

import copy
import ctypes
import io

import pytest
import torch
from torch import nn

import dtype_autofix
from helpers import needs
from support.findings import diagnosed, gaps_in

pytestmark = needs("torch", ">=2.3")  # Before that, the CPU has few kernels for float16.


def clamp_as_t5_does(y):
    top = torch.finfo(y.dtype).max
    top = torch.where(y.isinf().any(), top - 1000, top)
    return y.clamp(-top, top)


def zero_by_index(y):
    y[y.isinf()] = 0
    return y


GUARDS = [clamp_as_t5_does, zero_by_index, torch.nan_to_num, lambda y: y.masked_fill(~y.isfinite(), 0)]
GUARDS += [lambda y: y.clamp(max=torch.finfo(y.dtype).max).clamp(min=torch.finfo(y.dtype).min)]
GUARDS += [lambda y: y.clamp(-5e4, 5e4), lambda y: torch.where(y.isinf(), 1, y)]


@pytest.mark.parametrize("guard", GUARDS)
def test_the_drift_after_an_overflow_is_that_of_a_real_rerun(guard, device):
    x, weight = torch.randn(32, 16, device=device) * 300, torch.randn(16, 16, device=device) * 80

    def run(dtype):
        return guard(x.to(dtype) @ weight.to(dtype)).float() / 1e5

    report = diagnosed(lambda: run(torch.float16).tolist(), precision=True)
    true = (run(torch.float16) - run(torch.float32)).norm() / run(torch.float32).norm()
    ((row,), (finding,)) = report.drifts, report.findings
    assert row.drift == pytest.approx(true.item(), rel=0.02) and finding.kind == "overflow"
    assert ("comes after the overflow at" in row.note) == (true > 0.12)


@pytest.mark.parametrize("rows, drift", [(2, pytest.approx(0, abs=0.001)), (8, None)])
def test_a_row_has_its_share_of_nan(rows, drift, device):
    (x := torch.randn(8, 16, device=device))[:rows] = 0
    report = diagnosed(lambda: nn.functional.normalize(x.half()).tolist(), precision=True)
    assert [(row.non_finite, row.drift) for row in report.drifts] == [(rows / 8, drift)]
    assert [each.kind for each in report.findings] == ["zero_constant"] and "NaN" in str(report)


def test_an_overflow_to_minus_inf_is_no_mask():
    report = diagnosed(lambda: (torch.tensor([-300.0, 1, 2, 0]).half() * 300).tolist(), precision=True)
    assert report.drifts[0].non_finite == 0.25


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("lowest", [-1e4, -1e9, -torch.inf, None])
def test_masks_stay_out_of_the_measure(dtype, lowest, device):
    def program():
        is_hidden = torch.ones(32, 32, device=device).triu(1).bool()
        mask = torch.zeros(32, 32, device=device).masked_fill(is_hidden, lowest or torch.finfo(dtype).min).to(dtype)
        (scores := torch.randn(32, 32, device=device).to(dtype) + mask).tolist()
        scores.softmax(-1).tolist()

    report = diagnosed(program, precision=True)
    assert not report.findings and [(0 < row.drift < 0.01, row.non_finite) for row in report.drifts] == [(True, 0)] * 2


def test_large_negative_values_are_no_masks():
    noise = torch.randn(1000) * 4096

    def run(dtype):
        return (x := noise.to(dtype).float()) + x / 4096 * -4080

    report = diagnosed(lambda: run(torch.bfloat16).numpy(), precision=True)
    true = (run(torch.bfloat16) - run(torch.float32)).norm() / run(torch.float32).norm()
    assert report.drifts[0].drift == pytest.approx(true.item(), rel=0.02)


def test_a_quotient_that_is_thousands_of_times_too_large_is_not_left_out():
    def program():
        rest = 1 - torch.full((64,), 0.999).bfloat16().float()
        (1 / (rest + 1e-8)).tolist()

    assert diagnosed(program, precision=True).drifts[0].drift == pytest.approx(1e5, rel=0.01)


def test_each_row_over_the_threshold_has_a_finding_or_says_why_not():
    def program():
        rest = 1 - torch.full((64,), 0.999).bfloat16()
        rest.tolist()
        rest.float().numpy()
        mean = torch.tensor(1.0038).bfloat16()
        (mean - 0.9805).item()

    report = diagnosed(program, precision=True)
    notes = {row.what: row.note for row in report.drifts if row.drift > 0.12}
    assert notes["tolist()"] == "" and "tolist()" in report.findings[0].message
    assert "has the cause of the precision_lost at" in notes["numpy()"] and "has the cause of" in str(report)
    assert notes["item()"].endswith("by chance") and len(report.findings) == 1


@pytest.mark.parametrize("max_drift, findings", [(0.01, 1), (0.2, 0)])
def test_the_threshold_can_be_set(max_drift, findings):
    with dtype_autofix.diagnose(max_drift=max_drift) as report:
        ((10 + torch.rand(64)).bfloat16() - 10).tolist()
    assert 0.01 < report.drifts[0].drift < 0.12 and len(report.findings) == findings


@pytest.mark.parametrize("max_drift, findings", [(0.12, 0), (0.02, 1)])
def test_the_threshold_for_gradients_scales_with_it(max_drift, findings):
    with dtype_autofix.diagnose(max_drift=max_drift) as report:
        weight = torch.ones(64, requires_grad=True)
        (weight.half().float() * (1 + torch.rand(64)) * 6e-8).sum().backward()
        torch.optim.SGD([weight], 0.1).step()
    assert 0.12 < report.drifts[0].drift < 0.5 and len(report.findings) == findings
    assert ("gradients have a higher threshold" in report.drifts[0].note) == (not findings)


@pytest.mark.parametrize("max_drift", [0, -1, float("nan"), "5%", True])
def test_a_threshold_that_is_no_share_is_refused(max_drift):
    with pytest.raises(ValueError, match="max_drift has to be a share above 0"):
        dtype_autofix.diagnose(max_drift=max_drift)


@pytest.mark.parametrize(
    "compare", [torch.sub, torch.Tensor.sub_, torch.dist, nn.functional.mse_loss, lambda a, b: a / b - 1]
)
@pytest.mark.parametrize("saved_as", [torch.bfloat16, torch.float32])
def test_a_model_agrees_with_its_reloaded_copy(compare, saved_as):
    def program():
        model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).bfloat16().to(saved_as), torch.randn(6, 8).to(saved_as)
        torch.save(model.state_dict(), file := io.BytesIO())
        (reloaded := copy.deepcopy(model)).load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert compare(model(x), reloaded(x)).abs().max().item() == 0

    report = diagnosed(program, precision=True)
    assert "precision_lost" not in str(report) and report.drifts[0].drift < 0.01


def test_two_values_that_rounding_has_made_equal_are_still_a_finding():
    report = diagnosed(
        lambda: (torch.full((64,), 1.001).bfloat16() - torch.ones(64).bfloat16()).tolist(), precision=True
    )
    assert [each.kind for each in report.findings] == ["precision_lost"]


@pytest.mark.parametrize("is_filled_at_once", [False, True])
def test_a_raw_kernels_write_of_one_row_leaves_no_stale_shadow(is_filled_at_once):
    def program():
        cache = torch.randn(4096, 64).bfloat16() if is_filled_at_once else torch.zeros(4096, 64).bfloat16()
        cache[:4] = torch.randn(4, 64)
        for position in range(4, 8):
            row = torch.randn(64).bfloat16()
            ctypes.memmove(cache[position].data_ptr(), row.data_ptr(), row.nbytes)
            (cache[: position + 1] @ row).tolist()

    report = diagnosed(program, precision=True)
    assert not report.findings and 0 < report.drifts[0].drift < 0.02
    assert gaps_in(report) == ["diagnose could not watch the precision of what was written without torch's operators."]


def test_a_shadow_just_above_one_does_not_reach_the_assertion_of_cross_entropy(device):
    def program():
        chances = torch.full((64,), 1.000001, device=device).bfloat16().float()
        nn.functional.binary_cross_entropy(chances, torch.ones_like(chances))
        assert chances.sum().item() == 64

    assert not gaps_in(diagnosed(program, precision=True))


@pytest.mark.parametrize("threshold, gaps", [(1, 1), (0.5, 0)])
def test_a_comparison_that_rounding_has_turned_round_is_named(threshold, gaps):
    report = diagnosed(lambda: (torch.full((64,), 1.001).bfloat16() > threshold).float().mean().item(), precision=True)
    assert ["comes out otherwise in float32" in each for each in gaps_in(report)] == [True] * gaps


def test_a_nan_that_a_choice_has_picked_is_not_passed_over():
    def program():
        is_small = torch.rand(8).bfloat16() < torch.finfo(torch.bfloat16).eps ** -1
        torch.zeros(8).masked_fill(is_small, torch.nan).tolist()

    assert "what made the NaN or inf that arrived at" in gaps_in(diagnosed(program, precision=True))[0]


def test_an_expanded_tensor_may_be_written_in_parts():
    def program():
        rows = (torch.randn(1, 300).half() * 1.1).expand(5, 300)
        rows[0, :3] = 1
        rows[:, 5].fill_(2)
        rows.tolist()

    assert 0 < diagnosed(program, precision=True).drifts[0].drift < 0.001


@needs("torch", ">=2.13")
def test_the_settings_for_tf32_still_follow_their_parent_afterwards(monkeypatch):
    diagnosed(lambda: torch.randn(8, 8).bfloat16() @ torch.randn(8, 8).bfloat16(), precision=True)
    assert (torch.backends.fp32_precision, torch.backends.cudnn.conv.fp32_precision) == ("none", "tf32")
    monkeypatch.setattr(torch.backends, "fp32_precision", "ieee")
    assert torch.backends.cudnn.conv.fp32_precision == "ieee"
