from dtype_autofix.core.registry import Advice

ADVICE = Advice(
    __name__,
    errors=(
        r"Expected (?: weight | bias | running_mean | running_var ) to have type \w{1,20} but got",
        r"does not equal [\w.]{1,40} \(while checking arguments for cudnn_batch_norm",
    ),
    meaning="CUDA's batch norm takes weights of its input's dtype, or float32 ones for a half-precision input.",
    by_hand="keep the norm in float32 with norm.float(), or cast its input with x.to(norm.weight.dtype).",
    left_alone="the call is out of the patches' reach, or the norm's own tensors differ in dtype.",
    keywords="batchnorm cudnn expected weight type",
)
