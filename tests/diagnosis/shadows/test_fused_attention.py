"""The attention that is written out for the shadows agrees with torch's."""

import pytest
import torch

from dtype_autofix.diagnosis import operators
from dtype_autofix.diagnosis.shadows import fused_attention
from helpers import needs


@needs("torch", ">=2.13")
@pytest.mark.parametrize("key_heads, keys, is_causal, has_bias", [(4, 5, True, False), (2, 7, False, True)])
def test_attention_that_is_written_out_agrees_with_torchs(key_heads, keys, is_causal, has_bias):
    query, gradient = torch.randn(2, 2, 4, 5, 8)
    operands = [each.requires_grad_() for each in (query, *torch.randn(2, 2, key_heads, keys, 8))]
    bias = torch.randn(5, keys) if has_bias else None
    options = {"is_causal": is_causal, "scale": 0.3 if has_bias else None}
    result = torch.nn.functional.scaled_dot_product_attention(*operands, bias, enable_gqa=True, **options)
    arguments = {**dict(zip(["query", "key", "value"], operands)), "attn_bias": bias, **options}
    torch.testing.assert_close(fused_attention.written_out("flash", arguments), [result])
    gradients = fused_attention.written_out("flash_backward", {"grad_out": gradient, **arguments})
    torch.testing.assert_close(gradients, list(torch.autograd.grad(result, operands, gradient)))


@needs("torch", ">=2.13")
@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_cudas_attention_has_the_parameters_that_are_written_out(kernel):
    for suffix in "", "_backward":
        function = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention{suffix}").default
        parameters = operators.operator_for(function).parameters
        assert {"query", "key", "value", "dropout_p", "is_causal", "scale"} <= set(parameters)
        assert ("attn_bias" in parameters) == (kernel != "flash")
        assert parameters[0].startswith("grad_out" if suffix else "query")
