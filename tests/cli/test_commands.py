"""The commands `list`, `verify` and `explain`."""

import json

import pytest

from dtype_autofix.core import registry
from helpers import passes, run

pytestmark = pytest.mark.no_torch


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


def test_list_indents_a_line_that_goes_on(sandbox):
    sandbox.release("2.1+" + "local" * 12)
    lines = sandbox.cli("list").stdout.partition("\n\n")[2].rpartition("\n\n")[0].splitlines()
    assert any(line.startswith(" " * 28) for line in lines)
    assert all(line.startswith((" ", *registry.patches(), "toy_halved")) for line in lines)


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


def test_verify_calls_a_warning_a_warning_in_its_table_only(sandbox):
    path = sandbox.folder / "dtype_autofix/patches/toy_halved/__init__.py"
    path.write_text(path.read_text().replace('"never."),', '"never."), only_warns=True'))
    sandbox.write(path.with_name("reproduce.py"), "import toy.first as t; assert t.answer() == 42, 'wrong'")
    assert sandbox.cli("verify", "toy_halved").stdout.startswith("toy_halved: warned")
    assert '"verdict": "warned"' in sandbox.cli("verify", "toy_halved", "--json").stdout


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


def test_a_name_that_is_nothing_like_an_id_gets_no_suggestion():
    done = run("-m", "dtype_autofix", "verify", "nope")
    assert done.returncode == 2 and "Did you mean" not in done.stderr and "dtype-autofix list" in done.stderr
