"""The norms' parameters, and what each norm scales by."""

from __future__ import annotations

from dtype_autofix.authoring import Call, information

_STATISTICS = "input weight bias running_mean running_var training momentum eps"
BATCH_NORMS = dict.fromkeys(["batch_norm", "native_batch_norm"], _STATISTICS)
TABLE = {
    **dict.fromkeys(["layer_norm", "native_layer_norm"], "input normalized_shape weight bias eps"),
    **BATCH_NORMS,
    "instance_norm": _STATISTICS,
    "group_norm": "input num_groups weight bias eps",
    "native_group_norm": "input weight bias N C HxW num_groups eps",
    "rms_norm": "input normalized_shape weight",
}
_DEFAULT_EPS = 1e-5


def scaling_of(call: Call) -> information.Norm | None:
    """None for any other layer, and for an RMS norm, which subtracts no mean and so magnifies nothing."""
    name, dims = call.function.__name__, range(call.get("input").dim() if "eps" in call.names else 0)
    if not dims:
        return None
    eps = _DEFAULT_EPS if call.get("eps") is None else call.get("eps")
    if "layer_norm" in name:
        shape = call.get("normalized_shape")
        return information.Norm(tuple(dims[-(len(shape) if isinstance(shape, (list, tuple)) else 1) :]), eps)
    if "group_norm" in name:
        return information.Norm((*dims[2:], len(dims)), eps, groups=call.get("num_groups"))
    if not call.get("training"):
        return information.Norm((0, *dims[2:]), eps, running_variance=call.get("running_var"), is_by_feature=True)
    if name in BATCH_NORMS:
        return information.Norm((0, *dims[2:]), eps, is_by_feature=True)
    return information.Norm(tuple(dims[2:]), eps)
