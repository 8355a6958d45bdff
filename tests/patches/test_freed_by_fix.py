"""`fix --write` frees each patch's reproducer of the package, or says that it cannot."""

import shutil

import pytest

from dtype_autofix.core import gates, registry
from helpers import passes, run
from support.projects import fix

pytestmark = [pytest.mark.slow, pytest.mark.current_stack]
# These change weights or state, their bug is in a library, or their operand is no tensor.
BEYOND_AN_EDIT = """
    adapters_fp32_weights deepspeed_bloom_mask deepspeed_zero_nonfinite transformers_dtype_names transformers_json
    transformers_save_dtype torch_autocast_cache torch_bf16_master_weights torch_fp16_master_weights torch_fsdp_4bit
    torch_grad_scaler torch_mask_arithmetic torch_ml_dtypes
"""
REPAIRS = [each.id for each in registry.patches().values() if gates.version_gate(each).is_open and not each.only_warns]


@pytest.mark.parametrize("patch", REPAIRS)
def test_a_reproducer_passes_after_fix(patch, tmp_path):
    """Each checks its own result, so one that passes with the package off has been freed."""
    shutil.copy(registry.patches()[patch].advice.folder / "reproduce.py", tmp_path)
    status = fix(tmp_path, "reproduce.py", DTYPE_AUTOFIX_ENABLE=patch).returncode
    assert status == (patch in BEYOND_AN_EDIT.split())
    passes(run("reproduce.py", cwd=tmp_path, DTYPE_AUTOFIX="on" if status else "off", DTYPE_AUTOFIX_ENABLE=patch))
