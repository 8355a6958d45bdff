import json
import re
import textwrap

import pytest

from dtype_autofix.advice import matching, pages
from dtype_autofix.core import registry
from helpers import ROOT, passes, run


def cli(*arguments, **options):
    return run("-m", "dtype_autofix", *arguments, **options)


def listed(sandbox, **variables):
    rows = json.loads(passes(sandbox.cli("list", "--json", **variables)).stdout)["patches"]
    return {row["id"]: row for row in rows}


def test_list_fits_80_columns_and_imports_no_library():
    done = passes(run("-X", "importtime", "-m", "dtype_autofix", "list"))
    assert max(map(len, done.stdout.splitlines())) <= 80 and "Programs that run on this Python" in done.stdout
    assert all(name in done.stdout for name in registry.patches())
    assert not {"torch", "transformers", "wrapt"} & {line.split()[-1] for line in done.stderr.splitlines()}


def test_list_says_why(sandbox):
    assert listed(sandbox)["toy_halved"]["active"] and listed(sandbox)["torch_mask_arithmetic"]["state"] == "opt-in"
    assert "DISABLE" in listed(sandbox, DTYPE_AUTOFIX_DISABLE="toy_halved")["toy_halved"]["reason"]
    sandbox.release("1.9")
    assert "toy is newer than any tested (1.5)" in sandbox.cli("list").stdout
    sandbox.release("2.1")
    assert listed(sandbox)["toy_halved"]["reason"] == "toy 2.1 is outside >=1.0,<2"
    for name in "toy", "toy.dist-info":
        (sandbox.folder / name).rename(sandbox.folder / f"gone-{name}")
    assert listed(sandbox)["toy_halved"]["reason"] == "toy is not installed"


@pytest.mark.parametrize(("version", "state"), [("1.0", "active"), ("1.2", "active"), ("1.4", "unaffected")])
def test_a_patch_is_unaffected_where_none_of_its_parts_applies(sandbox, version, state):
    path = sandbox.folder / "dtype_autofix/patches/toy_halved/__init__.py"
    parts = 'parts={"a": {"toy": "<1.2"}, "b": {"toy": "<1.4"}}'
    path.write_text(path.read_text().replace('"never."),', f'"never."), {parts}'))
    sandbox.release(version)
    assert listed(sandbox)["toy_halved"]["state"] == state
    assert ("Not needed here: a." in sandbox.cli("list").stdout) == (version == "1.2")


@pytest.mark.parametrize(
    ("check", "verdict", "code"),
    [
        ("assert answer == 42, 'wrong'", "repaired", 0),
        ("pass", "not needed", 0),
        ("assert answer == 7, 'wrong'", "not repaired", 1),
        ("assert answer == 21", "harmed", 1),
        ("import missing", "inconclusive", 0),
    ],
)
def test_verify(sandbox, check, verdict, code):
    sandbox.write(
        "dtype_autofix/patches/toy_halved/reproduce.py", f"import toy.first as t; answer = t.answer()\n{check}"
    )
    done = sandbox.cli("verify", "toy_halved")
    assert (done.stdout.splitlines()[0], done.returncode) == (f"toy_halved: {verdict}", code)
    assert ("off: AssertionError: wrong" in done.stdout) == ("wrong" in check) and "[1/1]" in done.stderr
    assert json.loads(sandbox.cli("verify", "toy_halved", "--json").stdout)["results"][0]["verdict"] == verdict


@pytest.mark.parametrize("command", ["verify", "explain"])
def test_an_unknown_id_names_the_nearest(command):
    done = cli(command, "torch_sdpa_msk")
    assert done.returncode and "Did you mean torch_sdpa_mask?" in done.stderr


def test_explain_takes_an_id_a_message_or_standard_input():
    message = "TypeError: Got unsupported ScalarType BFloat16"
    page = passes(cli("explain", "torch_numpy_bf16")).stdout
    assert page == cli("explain", message).stdout == cli("explain", stdin=message).stdout and "## Example" in page
    done = cli("explain", "mat1 and mat2 shapes cannot be multiplied (2x2 and 3x3)")
    assert (done.returncode, done.stdout) == (1, "") and "no known dtype error" in done.stderr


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


