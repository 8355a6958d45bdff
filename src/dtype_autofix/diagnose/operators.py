"""What the checks need to know about an operator, and about one call of it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_autofix.context import tracers
from dtype_autofix.core.tensors import tensors_in
from dtype_autofix.diagnose import findings

_KERNELS = ("CPU", "CUDA", "MPS", "XPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_MAKING_A_DTYPE = ("aten::lift_fresh", "aten::view.dtype")
_WRITTEN_UNDECLARED = ("running_mean", "running_var")
CASTS = ("to_copy", "copy")
_MOVING = """
    clone cat stack index index_select gather embedding where masked_fill masked_scatter index_put scatter
    constant_pad_nd repeat flip roll tril triu neg abs relu clamp clamp_min clamp_max maximum minimum max min amax amin
    topk sort nan_to_num slice_backward select_backward threshold_backward max_pool2d_with_indices
"""
MOVING = frozenset(_MOVING.split())
"""These only move values or pick among them."""


class Operator(NamedTuple):
    function: Any
    name: str
    """Without `_foreach_` and the underscores, so that all the forms of an operator share it."""
    is_atens: bool
    is_a_view: bool
    is_in_place: bool
    is_for_lists: bool
    is_composite: bool
    is_random: bool
    autocast_devices: tuple[str, ...]
    """Those on which autocast has a rule for it."""
    is_an_in_place_view: bool
    parameters: tuple[str, ...]
    written: tuple[str, ...]
    """The parameters that it may write to."""

    def by_name(self, args: Any, kwargs: Any) -> dict[str, Any]:
        return {**dict(zip(self.parameters, args)), **kwargs}


_by_id: dict[int, Operator | None] = {}


def of(function: Any) -> Operator | None:
    """None for what is not watched: collectives, the profiler's marks, and operators that take functions."""
    try:
        return _by_id[id(function)]
    except KeyError:
        return _by_id.setdefault(id(function), _describe(function))


def _describe(function: Any) -> Operator | None:
    schema = getattr(function, "_schema", None)
    if not isinstance(function, torch._ops.OpOverload) or schema is None:
        return None
    library, _, name = schema.name.partition("::")
    if library in ("prim", "profiler") or "c10d" in library or not torch._C._dispatch_has_kernel(function.name()):
        return None
    writes = [bool(each.alias_info and each.alias_info.is_write) for each in schema.arguments]
    has_alias = any(each.alias_info for each in schema.returns) or name == "_unsafe_view"
    parameters = tuple(each.name for each in schema.arguments)
    undeclared = () if "backward" in name else _WRITTEN_UNDECLARED

    def has_kernel(key: str) -> bool:
        return torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), key)

    return Operator(
        function,
        name.removeprefix("_foreach").strip("_"),
        is_atens=library == "aten",
        is_a_view=has_alias and not any(writes) and function.name() not in _MAKING_A_DTYPE,
        is_in_place=any(writes[:1]),
        is_for_lists=name.startswith(("_foreach_", "_fused_ad", "_fused_sgd")),
        is_composite=has_kernel("CompositeImplicitAutograd") and not any(map(has_kernel, _KERNELS)),
        is_random=torch.Tag.nondeterministic_seeded in function.tags,
        autocast_devices=tuple(device for device in ("cpu", "cuda") if has_kernel(f"Autocast{device.upper()}")),
        is_an_in_place_view=torch.Tag.inplace_view in function.tags,
        parameters=parameters,
        written=tuple(each for each, is_written in zip(parameters, writes) if is_written or each in undeclared),
    )


def device_type_of(args: Any) -> str | None:
    return next((tensor.device.type for tensor in tensors_in(args)), None)


def are_dense(values: Any) -> bool:
    return all(value.layout is torch.strided and not value.is_nested for value in values if isinstance(value, Tensor))


