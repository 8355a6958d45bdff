from dtype_autofix.core.registry import Advice

ADVICE = Advice(
    __name__,
    errors=(r"BCELoss are unsafe to autocast",),
    meaning="autocast forbids a binary cross-entropy of probabilities, whose gradient can overflow float16.",
    by_hand="drop the model's last sigmoid, and use binary_cross_entropy_with_logits or BCEWithLogitsLoss.",
    left_alone="the sigmoid has already rounded the probabilities, so the fix is in the model.",
    keywords="bceloss binary cross entropy unsafe sigmoid",
)
