"""What is known about an operator from its schema, and about one call of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dtype_autofix.core.tensors import tensors_in
from dtype_autofix.diagnosis.notes import Notes
from dtype_autofix.intercept.guard import is_out_of_memory
from dtype_autofix.recording.records import Location

CASTS = ("to_copy", "copy")
_MOVING = """
    clone cat stack index index_select gather embedding where masked_fill masked_scatter index_put scatter
    constant_pad_nd repeat flip roll tril triu neg abs relu clamp clamp_min clamp_max maximum minimum max min amax amin
    topk sort nan_to_num slice_backward select_backward threshold_backward max_pool2d_with_indices
"""
MOVING = frozenset(_MOVING.split())
"""These only move values or pick among them."""
_KERNELS = ("CPU", "CUDA", "MPS", "XPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_VIEWS_THAT_MAKE_A_DTYPE = ("aten::lift_fresh", "aten::view.dtype")
_WRITTEN_UNDECLARED = ("running_mean", "running_var")
_COUNTS_WRITES = torch._C.DispatchKey.ADInplaceOrView
_ARGUMENTS_OF_A_RERUN = {"half_to_float": False, "non_blocking": False}


class Operator:
    """One overload of an operator. Its facts are worked out once, since every call needs them."""

    def __init__(self, function: Any) -> None:
        schema = function._schema
        library, _, name = schema.name.partition("::")
        writes = [bool(each.alias_info and each.alias_info.is_write) for each in schema.arguments]
        has_alias = any(each.alias_info for each in schema.returns) or name == "_unsafe_view"
        has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, function.name())
        undeclared = () if "backward" in name else _WRITTEN_UNDECLARED

        self.function = function
        self.kernel = function._op if type(function) is torch._ops.OpOverload else function
        """It does what `function` does, with one call of Python less."""
        self.run = self._run_and_count_writes if any(writes) and not has_kernel("ADInplaceOrView") else self.kernel
        """For the program's own calls, which autograd has to hear of."""
        self.name: str = name.removeprefix("_foreach").strip("_")
        """Without `_foreach_` and the underscores, so that all the forms of an operator share it."""
        self.parameters: tuple[str, ...] = tuple(each.name for each in schema.arguments)
        self.written = tuple(
            each for each, is_written in zip(self.parameters, writes) if is_written or each in undeclared
        )
        """The parameters that it may write to."""
        self.is_atens = library == "aten"
        self.is_a_view = has_alias and not any(writes) and function.name() not in _VIEWS_THAT_MAKE_A_DTYPE
        self.is_in_place = any(writes[:1])
        self.is_an_in_place_view = torch.Tag.inplace_view in function.tags
        self.is_for_lists = name.startswith(("_foreach_", "_fused_ad", "_fused_sgd"))
        self.is_composite = has_kernel("CompositeImplicitAutograd") and not any(map(has_kernel, _KERNELS))
        self.is_random = torch.Tag.nondeterministic_seeded in function.tags
        self.is_bitwise = self.name in ("bitwise_and", "bitwise_or", "bitwise_xor")
        self.makes_unwritten_memory = "empty" in self.name
        self.autocast_devices = tuple(device for device in ("cpu", "cuda") if has_kernel(f"Autocast{device.upper()}"))
        """Those on which autocast has a rule for it."""

    def _run_and_count_writes(self, *args: Any, **kwargs: Any) -> Any:
        """`_foreach_` and custom operators leave it to those inside them to raise the version of what they write.

        A mode turns that off, and autograd would then not notice that a saved tensor has been spoilt.
        """
        was_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded(_COUNTS_WRITES)
        torch._C._dispatch_tls_set_dispatch_key_excluded(_COUNTS_WRITES, False)
        try:
            return self.kernel(*args, **kwargs)
        finally:
            torch._C._dispatch_tls_set_dispatch_key_excluded(_COUNTS_WRITES, was_excluded)


_by_id: dict[int, tuple[Operator | None, Any]] = {}
"""Each entry holds its function, so that the id is not used again."""


def operator_for(function: Any) -> Operator | None:
    """None for what is not checked: collectives, the profiler's marks, and operators that take functions."""
    try:
        return _by_id[id(function)][0]
    except KeyError:
        return _by_id.setdefault(id(function), (Operator(function) if _is_checked(function) else None, function))[0]


def _is_checked(function: Any) -> bool:
    if not isinstance(function, torch._ops.OpOverload):
        return False
    library = function._schema.name.partition("::")[0]
    return (
        library not in ("prim", "profiler") and "c10d" not in library and torch._C._dispatch_has_kernel(function.name())
    )