def is_readable(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_nested or value.is_meta:
        return False
    if value.is_cuda and torch.cuda.is_current_stream_capturing():
        findings.cannot_watch("CUDA graphs")
        return False
    return not (tracers.is_symbolic(value) or value.is_quantized or value._is_zerotensor())


def is_plain(value: Any) -> bool:
    """Readable, and of no subclass that could run code of its own."""
    return type(value) in (Tensor, torch.nn.Parameter) and is_readable(value)


class Step:
    """One call of an operator. An operator for lists makes one for each of their tensors."""

    before: Tensor | None = None
    """A copy of what an in-place operator has overwritten, where a check may have to redo the operator."""
    sum_before: Tensor | None = None
    sample: Tensor | None = None
    output_index = 0
    """Which of the operator's results is being checked."""

    def __init__(self, operator: Operator, args: Any, kwargs: Any, listed: tuple[bool, ...] = ()) -> None:
        self.operator, self.args, self.kwargs, self.listed = operator, args, kwargs, listed
        self.inputs: list[Tensor] = []
        for value in (*args, *(value for name, value in kwargs.items() if name != "out")) if kwargs else args:
            if isinstance(value, Tensor):
                self.inputs.append(value)
            elif type(value) is list:
                self.inputs += [each for each in value if isinstance(each, Tensor)]
        self.tags: list[Any] = []

    def constants(self) -> Iterator[float]:
        """Its numbers. Some releases hand them on as tensors."""
        for value in self.args:
            if isinstance(value, Tensor) and not value.dim() and value.dtype in (torch.float32, torch.float64):
                yield value.item()
            elif type(value) in (int, float):
                yield value

    def copy_what_out_overwrites(self) -> None:
        """So that the operator can be redone."""
        out = self.kwargs["out"]
        if isinstance(out, Tensor) and out.element_size() <= 2:
            self.args = [each.clone() if each is out else each for each in self.args]

    def outputs_in(self, result: Any, index: int) -> Iterator[Tensor]:
        """Beside its result, a forward may return statistics and work space, which can hold anything."""
        if self.operator.is_in_place:
            outputs = self.inputs[:1]
        elif not isinstance(result, (tuple, list)):
            outputs = [result]
        elif self.operator.is_for_lists:
            outputs = list(result[index : index + 1])
        else:
            outputs = list(result if "backward" in self.operator.name else result[:1])
        for position, output in enumerate(outputs):
            if is_readable(output):
                self.output_index = position
                yield output

    def redo(self, narrow: tuple[torch.dtype, ...], wide: torch.dtype) -> Any:
        """The result from wider copies of the operands. None where running the operator again could be noticed."""
        operator = self.operator
        if not operator.is_atens or (operator.is_random and not self._is_attention_without_dropout()):
            return None

        def widened(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.to(wide if value.dtype in narrow else value.dtype, copy=True)
            if type(value) is list:
                return list(map(widened, value))
            return wide if isinstance(value, torch.dtype) and value in narrow else value

        args = [widened(value) for value in (self.args if self.before is None else (self.before, *self.args[1:]))]
        listed = [[value] if is_listed else value for value, is_listed in zip(args, self.listed)]
        try:
            result = operator.function(*(listed or args), **{k: widened(v) for k, v in self.kwargs.items()})
        except RuntimeError:  # Some kernels exist only for the narrow dtype.
            return None
        return args[0] if operator.is_in_place else result

    def _is_attention_without_dropout(self) -> bool:
        return "attention" in self.operator.name and not any(type(each) is float and each for each in self.args)


def steps_of(operator: Operator, args: Any, kwargs: Any) -> list[Step]:
    if operator.is_for_lists:
        listed = tuple(type(value) is list and len(value) == len(args[0]) for value in args)
        rows = (
            [value[i] if is_listed else value for value, is_listed in zip(args, listed)] for i in range(len(args[0]))
        )
        steps = [Step(operator, row, kwargs, listed) for row in rows]
    elif "empty" in operator.name:  # Its operand gives no values, and may be on the meta device.
        steps = [Step(operator, (), {})]
    else:
        steps = [Step(operator, args, kwargs)]
    return [] if any(not is_readable(each) for step in steps for each in step.inputs) else steps
