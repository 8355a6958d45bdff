"""Tells the products that are a layer's own from the others. A layer's input takes the dtype of its weights."""

from __future__ import annotations

from typing import Any

from dtype_autofix.core.tensors import tensors_in
from dtype_autofix.intercept.calls import Call
from dtype_autofix.source import stack, statements

# GPT-2's Conv1D, in its two homes.
_HOMES_OF_CONV1D = ("transformers.pytorch_utils", "transformers.modeling_utils")
_traced_conv1d_weights: set[tuple[Any, ...]] = set()


def is_conv1d(call: Call) -> bool:
    """A graph no longer shows who made a call, so the weights that were seen while it was traced are remembered."""
    if call.function.__name__ != "addmm" or call.kwargs or len(tensors := list(tensors_in(call.args))) != 3:
        return False
    statement, (bias, _, weight) = statements.calling_statement(), tensors
    weights = (str(weight.shape), weight.dtype, bias.dim(), bias.dtype)
    if statement.module in _HOMES_OF_CONV1D:
        _traced_conv1d_weights.update([weights] if call.tracer else [])
        return True
    return statement.is_in_a_graph and weights in _traced_conv1d_weights


def adds_an_attention_mask(call: Call) -> bool:
    is_from_the_layer = stack.nearest_outside().f_code.co_name == "multi_head_attention_forward"
    return is_from_the_layer and call.function.__name__ == "baddbmm"
