from dtype_autofix.authoring import Advice, Patch

PATCH = Patch(
    summary="Keeps the config's dtype a torch.dtype after save_pretrained.",
    affected={"transformers": ">=4.9"},
    tested={"transformers": "5.27.1"},
    targets=("transformers.modeling_utils",),
    fails_with=r"zeros\(\)",
    advice=Advice(
        __name__,
        errors=(
            r"Invalid device string: .(?:b?float\d{1,3})",
            r"argument .dtype. must be torch.dtype, not str",
            r"received an invalid combination of arguments - got \( [^)]{0,200} dtype=str",
            r"at start of device string: b?float\d{1,3}",
        ),
        meaning=("torch got a dtype's name as text. save_pretrained turns the config's dtype into text."),
        by_hand=(
            "use model.dtype, or keep the config's dtype in a variable before saving. For other text, "
            "getattr(torch, name)."
        ),
        left_alone=("this text did not come from save_pretrained in this process, and torch itself takes no names."),
        keywords="save pretrained config checkpoint",
    ),
)
