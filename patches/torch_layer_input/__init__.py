from dtype_autofix.authoring import Advice, Patch, wordings

PATCH = Patch(
    summary="Casts a float input to the dtype of its layer's weights.",
    affected={"torch": ">=2.0"},
    tested={"torch": "2.16.0"},
    targets=("torch",),
    fails_with="must have the same dtype",
    advice=Advice(
        __name__,
        errors=(
            wordings.FLOATS_DIFFER["addmm"],
            wordings.FLOATS_DIFFER["old addmm"],
            wordings.FLOATS_DIFFER["conv"],
            wordings.FLOATS_DIFFER["norm"],
            wordings.FLOATS_DIFFER["any"],
            r"input must have the type torch\. \w{1,9}? , got type torch\. b?float",
            r"RNN input dtype \( torch\. b?float\d{2} \) does not match",
            r"Input and (?: parameter | hidden ) tensors are not the same dtype",
            r"prelu: Type promoting not supported",
            r"All tensors must have the same dtype, got input1",
        ),
        shared_errors=(wordings.FLOATS_DIFFER["mm"],),
        raised_in=(
            r"modules.(linear|conv|rnn|transformer)\.py | pytorch_utils\.py | in (layer|group|batch|instance|rms)_norm"
        ),
        meaning="a layer got an input of another float dtype than its weights.",
        by_hand="cast the input where it enters the model or the layer: x.to(layer.weight.dtype).",
        left_alone=("the input is cast only for plain weights, outside TorchScript, and where its values survive."),
        keywords=(
            "lstm gru rnn recurrent linear conv conv1d conv2d convolution layernorm batchnorm norm "
            "multiheadattention transformer transformerencoder mat1 mat2 mismatch head"
        ),
    ),
)
