"""Draws again, in float32, where multinomial has picked a category of probability 0."""

from __future__ import annotations

import zlib
from types import ModuleType

import torch
from torch import Tensor

from dtype_autofix.authoring import Call, Change, Plan, Repair, after, casting, spellings, values

_SUBJECT = "a draw that picked a category of probability 0"
_REPAIR = Repair(_SUBJECT, torch.float16, torch.float32, cast="{}.float()", is_a_mismatch=False)


def changes(module: ModuleType) -> list[Change]:
    table = spellings(torch, "multinomial", "input num_samples replacement")
    return [after(torch, table, _draw_again, when=casting.is_float16_on_the_cpu)]


def _draw_again(call: Call) -> Plan | None:
    if call.tracer in ("graph", "jit") or not casting.is_plain(call.get("input")):
        return None
    replacement, count = bool(call.get("replacement")), call.get("num_samples")
    with torch.no_grad(), values.unobserved():
        probabilities, drawn = torch.atleast_2d(call.get("input")), torch.atleast_2d(call.result)
        is_wrong = probabilities.gather(1, drawn) == 0
        if not values.read(is_wrong.any()):
            return None
        rows = is_wrong.any(1)
        if not replacement:  # A call that asks for more categories than are possible has to get impossible ones.
            rows &= (probabilities != 0).sum(1) >= count
        if not rows.any():
            return None
        generator = _generator_apart_from(call.get("generator") or torch.default_generator)
        widened = probabilities[rows].float()
        again = torch.multinomial(widened, count, replacement, generator=generator)

    def write(result: Tensor) -> Tensor:
        drawn[rows] = torch.where(is_wrong[rows], again, drawn[rows]) if replacement else again
        return result

    return Plan([_REPAIR], finish=write, changed=[("input", call.get("input"), widened)])


def _generator_apart_from(generator: torch.Generator) -> torch.Generator:
    """The program's random stream stays as it is, and the same seed still gives the same draws."""
    return torch.Generator().manual_seed(zlib.crc32(bytes(generator.get_state().tolist())))
