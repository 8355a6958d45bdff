"""A NaN or an inf is a finding unless the program drops it, however long that takes."""

import pytest
import torch
from torch import nn

import dtype_autofix
from dtype_autofix.recording.findings import Detection
from dtype_autofix.recording.sinks import Recorder
from helpers import needs
from support.findings import diagnosed, found_in, gaps_in, marked_in


def scores():
    hits, guesses, truths = torch.tensor([[1.0, 0, 2], [2, 0, 4], [3, 0, 2]])
    precision = hits / guesses
    recall = hits / truths
    return 2 * precision * recall / (precision + recall)


def other_work():
    for _ in range(300):
        torch.ones(2) * 2


@pytest.mark.parametrize(
    "drop",
    [
        torch.nanmean,
        torch.nan_to_num,
        lambda x: torch.nan_to_num(x, out=x),
        lambda x: x[~x.isnan()],
        lambda x: x[x > 9],
        lambda x: x.masked_fill_(x.isnan(), 0),
        lambda x: x[1].zero_(),
        lambda x: torch.stack([x, scores(), scores()]).nanmean(0).nansum(),
    ],
)
def test_nans_that_are_dropped_later_are_no_finding(drop):
    def program():
        f1 = scores()
        other_work()
        drop(f1).sum().item()

    report = diagnosed(program)
    assert not report.findings and not gaps_in(report)


@pytest.mark.parametrize("use", [lambda x: x.mean().item(), lambda x: x[0].zero_(), lambda x: x[2:].sum(), torch.clone])
def test_nans_that_stay_are_findings(use):
    assert [each.kind for each in diagnosed(lambda: use(scores())).findings] == ["nan", "nan"]


@pytest.mark.parametrize("ends_in_a_weight", [False, True])
def test_a_long_job_hears_of_a_nan_before_it_ends(ends_in_a_weight, monkeypatch):
    records, write = [], Recorder.write
    monkeypatch.setattr(
        Recorder, "write", lambda self, record, key=None: records.append(record) or write(self, record, key)
    )
    with dtype_autofix.diagnose():
        if ends_in_a_weight:
            (kept := nn.Parameter(torch.ones(3), requires_grad=False)).add_(scores())
            kept * 2
        else:
            scores().numpy()
            other_work()
        assert Detection in map(type, records)


@needs("torch", ">=2.3")
@pytest.mark.parametrize("precision", [False, True])
def test_an_inf_that_backward_discards_is_a_finding_only_if_another_branch_keeps_it(precision, device):
    def program(has_a_bias):
        weight, bias = (torch.tensor([0.5, -1.0], device=device).half().requires_grad_() for _ in range(2))
        hidden = weight.relu() + bias * 0 if has_a_bias else weight.relu()
        torch.exp(-hidden * torch.tensor([0.1, 1e10], device=device)).sum().backward()  # overflow
        assert weight.grad.isfinite().all()

    assert not diagnosed(program, False, precision=precision).findings
    assert found_in(diagnosed(program, True, precision=precision)) == marked_in(program)


def test_a_row_that_is_all_masked_may_be_dropped_in_training():
    def program():
        scores, is_hidden = torch.randn(4, 4, requires_grad=True), torch.ones(4, 4).triu().bool()
        (scores.masked_fill(is_hidden, -torch.inf).softmax(-1).nan_to_num() * torch.randn(4, 4)).sum().backward()
        assert scores.grad.isfinite().all()

    assert not diagnosed(program).findings
