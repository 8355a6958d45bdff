"""The table has the drift of a real run in float32, at each place where numbers leave."""

import concurrent.futures
import copy
import dataclasses

import pytest
import torch
from torch import nn

import dtype_autofix
from helpers import needs
from support.findings import diagnosed, gaps_in


def test_the_table_has_the_drift_of_a_real_rerun_with_the_worst_first():
    exact, x, results = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)), torch.randn(64, 64), []
    with dtype_autofix.diagnose(precision=True) as report:
        for model in exact, copy.deepcopy(exact).bfloat16():
            output = model(x.to(model[0].weight.dtype))
            output.float().square().mean().backward()
            results.append([output, torch.cat([each.grad.flatten() for each in model.parameters()])])
            torch.optim.SGD(model.parameters(), 0.1).step(lambda output=output: (output * 1.1).tolist())
    by_rerun = [((wide - half).norm() / wide.norm()).item() for wide, half in zip(*results)]
    table = {row.what: row.drift for row in report.drifts}
    assert [table["the output of Sequential"], table["the gradients"]] == pytest.approx(by_rerun, rel=0.01)
    assert min(by_rerun) > 0.002 and {"the loss", "tolist()"} <= table.keys()
    assert list(table.values()) == sorted(table.values(), reverse=True) and not report.findings


@dataclasses.dataclass
class Encoded:
    states: torch.Tensor


class Centring(nn.Module):
    def forward(self, x, attention_mask=None):
        return Encoded(x.bfloat16() - x.round().bfloat16())


@pytest.mark.parametrize("is_masked", [False, True])
def test_padding_does_not_count_as_drift(is_masked):
    x, mask = torch.rand(2, 8, 16) / 4, torch.tensor([[1] * 8, [1] * 4 + [0] * 4])
    x[1, 4:] += 200  # bfloat16 keeps nothing of these fractions.
    report = diagnosed(lambda: Centring()(x, attention_mask=mask if is_masked else None), precision=True)
    (row,) = report.drifts
    assert row.what == "the states of Centring" and (row.drift < 0.005 if is_masked else row.drift > 0.3)


def test_a_write_through_numpy_ends_a_shadow_and_is_named():
    def program():
        x = torch.randn(64).bfloat16().float()
        x.numpy()[:] = 0.999
        (1 - x.bfloat16()).tolist()

    report = diagnosed(program, precision=True)
    assert report.drifts[0].drift == pytest.approx(1) and "written without torch's operators" in gaps_in(report)[0]


def test_threads_may_write_rows_of_one_tensor():
    def program():
        x, out = torch.randn(256, 20).bfloat16(), torch.zeros(256, 20, dtype=torch.bfloat16)
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda row: out[row].add_(x[row].softmax(-1)), range(256)))
        out.tolist()

    report = diagnosed(program, precision=True)
    assert [0.001 < row.drift < 0.01 for row in report.drifts] == [True] and not gaps_in(report)


@needs("torch", ">=2.4")
def test_an_operator_may_wait_for_another_threads_operators():
    x, library = torch.ones(2).bfloat16(), torch.library.Library("waiting", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda _: concurrent.futures.ThreadPoolExecutor().submit(x.mul, 2).result(60), "CPU")
    with dtype_autofix.diagnose(precision=True):
        assert torch.ops.waiting.twice(x).tolist() == [2.0, 2.0]


@needs("torch", ">=2.4")
@pytest.mark.filterwarnings("error::UserWarning")
def test_what_has_no_shadow_is_named_and_runs_as_it_would():
    runs, nodes, library = [], [], torch.library.Library("mine", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: runs.append(1) or x * 2, "CPU")
    layers = nn.Sequential(nn.Tanh(), nn.ReLU())
    with dtype_autofix.diagnose(precision=True) as report:
        torch.ops.mine.twice(x := torch.randn(4).bfloat16())
        torch.compile(layers, backend=lambda graph, _: nodes.append(len(graph.graph.nodes)) or graph, fullgraph=True)(x)
        layers(x)
    assert (runs, nodes, [row.what for row in report.drifts]) == ([1], [4], ["the output of Sequential"])
    assert gaps_in(report) == [
        "diagnose could not watch code under torch.compile or torch.export.",
        "diagnose could not watch the precision of mine::twice.",
    ]
