"""The report's row for each layer."""

import gc
import json
import tracemalloc

import pytest
import torch
from torch import nn

import dtype_autofix


class Returns(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self):
        return self.value


def rows_of(report):
    return {row.layer: row for row in report.layers}


def test_each_layer_has_its_largest_output_of_any_step_in_the_order_of_their_ends(device):
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.ReLU())).to(device)
    inputs = [torch.randn(8, 2, device=device) * scale for scale in (1, 1e6, 1.1e6, 10)]
    with dtype_autofix.diagnose() as report:
        for x in inputs:
            model(x)
    assert list(rows := rows_of(report)) == ["0", "1.0", "1", "Sequential"]
    assert rows["0"].largest == max(model[0](x).abs().max().item() for x in inputs)
    assert (rows["0"].dtype, rows["0"].drift, report.findings) == ("float32", None, [])
    assert "could not hold the output of 4 layers: 0 (" in str(report)


@pytest.mark.parametrize("precision, largest", [(False, None), (True, 4e6)])
def test_after_an_overflow_only_the_shadow_knows_the_size(device, precision, largest):
    (layer := nn.Linear(4, 1, bias=False, device=device)).weight.data.fill_(1e4)
    with dtype_autofix.diagnose(precision=precision) as report:
        try:
            layer.half()(torch.full((1, 4), 100.0, device=device).half())
        except RuntimeError:
            pytest.skip("no float16 kernel")
    (row,) = json.loads(json.dumps(report.to_dict(), allow_nan=False))["layers"]
    assert row == {"layer": "Linear", "dtype": "float16", "largest": largest, "drift": None, "is_finite": False}


def test_the_drift_is_that_from_a_real_float32_run(device):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Softmax(-1)).to(device), torch.randn(64, 64, device=device) * 20
    exact = model(x)
    with dtype_autofix.diagnose(precision=True) as report:
        rounded = model.bfloat16()(x.bfloat16())
    assert rows_of(report)["1"].drift == pytest.approx(((rounded - exact).norm() / exact.norm()).item(), rel=1e-2)


@pytest.mark.parametrize(
    "values, largest",
    [
        ([2, -1e4, -1e4 + 3], 2),
        ([2, -1e9], 2),
        ([2, -5e4, -5e4], 2),
        ([2, -torch.inf], 2),
        ([2, torch.finfo(torch.float32).min], 2),
        ([2, -192974], 192974),
        ([2, -3e3, -1e5], 1e5),
        ([-7e4, -7e4], 7e4),
        ([-1e5], 1e5),
        ([3, -81234, -81300], 81300),
    ],
)
def test_masks_are_left_out_and_outliers_are_not(values, largest):
    with dtype_autofix.diagnose() as report:
        Returns((torch.tensor([10**6]), {"scores": torch.tensor(values, dtype=torch.float32)}))()
    assert [(row.largest, row.is_finite) for row in report.layers] == [(largest, True)]


def test_ids_and_other_results_are_no_concern_of_float16():
    with dtype_autofix.diagnose() as report:
        model = nn.ModuleDict({"ids": Returns(torch.tensor([10**6])), "text": Returns("a")})
        model["ids"](), model["text"]()
    assert [(row.dtype, row.largest) for row in report.layers] == [("int64", 1e6), ("", None)]
    assert "float16" not in str(report)


def test_memory_stays_flat_with_new_modules_in_each_step():
    model, heaps = nn.Linear(2, 2), []
    with dtype_autofix.diagnose() as report, torch.no_grad():
        tracemalloc.start()
        for step in range(900):
            nn.Tanh()(model(torch.full((2,), float(step))))
            if step % 300 == 299:
                gc.collect()
                heaps.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert heaps[2] - heaps[1] < 30_000 and len(report.layers) == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("values", [[1, 2], [1, -torch.inf], [torch.nan, -2e4]])
def test_the_measure_needs_no_repair_of_its_own(notices, dtype, values):
    layer = Returns(torch.tensor(values).to(dtype))
    with dtype_autofix.diagnose() as report:
        layer()
    assert report.layers[0].largest and not (report.repairs or notices)