class OperatorCall:
    """One call of an operator, or one row of a call of an operator for lists."""

    notes: list[Notes]
    """Those of the inputs."""
    tags: Sequence[Any] = ()
    """What the tags of the inputs were before the call. It is empty if none had one."""
    is_backward = False
    location: Location | None = None
    """Filled in when it is first needed."""
    overwritten: Tensor | None = None
    """A copy of what an in-place operator has overwritten, where a check may have to run the operator again."""
    sum_before: Tensor | None = None
    sample_before: Tensor | None = None
    has_a_subclass = False
    """Then `inputs` has the plain tensors inside those operands."""
    is_under_autocast: bool | None = None
    """It is only set for a call that has not come through the mode."""

    def __init__(self, operator: Operator, args: Any, kwargs: Any, listed: tuple[bool, ...] = ()) -> None:
        """`listed` tells which arguments have been taken out of a list."""
        self.operator, self.args, self.kwargs, self._listed = operator, args, kwargs, listed
        self.inputs: list[Tensor] = []
        """The tensors among the arguments, without `out`."""
        for value in (*args, *(value for name, value in kwargs.items() if name != "out")) if kwargs else args:
            if isinstance(value, Tensor):
                self.inputs.append(value)
            elif type(value) is list:
                self.inputs += [each for each in value if isinstance(each, Tensor)]

    def by_name(self) -> dict[str, Any]:
        return {**dict(zip(self.operator.parameters, self.args)), **self.kwargs}

    def tensors_called(self, names: Sequence[str]) -> list[Tensor]:
        return list(tensors_in(list(map(self.by_name().get, names)))) if names else []

    def unread_input(self) -> Tensor | None:
        """With beta=0, products such as `baddbmm` ignore their first operand, which is often unwritten memory."""
        return self.inputs[0] if self.kwargs.get("beta") == 0 and self.operator.is_atens and self.inputs else None

    def rows(self) -> list[OperatorCall]:
        """Split a call of an operator for lists into one for each position in them."""
        count = len(next(value for value in self.args if type(value) is list))
        listed = tuple(type(value) is list and len(value) == count for value in self.args)
        columns = [value if is_listed else [value] * count for value, is_listed in zip(self.args, listed)]
        return [OperatorCall(self.operator, row, self.kwargs, listed) for row in zip(*columns)]

    def tag_of_type(self, kind: type) -> Any:
        for tag in self.tags:
            if type(tag) is kind:
                return tag
        return None

    def constants(self) -> list[Any]:
        """The numbers among the arguments. Some releases hand them on as tensors."""
        return [
            each
            for each in self.args
            if type(each) in (int, float)
            or (isinstance(each, Tensor) and not each.dim() and each.dtype in (torch.float32, torch.float64))
        ]

    def can_run_again(self) -> bool:
        """Whether a second run would go unnoticed. An operator from outside torch may have effects of its own."""
        if self.has_a_subclass or not self.operator.is_atens:
            return False
        return not self.by_name().get("dropout_p") if "attention" in self.operator.name else not self.operator.is_random

    def with_operands(self, replace: Callable[[Tensor], Tensor], dtypes: Mapping[Any, Any]) -> OperatorCall:
        """The same call with each tensor replaced, and each `dtype` argument looked up in `dtypes`."""
        args = [_replaced(name, value, replace, dtypes) for name, value in zip(self.operator.parameters, self.args)]
        kwargs = {name: _replaced(name, value, replace, dtypes) for name, value in self.kwargs.items()}
        return OperatorCall(self.operator, args, kwargs, self._listed)

    def run(self) -> Sequence[Any] | None:
        """Run the call, and list its results. None where there is no kernel for its dtypes."""
        args = [[value] if is_listed else value for value, is_listed in zip(self.args, self._listed)] or self.args
        try:
            result = self.operator.kernel(*args, **self.kwargs)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            return None
        return self.args[:1] if self.operator.is_in_place else as_list(result)

    def run_in_wider_dtypes(self, dtypes: Mapping[Any, Any]) -> Sequence[Any] | None:
        """The results from wider copies of the operands, or None if they cannot be had."""
        if not self.can_run_again():
            return None

        def widened(tensor: Tensor) -> Tensor:
            as_it_was = self.overwritten if self.overwritten is not None and tensor is self.inputs[0] else tensor
            return as_it_was.to(dtypes.get(tensor.dtype, tensor.dtype), copy=True)

        return self.with_operands(widened, dtypes).run()


def as_list(result: Any) -> Sequence[Any]:
    """An operator's results, in a flat list. The backward of cuDNN's RNN returns a list among them."""
    return [each for part in result for each in as_list(part)] if isinstance(result, (list, tuple)) else [result]


def _replaced(name: str, value: Any, replace: Callable[[Tensor], Tensor], dtypes: Mapping[Any, Any]) -> Any:
    if isinstance(value, Tensor):
        return replace(value)
    if type(value) in (list, tuple):
        return [_replaced(name, each, replace, dtypes) for each in value]
    return dtypes.get(value, value) if type(value) is torch.dtype else _ARGUMENTS_OF_A_RERUN.get(name, value)
