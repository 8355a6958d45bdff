"""A seeded part of tools/refusals.py."""

import pytest

from helpers import ROOT, needs, run

pytestmark = [pytest.mark.slow, pytest.mark.current_stack]


@needs("torch", ">=2.4")
@pytest.mark.parametrize("disabled", ["", "torch_half_kernels"])
def test_a_sample_of_torchs_own_refusals(disabled):
    """The second run shows that the check can fail."""
    done = run(ROOT / "tools/refusals.py", "--sample", 12 if disabled else 110, DTYPE_AUTOFIX_DISABLE=disabled)
    assert done.returncode == bool(disabled) and "layers:" in done.stdout, done.stdout + done.stderr
