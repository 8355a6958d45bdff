"""An operand that a repair has changed, and the template that changes it by hand."""

from __future__ import annotations

from typing import Any, NamedTuple

from dtype_autofix.core.events import Repair, dtype_name
from dtype_autofix.core.tensors import in_pieces, is_tensor

RELATIVE = "{}.to({dtype})"
"""A half dtype is the model's choice, which a flag may change, so it is read from a tensor that has it."""
METHODS = {"float32": "{}.float()", "float64": "{}.double()", "int64": "{}.long()", "bool": "{}.bool()"}
HARD_CODED = {**METHODS, "float16": "{}.half()", "bfloat16": "{}.bfloat16()", "int32": "{}.int()"}


class Cast(NamedTuple):
    """One operand, before and after a repair."""

    old: Any
    new: Any
    name: str
    """That of the operator's parameter."""
    repair: Repair

    @property
    def dtype(self) -> Any:
        """What `{dtype}` stands for."""
        return self.new.dtype if is_tensor(self.new) else self.repair.used

    def template(self) -> str:
        """The template for the edit, or "" where no short expression does all that the repair did."""
        how = self.repair.cast
        return how(self.old, self.new) if callable(how) else how or (plain(self.dtype) if is_tensor(self.old) else "")

    def is_done_by_its_template(self) -> bool:
        """Whether the template gives the new value. A repair may do more, as for labels that have wrapped around."""
        if self.repair.cast or type(self.new).__name__ not in ("Tensor", "Parameter"):
            return True
        from dtype_autofix.context import tracers  # It needs torch, and not every notice does.

        if tracers.values_are_hidden(self.old):  # A read would spoil a CUDA graph that is being captured.
            return self.old.dtype.is_signed
        pieces = in_pieces([self.old.detach(), self.new.detach()])
        try:
            return all(((old.to(self.dtype) == new) | new.isnan()).all() for old, new in pieces)
        except RuntimeError:  # Its values cannot be read, as under vmap.
            return True


def plain(dtype: Any) -> str:
    """The template for an ordinary cast."""
    return METHODS.get(dtype_name(dtype), RELATIVE)


def filled_in(template: str, name: str, dtype: Any) -> str:
    return template.replace("{}", name).replace("{dtype}", str(dtype)).replace("{torch}", "torch")
