from dtype_autofix.core.registry import Advice

ADVICE = Advice(
    __name__,
    errors=(r"nms_kernel . not implemented for . (?: BFloat16 | Half )", r"dets should have the same type as scores"),
    meaning="torchvision's nms got boxes in half precision, or boxes and scores of two dtypes.",
    by_hand="cast before the call: batched_nms(boxes.float(), scores.float(), labels, threshold).",
    left_alone="batched_nms has already rounded the offsets that keep the classes apart, so boxes would be lost.",
    keywords="batched torchvision boxes",
)
