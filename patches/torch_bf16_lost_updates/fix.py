"""Warns, once, where over half of the updates to bfloat16 weights are rounded away at the peak learning rate."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from dtype_autofix.authoring import Call, Change, Diagnostic, optimizers, values, warn_of

from . import PATCH
from .sample import Sample, is_adam

_STEPS_TO_MEASURE = 3
_STEPS_TO_WAIT_WITHOUT_A_SCHEDULER = 5
"""A warm-up that is written by hand may hold each rate for a few steps."""
_NEAR_THE_PEAK = 0.8
_OPT_IN = " Or set DTYPE_AUTOFIX_ENABLE=torch_bf16_master_weights, which keeps the model bfloat16."


class _Measurement:
    def __init__(self) -> None:
        self.rates: list[float] = []
        self.steps_since_a_rise = 0
        self.shares: list[float] = []
        self.sample: Sample | None = None


_measurements = WeakIdKeyDictionary()
"""By optimizer. None stands for one that has had its verdict."""


def changes(module: ModuleType) -> list[Change]:
    return [
        optimizers.before_update(_take_sample, when=_awaits_its_verdict),
        optimizers.after_step(_judge_sample, when=_is_being_measured),
    ]


def _awaits_its_verdict(optimizer: Any) -> bool:
    if optimizer not in _measurements:
        _measurements[optimizer] = _Measurement() if _groups_with_bfloat16(optimizer) else None
    return _is_being_measured(optimizer)


def _groups_with_bfloat16(optimizer: Any) -> list[dict[str, Any]]:
    return [group for group in optimizer.param_groups if any(w.dtype is torch.bfloat16 for w in group["params"])]


def _is_being_measured(optimizer: Any) -> bool:
    return _measurements.get(optimizer) is not None


def _take_sample(call: Call) -> None:
    optimizer = call.get("optimizer")
    groups, measurement = _groups_with_bfloat16(optimizer), _measurements[optimizer]
    _measurements[optimizer] = None  # If anything below raises, the optimizer is not looked at again.
    if not groups or not _rounds_its_updates(optimizer) or not all(_is_readable(group.get("lr")) for group in groups):
        return
    _measurements[optimizer] = measurement
    rates, planned = [float(group["lr"]) for group in groups], [_scheduled_peak(group) for group in groups]
    peaks = [max(rate, peak) for rate, peak in zip(rates, planned)]
    earlier, measurement.rates, measurement.sample = measurement.rates, rates, None
    if any(rate > max(before, peak) for rate, before, peak in zip(rates, earlier, planned)):
        measurement.steps_since_a_rise, measurement.shares = 0, []
    measurement.steps_since_a_rise += 1
    if measurement.steps_since_a_rise <= (1 if all(planned) else _STEPS_TO_WAIT_WITHOUT_A_SCHEDULER):
        return
    # Adam's update can be worked out for any rate. Any other has to be watched while the rate is near its peak.
    if is_adam(optimizer) or all(rate >= _NEAR_THE_PEAK * peak for rate, peak in zip(rates, peaks)):
        with torch.no_grad(), values.unobserved():
            measurement.sample = Sample(groups, peaks)
    elif rates < earlier:
        _give_verdict(optimizer, measurement)


def _rounds_its_updates(optimizer: Any) -> bool:
    """Other optimizers may keep float32 weights, carry the remainder over, or round at random."""
    if optimizers.stock_class_of(optimizer) is None:
        return type(optimizer).__module__.startswith("bitsandbytes.")
    # A stock optimizer's state is float32 only if it has been given master weights.
    state: Any = next((state for weight, state in optimizer.state.items() if weight.dtype is torch.bfloat16), {})
    return not any(torch.is_tensor(each) and each.dim() and each.dtype is torch.float32 for each in state.values())


def _is_readable(rate: Any) -> bool:
    return isinstance(rate, (int, float)) or (isinstance(rate, torch.Tensor) and values.read(rate) is not None)


def _scheduled_peak(group: dict[str, Any]) -> float:
    """torch's schedulers leave these in the group. 0 if there is none."""
    peak = float(group.get("max_lr", group.get("initial_lr", 0.0)))
    return 0.0 if peak >= 1 and "betas" in group else peak  # For Adam that is no rate, but a factor, as in Noam's.


def _judge_sample(call: Call) -> None:
    optimizer = call.get("optimizer")
    measurement = _measurements[optimizer]
    if measurement is None or measurement.sample is None:
        return
    sample, measurement.sample = measurement.sample, None
    with torch.no_grad(), values.unobserved():
        share = sample.share_lost(optimizer)
    measurement.shares.append(share)
    if len(measurement.shares) == _STEPS_TO_MEASURE:
        _give_verdict(optimizer, measurement)


def _give_verdict(optimizer: Any, measurement: _Measurement) -> None:
    _measurements[optimizer] = None
    share = sum(measurement.shares) / max(len(measurement.shares), 1)
    if share > 0.5:
        message = (
            f"{share:.0%} of {type(optimizer).__name__}'s updates to bfloat16 weights are rounded away at the peak "
            "learning rate, so the model learns far less than it should. Nothing has been changed."
        )
        by_hand = PATCH.advice.by_hand + (_OPT_IN if optimizers.stock_class_of(optimizer) else "")
        diagnostic = Diagnostic("warning", "the trainable weights", torch.bfloat16, message, by_hand)
        warn_of(PATCH.id, diagnostic, may_be_meant=True)
