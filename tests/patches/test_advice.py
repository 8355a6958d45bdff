"""Real errors from the installed torch lead to the right page, raised or pasted."""

import traceback

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dtype_autofix.advice import crashes, matching
from helpers import needs, passes, run, run_code

FLOATS, IDS = torch.ones(2, 2), torch.ones(2, 2, dtype=torch.int64)
HALVES, IMAGE = FLOATS.bfloat16(), torch.ones(1, 2, 2, 2, dtype=torch.uint8)
ERRORS = [
    ("torch_matmul", lambda: FLOATS @ HALVES),
    ("torch_matmul", lambda: torch.einsum("ij,jk", FLOATS, HALVES)),
    ("torch_matmul", lambda: torch.bmm(FLOATS[None], HALVES[None])),
    ("torch_numpy_bf16", lambda: HALVES.numpy()),
    ("torch_index_write", lambda: FLOATS.index_put((IDS[0],), HALVES)),
    ("torch_index_write", lambda: FLOATS.masked_scatter(IDS > 0, HALVES)),
    ("torch_index_write", lambda: FLOATS.index_add(0, IDS[0], HALVES)),
    ("torch_mask_arithmetic", lambda: 1 - IDS.bool()),
    ("torch_mask_arithmetic", lambda: torch.where(~IDS, FLOATS, FLOATS)),
    ("torch_fill_overflow", lambda: FLOATS.half().masked_fill(IDS > 0, -1e9)),
    ("torch_loss_dtypes", lambda: F.binary_cross_entropy_with_logits(FLOATS, IDS * 3)),
    ("torch_loss_dtypes", lambda: F.cross_entropy(FLOATS, FLOATS[0])),
    ("torch_layer_input", lambda: nn.Linear(2, 2, bias=False)(FLOATS.double() * 1e300)),
    ("torch_sdpa_mask", lambda: F.scaled_dot_product_attention(FLOATS, FLOATS, FLOATS, IDS * 2)),
    ("float_token_ids", lambda: nn.Embedding(2, 2)(HALVES)),
    ("float_token_ids", lambda: FLOATS[FLOATS]),
    ("integer_matmul", lambda: F.linear(FLOATS, IDS.to(torch.int8))),
    ("uint8_images", lambda: nn.Conv2d(2, 2, 1)(IMAGE)),
    ("uint8_images", lambda: nn.Conv2d(2, 2, 1, bias=False)(IMAGE)),
    ("fractions_into_integers", lambda: IDS.index_put((IDS[0],), FLOATS)),
    ("fractions_into_integers", lambda: IDS.clone().mul_(0.5)),
    ("missing_kernel", lambda: torch.cdist(HALVES, HALVES)),
    ("missing_kernel", lambda: torch.linalg.inv(HALVES)),
    ("mixed_floats", lambda: torch.lerp(FLOATS, HALVES, 0.5)),
    ("mixed_floats", lambda: nn.LSTM(2, 2)(FLOATS.double())),
]


@pytest.mark.parametrize(("page", "fault"), ERRORS)
def test_each_error_finds_its_page(page, fault):
    with pytest.raises(Exception) as caught:
        fault()
    assert crashes.advice_for(caught.value)[-1].endswith(f"explain {page}")
    assert matching.find("".join(traceback.format_exception(caught.type, caught.value, caught.tb)))[0].id == page


@pytest.mark.parametrize("fault", [lambda: FLOATS @ torch.ones(3, 3), lambda: nn.Linear(3, 3)(FLOATS), lambda: {}[1]])
def test_other_errors_get_nothing(fault):
    with pytest.raises(Exception) as caught:
        fault()
    assert crashes.advice_for(caught.value) == []


def test_the_traceback_and_the_exit_code_stay_and_advice_follows(tmp_path):
    (script := tmp_path / "train.py").write_text("import torch\ntorch.ones(2).bfloat16().numpy()\n")
    off, on = run(script, DTYPE_AUTOFIX="off"), run(script)
    assert on.returncode == off.returncode == 1 and on.stderr.startswith(off.stderr)
    advice = on.stderr.removeprefix(off.stderr)
    assert all(line.startswith("dtype-autofix:") for line in advice.splitlines())
    assert ".float().numpy()" in advice and "DTYPE_AUTOFIX_ENABLE=torch_numpy_bf16" in advice


def test_another_hook_runs_and_a_disabled_patch_is_named():
    code = """
        import sys, torch
        assert sys.excepthook is sys.__excepthook__
        sys.excepthook = lambda *error: print("my hook", file=sys.stderr)
        torch.nn.Linear(2, 2)(torch.ones(2).double())
    """
    done = run_code(code, DTYPE_AUTOFIX_DISABLE="torch_layer_input")
    assert done.stderr.startswith("my hook\ndtype-autofix:") and "turned off by DTYPE_AUTOFIX_DISABLE" in done.stderr


def test_the_interactive_prompt():
    done = run("-i", stdin="import torch\ntorch.ones(2).bfloat16().numpy()\nprint('goes on')\n")
    assert done.stderr.count("NumPy has no bfloat16") == 1 and "goes on" in done.stdout


@needs("ipython")
def test_ipython(tmp_path):
    code = """
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        shell.run_cell("import torch; torch.ones(2).bfloat16().numpy()")
        shell.run_cell("1 / 0")
        shell.run_cell("torch.ones(2).bfloat16().numpy()")
    """
    done = passes(run_code(code, IPYTHONDIR=tmp_path))
    assert done.stderr.count("NumPy has no bfloat16") == 2 and "ZeroDivisionError" in done.stdout
