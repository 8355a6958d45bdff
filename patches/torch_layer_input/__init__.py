import functools
from types import ModuleType
from typing import Any

from dtype_autofix.core.engine import Change
from dtype_autofix.core.registry import Advice, Patch, Releases
from dtype_autofix.core.wordings import FLOATS_DIFFER
from dtype_autofix.intercept.calls import tensors_in
from dtype_autofix.intercept.late import deferred
from dtype_autofix.intercept.rules import before, on_refusal

_PRODUCTS = {
    **dict.fromkeys(["nn.functional.linear", "conv1d", "conv2d", "conv3d"], "input weight bias"),
    **dict.fromkeys(["conv_transpose1d", "conv_transpose2d", "conv_transpose3d"], "input weight bias"),
}
_NORMS = {
    **dict.fromkeys(["layer_norm", "native_layer_norm"], "input normalized_shape weight bias"),
    **dict.fromkeys(["batch_norm", "instance_norm", "native_batch_norm"], "input weight bias running_mean running_var"),
    "group_norm": "input num_groups weight bias",
    "native_group_norm": "input weight bias",
    "rms_norm": "input normalized_shape weight",
}
_OTHERS = {
    **dict.fromkeys(["prelu", "Tensor.prelu"], "input weight"),
    **dict.fromkeys(["convolution", "conv_tbc"], "input weight bias"),
    **dict.fromkeys(["_C._nn.fractional_max_pool2d", "_C._nn.fractional_max_pool3d"], "input size output_size weight"),
    "bilinear": "input1 input2 weight bias",
    "embedding_bag": "weight indices offsets scale_grad_by_freq mode sparse per_sample_weights",
}
_RECURRENT = {kind + suffix: "" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for suffix in ("", "_cell")}
_FUSED = {"_transformer_encoder_layer_fwd": "src embed_dim num_heads qkv_weight"}


def _changes(torch: ModuleType) -> list[Change]:
    def is_mixed_on_the_cpu(*args: Any, **kwargs: Any) -> bool:
        if len(args) < 4 or not isinstance(args[0], torch.Tensor) or not args[0].is_cpu:
            return False
        weights = list(tensors_in(args[3])) or tensors_in(args[2])  # A packed sequence takes two arguments.
        return any(each.dtype is not args[0].dtype for each in weights)

    modules = "fix", "attention", "recurrent"
    fix, attention, recurrent = (functools.partial(deferred, f"{__name__}.{module}") for module in modules)
    return [
        *on_refusal(torch, _PRODUCTS, fix("cast_inputs"), fix("product_will_refuse"), spares_fallbacks=True),
        *on_refusal(torch, _NORMS, fix("cast_input_of_norm"), fix("norm_will_refuse"), spares_fallbacks=True),
        *on_refusal(torch, _OTHERS, fix("cast_inputs"), spares_fallbacks=True),
        *on_refusal(torch, {"addmm": "bias input weight"}, fix("cast_input_of_conv1d"), fix("product_will_refuse")),
        *on_refusal(torch, {"baddbmm": "mask query"}, attention("cast_mask")),
        *on_refusal(torch, _FUSED, attention("cast_source")),
        *on_refusal(torch.nn.RNNBase, "check_input", recurrent("pass_the_check")),
        *on_refusal(torch, _RECURRENT, recurrent("cast_input_and_state"), spares_fallbacks=True),
        # oneDNN's LSTM does not compare dtypes, and relies on the check that has just been passed.
        *before(torch, {"lstm": ""}, recurrent("cast_unchecked_input"), when=is_mixed_on_the_cpu),
    ]


PATCH = Patch(
    summary="Casts a float input to the dtype of its layer's weights.",
    affected={"torch": Releases("2.0")},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    changes=_changes,
    fails_with="must have the same dtype",
    advice=Advice(
        __name__,
        errors=(
            FLOATS_DIFFER["addmm"],
            FLOATS_DIFFER["old addmm"],
            FLOATS_DIFFER["conv"],
            FLOATS_DIFFER["norm"],
            FLOATS_DIFFER["any"],
            r"input must have the type torch\. \w{1,9}? , got type torch\. b?float",
            r"RNN input dtype \( torch\. b?float\d{2} \) does not match",
            r"Input and (?: parameter | hidden ) tensors are not the same dtype",
            r"prelu: Type promoting not supported",
            r"All tensors must have the same dtype, got input1",
        ),
        shared_errors=(FLOATS_DIFFER["mm"],),
        raised_in=(
            r"modules.(linear|conv|rnn|transformer)\.py | pytorch_utils\.py | in (layer|group|batch|instance|rms)_norm"
        ),
        meaning="a layer got an input of another float dtype than its weights.",
        by_hand="cast the input where it enters the model or the layer: x.to(layer.weight.dtype).",
        left_alone=("the input is cast only for plain weights, outside TorchScript, and where it stays finite."),
        keywords=(
            "lstm gru rnn recurrent linear conv conv1d conv2d convolution layernorm batchnorm norm "
            "multiheadattention transformer transformerencoder mat1 mat2 mismatch head"
        ),
    ),
)
