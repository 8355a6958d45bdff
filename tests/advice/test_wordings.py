"""Pasted errors lead to the right page."""

import textwrap

import pytest

from dtype_autofix.advice import matching

pytestmark = pytest.mark.no_torch
WORDINGS = {
    "mat1 and mat2 must have the same dtype": "torch_layer_input",
    "mat1 and mat2 must have the same dtype, but got Float and BFloat16": "torch_layer_input",
    "mat1 and mat2 must have the same dtype, but got Long and Float": "integer_features",
    "self and mat2 must have the same dtype, but got Half and Char": "integer_matmul",
    "expected mat1 and mat2 to have the same dtype, but got: float != c10::Half": "torch_matmul",
    "expected m1 and m2 to have the same dtype, but got: float != c10::Float8_e4m3fn": "integer_matmul",
    "expected scalar type Half but found Float": "torch_layer_input",
    "expected scalar type Long but found Int": "torch_loss_dtypes",
    "Input type (torch.FloatTensor) and weight type (torch.HalfTensor) should be the same": "torch_layer_input",
    "Input type (torch.cuda.ByteTensor) and weight type (torch.cuda.FloatTensor) should be the same": "uint8_images",
    "\"_amp_foreach_non_finite_check_and_unscale_cuda\" not implemented for 'BFloat16'": "torch_grad_scaler",
    "\"nll_loss_forward_reduce_cuda_kernel_2d_index\" not implemented for 'Int'": "torch_loss_dtypes",
    "\"LayerNormKernelImpl\" not implemented for 'Half'": "torch_half_kernels",
    "invalid dtype for bias - should match query's dtype": "torch_sdpa_mask",
    "Input type (CUDAHalfType) and weight type (CUDAFloatType) should be the same": "torch_layer_input",
    "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.": "mps_dtypes",
    "BFloat16 is not supported on MPS": "mps_dtypes",
    "Trying to convert BFloat16 to the MPS backend but it does not have support for that dtype.": "mps_dtypes",
    "MPS BFloat16 is only supported on MacOS 14 or newer": "mps_dtypes",
    "Current CUDA Device does not support bfloat16. Please switch dtype to float16.": "gpu_without_bfloat16",
    "Bfloat16 is only supported on GPUs with compute capability of at least 8.0.": "gpu_without_bfloat16",
    "Your setup doesn't support bf16/gpu.": "gpu_without_bfloat16",
    "FlashAttention only support fp16 and bf16 data type": "flash_attention_float32",
    "Flash Attention 2.0 only supports torch.float16 and torch.bfloat16 dtypes.": "flash_attention_float32",
    "probability tensor contains either `inf`, `nan` or element < 0": "float16_overflow",
    "Minimum loss scale reached (0.0001).": "float16_overflow",
    "Could not set tensor of type c10::BFloat16 to a tensor of type float": "data_of_another_dtype",
    "\"nms_kernel\" not implemented for 'BFloat16'": "nms_on_bfloat16",
    "[enforce fail at pair.cc:446] op.preamble.length <= op.nbytes. 16 vs 8": "collective_dtypes",
    "Object of type float32 is not JSON serializable": "transformers_json",
}


@pytest.mark.parametrize("message", WORDINGS)
@pytest.mark.parametrize(
    "prefix", ["", "[rank12]: ", "[default0]:[rank0]: ", "3: ", "\x1b[36m(Worker pid=7)\x1b[0m ", "│ "]
)
def test_wordings_with_prefixes_colours_and_wrapped_lines(message, prefix):
    line = f"RuntimeError: {message}"
    for lines in [line], textwrap.wrap(line, 30), [line[start : start + 23] for start in range(0, len(line), 23)]:
        text = "\r\n".join(f"{prefix}\x1b[1;31m{each}\x1b[0m" for each in lines)
        assert matching.find(text)[0].id == WORDINGS[message]


def test_a_device_mismatch_is_not_a_dtype_error():
    assert not matching.find(
        "Input type (torch.FloatTensor) and weight type (torch.cuda.FloatTensor) should be the same"
    )
