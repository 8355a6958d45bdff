from pathlib import Path

import pytest

from helpers import passes, run_code, run_script

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent


def test_master_weights():
    script = HERE / "script_torch_bf16_master_weights.py"
    said = run_script(script, DTYPE_AUTOFIX_ENABLE="torch_bf16_master_weights").stderr
    assert "the copies take" in said and "torch_bf16_lost_updates" not in said


def test_all_leaves_bfloat16_weights_as_they_are():
    code = "import torch, dtype_autofix; print(dtype_autofix.status()['patches']['torch_bf16_master_weights']['state'])"
    assert passes(run_code(code, DTYPE_AUTOFIX="all")).stdout == "opt-in\n"
