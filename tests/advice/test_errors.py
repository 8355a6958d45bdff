"""Real errors from the installed torch lead to the right page, raised or pasted."""

import inspect
import traceback

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dtype_autofix.advice import lines, matching
from helpers import needs, passes, run, run_code, stands

FLOATS, IDS = torch.ones(2, 2), torch.ones(2, 2, dtype=torch.int64)
HALVES, IMAGE = FLOATS.bfloat16(), torch.ones(1, 2, 2, 2, dtype=torch.uint8)
OTHER_HALVES, HUGE = FLOATS.half(), FLOATS.double() * 1e300
ERRORS = [
    ("torch_matmul", lambda: HALVES @ OTHER_HALVES),
    ("torch_matmul", lambda: torch.einsum("ij,jk", HALVES, OTHER_HALVES)),
    ("torch_matmul", lambda: torch.bmm(HALVES[None], OTHER_HALVES[None])),
    ("torch_numpy_bf16", lambda: torch.Tensor.numpy.__wrapped__(HALVES)),
    ("torch_index_write", lambda: FLOATS.index_put((IDS[0],), HUGE)),
    ("torch_index_write", lambda: FLOATS.masked_scatter(IDS > 0, HUGE)),
    ("torch_index_write", lambda: FLOATS.index_add(0, IDS[0], HUGE)),
    ("torch_mixed_floats", lambda: HALVES.clone().lerp_(FLOATS, 0.5)),
    ("torch_half_kernels", lambda: torch.ops.aten.cdist(HALVES, HALVES)),
    ("torch_half_kernels", lambda: torch.ops.aten.linalg_inv(HALVES)),
    ("torch_narrow_ids", lambda: nn.Embedding(2, 2)(IDS.short() * 9)),
    ("torch_integer_clamp", lambda: IDS.clone().clamp_(0.5)),
    ("torch_layer_input", lambda: nn.LSTM(2, 2)(HUGE)),
    ("integer_padding_mask", lambda: nn.MultiheadAttention(2, 1)(FLOATS, FLOATS, FLOATS, IDS[0])),
    ("torch_mask_arithmetic", lambda: 1 - IDS.bool()),
    ("torch_integer_masks", lambda: torch.where(~IDS, FLOATS, FLOATS)),
    ("torch_fill_overflow", lambda: FLOATS.half().masked_fill(IDS > 0, 1e9)),
    ("torch_loss_dtypes", lambda: F.binary_cross_entropy_with_logits(FLOATS, IDS * 3)),
    ("torch_loss_dtypes", lambda: F.cross_entropy(FLOATS, FLOATS[0])),
    ("torch_layer_input", lambda: nn.Linear(2, 2, bias=False)(FLOATS.double() * 1e300)),
    ("torch_sdpa_mask", lambda: F.scaled_dot_product_attention(FLOATS, FLOATS, FLOATS, IDS * 2)),
    ("float_token_ids", lambda: nn.Embedding(2, 2)(HALVES)),
    ("float_token_ids", lambda: FLOATS[FLOATS]),
    ("integer_matmul", lambda: F.linear(FLOATS, IDS.to(torch.int8))),
    ("integer_features", lambda: nn.Linear(2, 2)(IDS)),
    ("integer_features", lambda: torch.bmm(IDS[None], FLOATS[None])),
    ("integer_features", lambda: nn.Conv1d(2, 2, 1)(IDS)),
    ("integer_features", lambda: nn.LSTM(2, 2)(IDS)),
    ("torch_matmul", lambda: F.cross_entropy(torch.bmm(HALVES[None], OTHER_HALVES[None])[0], IDS[0])),
    ("uint8_images", lambda: nn.Conv2d(2, 2, 1)(IMAGE)),
    ("uint8_images", lambda: nn.Conv2d(2, 2, 1, bias=False)(IMAGE)),
    ("fractions_into_integers", lambda: IDS.index_put((IDS[0],), FLOATS)),
    ("fractions_into_integers", lambda: IDS.clone().mul_(0.5)),
    ("torch_index_write", lambda: IDS.int().index_put((IDS[0],), IDS)),
    ("torch_index_write", lambda: IDS.int().index_add(0, IDS[0], IDS)),
    ("torch_integer_mean", lambda: torch.ops.aten.mean(IDS)),
    ("torch_integer_mean", lambda: torch.ops.aten.std(IDS)),
    ("missing_kernel", lambda: IDS.softmax(0)),
    ("mixed_floats", lambda: torch.ops.aten.conv1d(FLOATS[None], HALVES[..., None])),
]


@pytest.mark.parametrize(("page", "fault"), ERRORS)
def test_each_error_finds_its_page(page, fault):
    with stands() as caught:
        fault()
    assert lines.advice_for(caught.value)[-1].endswith(f"explain {page}")
    if page == "integer_features" and str(caught.value).endswith("must have the same dtype"):
        page = "torch_layer_input"  # The text of torch 2.0 names no dtype, so pasted, it gets the general page.
    assert matching.find("".join(traceback.format_exception(caught.type, caught.value, caught.tb)))[0].id == page


