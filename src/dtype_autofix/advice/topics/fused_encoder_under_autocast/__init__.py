from dtype_autofix.core.registry import Advice
from dtype_autofix.core.wordings import FLOATS_DIFFER

ADVICE = Advice(
    __name__,
    errors=(),
    shared_errors=(*FLOATS_DIFFER.values(),),
    raised_in=r"_transformer_encoder_layer_fwd | _native_multi_head_attention",
    meaning="the fused path of TransformerEncoder or MultiheadAttention got two dtypes, as it does under CPU autocast.",
    by_hand="turn that path off: torch.backends.mha.set_fastpath_enabled(False).",
    left_alone="the dtypes meet inside one C++ function, which no patch can reach.",
    keywords="fastpath fast path",
)
