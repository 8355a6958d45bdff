"""`diagnose` waits for a GPU at most once for an operator, and its shadows cross the fused kernels."""

import collections

import pytest
import torch

import dtype_autofix
from dtype_autofix.diagnosis import collector, reads
from helpers import needs, toy_llama
from support.findings import gaps_in


@needs("torch", ">=2.4")
@pytest.mark.parametrize("precision", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_healthy_step_reads_the_device_at_most_once_for_an_operator(device, dtype, precision, monkeypatch):
    """On the CPU, `is_on_the_host` is a stand-in, so that the reads are joined as they are for a GPU."""
    model, ids = toy_llama().to(device, dtype), torch.randint(64, (2, 16), device=device)
    count, counts = collections.Counter(), collections.Counter()

    def counted(function):
        return lambda *args: count.update(["reads"]) or function(*args)

    def run_and_count(self, operator, args, kwargs, run=collector.Collector.run_and_check):
        count.clear()
        result = run(self, operator, args, kwargs)
        counts[count["reads"], operator.name] += 1
        return result

    monkeypatch.setattr(reads, "is_on_the_host", lambda tensor: False)
    monkeypatch.setattr(reads, "_to_python", counted(reads._to_python))
    for name in "item", "equal", "__bool__":
        monkeypatch.setattr(torch.Tensor, name, counted(getattr(torch.Tensor, name)), raising=False)
    monkeypatch.setattr(collector.Collector, "run_and_check", run_and_count)
    with dtype_autofix.diagnose(precision=precision) as report:
        model(ids, labels=ids).loss.backward()
    assert not report.findings and not gaps_in(report)
    assert {name for number, name in counts if number > 1} == set() and counts[1, "mm"] > 0


@pytest.mark.cuda
@pytest.mark.parametrize("kernel", ["FLASH", "EFFICIENT", "CUDNN"])
def test_shadows_cross_fused_attention(kernel):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    x = torch.randn(2, 4, 64, 64, device="cuda", requires_grad=True)
    with dtype_autofix.diagnose(precision=True) as report:
        with sdpa_kernel(getattr(SDPBackend, f"{kernel}_ATTENTION")):
            result = torch.nn.functional.scaled_dot_product_attention(*[x.bfloat16()] * 3, is_causal=True)
        result.float().square().sum().backward()
        result.tolist()
        x.grad.tolist()
    assert [0.0005 < row.drift < 0.03 for row in report.drifts if row.what == "tolist()"] == [True, True]
    assert not report.findings and not gaps_in(report)