def advice_for(fault):
    with stands() as caught:
        fault()
    return "\n".join(lines.advice_for(caught.value))


def test_narrow_ids_are_not_taken_for_floats():
    ids = IDS.short()
    assert "ids is int16" in (said := advice_for(lambda: FLOATS[ids])) and "explain torch_narrow_ids" in said


def test_class_weights_are_not_taken_for_labels():
    message = "in cross_entropy\nRuntimeError: expected scalar type Float but found Double"
    assert "weight=weight.float()" in matching.find(f'File "/x/torch/nn/functional.py", line 1, {message}')[0].by_hand


def test_no_switch_is_promised_for_torchscript():
    unit = torch.jit.CompilationUnit("def invert(mask: Tensor):\n    return 1 - mask\n")
    assert "inside TorchScript" in (said := advice_for(lambda: unit.invert(IDS.bool()))) and "ENABLE" not in said


def test_an_error_that_stands_in_a_graph_says_why():
    assert "under torch.compile" in advice_for(lambda: torch.compile(lambda: IDS.softmax(0) + 1, backend="eager")())


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=work)",
        "multiprocessing.get_context('fork').Process(target=work)",
        "multiprocessing.get_context('spawn').Process(target=work)",
    ],
)
def test_an_error_that_ends_a_thread_or_a_worker(start, tmp_path):
    (script := tmp_path / "train.py").write_text(f"""
import multiprocessing, threading
def work():
    import torch
    torch.nn.Embedding(2, 2)(torch.ones(2))
if __name__ == "__main__":
    (worker := {start}).start()
    worker.join()
""")
    traceback, _, advice = passes(run(script)).stderr.partition("dtype-autofix:")
    assert "RuntimeError" in traceback and advice.count("explain float_token_ids") == 1


@pytest.mark.parametrize(
    "fault",
    [
        lambda: FLOATS @ torch.ones(3, 3),
        lambda: nn.Linear(3, 3)(FLOATS),
        lambda: {}[1],
        pytest.param(lambda: torch.multinomial(-FLOATS, 1), marks=needs("torch", ">=2.1")),
    ],
)
def test_other_errors_get_nothing(fault):
    with stands() as caught:
        fault()
    assert lines.advice_for(caught.value) == []


@needs("torch", ">=2.1")
@pytest.mark.parametrize(("weights", "is_advised"), [([-1.0, 1.0], False), ([float("nan"), 1.0], True)])
def test_sampling_gets_advice_only_for_nan_where_it_has_no_wrapper(weights, is_advised):
    sample, weights = inspect.unwrap(torch.multinomial), torch.tensor(weights)
    with stands(RuntimeError, match="probability tensor") as caught:
        sample(weights, 1)
    assert bool(lines.advice_for(caught.value)) is is_advised


@pytest.mark.slow
def test_the_traceback_and_the_exit_code_stay_and_advice_follows(tmp_path):
    (script := tmp_path / "train.py").write_text("import torch\n1 - torch.ones(2).bool()\n")
    off, on = run(script, DTYPE_AUTOFIX="off"), run(script)
    assert on.returncode == off.returncode == 1 and on.stderr.startswith(off.stderr)
    advice = on.stderr.removeprefix(off.stderr)
    assert all(line.startswith("dtype-autofix:") for line in advice.splitlines())
    assert "write ~mask" in advice and "DTYPE_AUTOFIX_ENABLE=torch_mask_arithmetic" in advice


@pytest.mark.slow
def test_another_hook_runs_and_a_disabled_patch_is_named():
    code = """
        import sys, torch
        assert sys.excepthook is sys.__excepthook__
        sys.excepthook = lambda *error: print("my hook", file=sys.stderr)
        torch.nn.Linear(2, 2)(torch.ones(2).double())
    """
    done = run_code(code, DTYPE_AUTOFIX_DISABLE="torch_layer_input")
    assert done.stderr.startswith("my hook\ndtype-autofix:") and "turned off by DTYPE_AUTOFIX_DISABLE" in done.stderr


@pytest.mark.slow
def test_the_interactive_prompt():
    done = run("-i", stdin="import torch\n1 - torch.ones(2).bool()\nprint('goes on')\n")
    assert done.stderr.count("inverted with ~") == 1 and "goes on" in done.stdout


@pytest.mark.slow
@needs("ipython")
def test_ipython(tmp_path):
    code = """
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        shell.run_cell("import torch; 1 - torch.ones(2).bool()")
        shell.run_cell("1 / 0")
        shell.run_cell("1 - torch.ones(2).bool()")
    """
    done = passes(run_code(code, IPYTHONDIR=tmp_path))
    assert done.stderr.count("inverted with ~") == 2 and "ZeroDivisionError" in done.stdout
