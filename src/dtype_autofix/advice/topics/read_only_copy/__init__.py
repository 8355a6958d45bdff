from dtype_autofix.core.registry import Advice
from dtype_autofix.output import counts

ADVICE = Advice(
    __name__,
    errors=(r"(?: array | assignment destination ) is read-only",),
    meaning="NumPy was given a read-only float32 copy of a bfloat16 tensor, and this may be a write to that copy.",
    by_hand="call tensor.float().numpy(), which can be written to. To change the tensor itself, write to it in torch.",
    left_alone="a write to the copy would never reach the tensor, and the program may rely on that.",
    applies=lambda error, operands: counts.by_patch()["torch_numpy_bf16"] > 0,
    keywords="readonly writeable writable",
)
