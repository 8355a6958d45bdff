from dtype_autofix.core.registry import Advice

ADVICE = Advice(
    __name__,
    errors=(r"only bool and floating types of \w{1,60} are supported",),
    meaning="MultiheadAttention or a Transformer layer got an integer mask. It takes a bool one, where True hides.",
    by_hand=(
        "invert a tokenizer's mask, in which 1 keeps: key_padding_mask=attention_mask == 0. If a library calls this "
        "layer for you, it does any inverting itself, so pass it mask.bool()."
    ),
    left_alone="a tokenizer's 1 keeps a position and this layer's True hides it, so a cast could hide all the text.",
)