@pytest.mark.parametrize(
    ("typed", "page"),
    [
        ("nan", "float16_overflow"),
        ("My loss is NaN in fp16!", "float16_overflow"),
        ("LSTM", "torch_layer_input"),
        ("flash attention", "flash_attention_float32"),
        ("Apple MPS", "mps_dtypes"),
        ("LSTM: Expected input to be 2D or 3D", None),
        ("is", None),
    ],
)
def test_explain_takes_keywords(typed, page):
    done = cli("explain", typed)
    assert done.stdout.startswith(f"# {page}\n") if page else done.returncode == 1


def test_the_public_names_load_on_demand():
    code = """
import sys, importlib.metadata, dtype_autofix
assert [name for name in sys.modules if name.startswith("dtype_autofix")] == ["dtype_autofix"]
from dtype_autofix import Status, StrictModeError
assert issubclass(StrictModeError, RuntimeError) and dtype_autofix.status().keys() == Status.__annotations__.keys()
assert dtype_autofix.__version__ == importlib.metadata.version("dtype-autofix") and not hasattr(dtype_autofix, "x")
"""
    passes(run("-c", code))


def test_verify_calls_a_warning_a_warning_in_its_table_only(sandbox):
    path = sandbox.folder / "dtype_autofix/patches/toy_halved/__init__.py"
    path.write_text(path.read_text().replace('"never."),', '"never."), only_warns=True'))
    sandbox.write(path.with_name("reproduce.py"), "import toy.first as t; assert t.answer() == 42, 'wrong'")
    assert sandbox.cli("verify", "toy_halved").stdout.startswith("toy_halved: warned")
    assert '"verdict": "warned"' in sandbox.cli("verify", "toy_halved", "--json").stdout


def test_a_device_mismatch_is_not_a_dtype_error():
    assert not matching.find(
        "Input type (torch.FloatTensor) and weight type (torch.cuda.FloatTensor) should be the same"
    )


@pytest.mark.parametrize(
    ("version", "message", "page"),
    [
        ("0.15.2", "argument #1 'indices' to have one of the following scalar types: Long", "deepspeed_auto_cast"),
        ("0.15.3", "argument #1 'indices' to have one of the following scalar types: Long", "float_token_ids"),
        ("0.19.2", "expected scalar type BFloat16 but found Float", "deepspeed_fp32_buffers"),
        ("0.19.1", "expected scalar type BFloat16 but found Float", "mixed_floats"),
    ],
)
def test_deepspeeds_faults_go_by_its_frames_and_its_version(sandbox, version, message, page):
    sandbox.write("deepspeed.dist-info/METADATA", f"Name: deepspeed\nVersion: {version}\n")
    text = f'File "/x/deepspeed/runtime/engine.py", line 1\nFile "model.py", line 2\nRuntimeError: {message}'
    assert sandbox.cli("explain", text).stdout.startswith(f"# {page}\n")


@pytest.mark.parametrize("advice", pages.all_advice().values(), ids=pages.all_advice())
def test_every_folder_keeps_the_contract(advice):
    headings = [line for line in (advice.folder / "README.md").read_text().splitlines() if line.startswith("#")]
    patch = registry.patches().get(advice.id)
    sections = ["Symptom", "Cause", *(["Repair"] if patch else []), "Left alone", "Fix by hand"]
    assert headings == [f"# {advice.id}", *(f"## {section}" for section in sections)]
    assert f"{advice.id}/README.md" in (ROOT / ("README.md" if patch else "docs/advice.md")).read_text()
    patterns = " ".join([*advice.errors, *advice.shared_errors])
    assert not re.search(r"(?<!\\)[*+]|,}", patterns), "an unbounded repetition"
    assert not re.search(r"\\[A-Z]", patterns), "an escape that means something else in lower case"
    if patch:
        assert (advice.folder / "reproduce.py").is_file() and patch.tested.keys() == patch.affected.keys()
        assert patch.id.partition("_")[0] == patch.targets[0].partition(".")[0]
        assert "dtype_autofix.patches" not in "".join(path.read_text() for path in advice.folder.glob("*.py"))


def test_the_readme_quotes_the_pth_line():
    assert (ROOT / "src/dtype_autofix.pth").read_text() in (ROOT / "README.md").read_text()


def test_a_name_that_is_nothing_like_an_id_gets_no_suggestion():
    done = run("-m", "dtype_autofix", "verify", "nope")
    assert done.returncode == 2 and "Did you mean" not in done.stderr and "dtype-autofix list" in done.stderr
