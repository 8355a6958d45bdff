from dtype_autofix.authoring import Advice, Patch

PATCH = Patch(
    summary="Lets FSDP1 shard bitsandbytes 4-bit weights without corrupting them.",
    affected={"torch": ">=2.1", "bitsandbytes": ""},
    tested={"torch": "2.16.0", "bitsandbytes": "0.50.2"},
    targets=("torch.distributed.fsdp.fully_sharded_data_parallel",),
    fails_with="Cannot flatten integer dtype|Must flatten tensors with uniform dtype",
    advice=Advice(
        __name__,
        errors=(
            r"Cannot flatten integer dtype tensors",
            r"Must flatten tensors with uniform dtype",
            r"Integer parameters are unsupported",
        ),
        meaning=(
            "FSDP1 joins a unit's weights into one float tensor, so they need one dtype. 4-bit weights are uint8 "
            "by default."
        ),
        by_hand=("set bnb_4bit_quant_storage to the model's dtype, and wrap with peft's fsdp_auto_wrap_policy."),
        left_alone=(
            "only units that hold 4-bit weights are rearranged. Give the others one dtype, or units of their own."
        ),
        keywords="fsdp qlora bitsandbytes 4 bit",
    ),
)
