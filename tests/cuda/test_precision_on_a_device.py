import re

import pytest
import torch

from dtype_autofix.diagnose import operators
from dtype_autofix.diagnose.precision import attention
from helpers import ROOT, audit, findings_in, has, marked_findings, needs, passes, run_program

FAULTY, HEALTHY = (ROOT / "tests/programs" / name for name in ("lost_precision.py", "ordinary_rounding.py"))


def test_each_cause_gives_one_finding_with_both_of_its_lines(device):
    said, _, summary = passes(audit(FAULTY, device)).stderr.partition("diagnose has ")
    assert said.count("add the gradients up in float32") == 1
    assert said.count("too small for float16") == (has("torch", ">=2.3") or device != "cpu")
    assert findings_in(summary) == marked_findings("lost_precision")
    marked = {number for number, line in enumerate(FAULTY.read_text().splitlines(), 1) if line.endswith("# ROUNDED")}
    assert len(marked) == 4 and marked <= set(map(int, re.findall(r"rounded to \w+ at \S+?:(\d+)", summary)))
    assert "in Sequential.0: the error grew here, in polar" in summary and "Rotary.frequencies had been" in summary


def test_the_fixes_by_hand_end_the_findings(device):
    assert passes(audit(FAULTY, device, "fixed")).stderr.endswith("diagnose has no findings.\n")


def test_ordinary_rounding_is_no_finding_and_no_bit_changes(device):
    done = passes(audit(HEALTHY, device))
    assert done.stdout == run_program("ordinary_rounding", device).stdout
    assert "diagnose has no findings" in done.stderr and "failed" not in done.stderr


@needs("torch", ">=2.13")
@pytest.mark.parametrize("key_heads, keys, is_causal, has_bias", [(4, 5, True, False), (2, 7, False, True)])
def test_attention_that_is_written_out_agrees_with_torchs(key_heads, keys, is_causal, has_bias):
    query, gradient = torch.randn(2, 2, 4, 5, 8)
    operands = [each.requires_grad_() for each in (query, *torch.randn(2, 2, key_heads, keys, 8))]
    bias = torch.randn(5, keys) if has_bias else None
    options = {"is_causal": is_causal, "scale": 0.3 if has_bias else None}
    result = torch.nn.functional.scaled_dot_product_attention(*operands, bias, enable_gqa=True, **options)
    arguments = {**dict(zip(["query", "key", "value"], operands)), "attn_bias": bias, **options}
    torch.testing.assert_close(attention.written_out("flash", arguments), [result])
    gradients = attention.written_out("flash_backward", {"grad_out": gradient, **arguments})
    torch.testing.assert_close(gradients, list(torch.autograd.grad(result, operands, gradient)))


@needs("torch", ">=2.13")
@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_cudas_attention_has_the_parameters_that_are_written_out(kernel):
    for suffix in "", "_backward":
        function = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention{suffix}").default
        parameters = operators.of(function).parameters
        assert {"query", "key", "value", "dropout_p", "is_causal", "scale"} <= set(parameters)
        assert ("attn_bias" in parameters) == (kernel != "flash")
        assert parameters[0].startswith("grad_out" if suffix else "query")


@pytest.mark.cuda
@pytest.mark.parametrize("kernel", ["FLASH", "EFFICIENT", "CUDNN"])
def test_shadows_cross_fused_attention(kernel):
    code = f"""import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
x = torch.randn(2, 4, 64, 64, device="cuda", requires_grad=True)
with sdpa_kernel(SDPBackend.{kernel}_ATTENTION):
    result = torch.nn.functional.scaled_dot_product_attention(*[x.bfloat16()] * 3, is_causal=True)
result.float().square().sum().backward()
result.tolist()
x.grad.tolist()
"""
    said = passes(audit("-c", code)).stderr
    assert [0.05 < float(share) < 3 for share in re.findall(r"([\d.]+)%  tolist", said)] == [True, True]
    assert said.endswith("diagnose has no findings.\n")
