from dtype_autofix.core.registry import Advice

ADVICE = Advice(
    __name__,
    errors=(
        r"FSDP expects uniform (?: original parameter | reduce ) dtype",
        r"FSDP reduce-scatter expects uniform gradient dtype",
    ),
    meaning="the parameters that one call of fully_shard takes are gathered and reduced together, in one dtype.",
    by_hand="call fully_shard on each layer of the odd dtype before the model, or call model.float() before it.",
    left_alone="the model may be meant to keep two dtypes or one, and each choice trains differently.",
    fixes={
        r"gradient dtype": (
            "give fully_shard a MixedPrecisionPolicy with a param_dtype and a reduce_dtype, or call fully_shard on "
            "each layer of the odd dtype before the model."
        )
    },
    keywords="fsdp fsdp2 uniform",
)
