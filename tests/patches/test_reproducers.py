"""Every patch against the real library: the original failure with the package off, the right numbers with it on."""

import re

import pytest

from dtype_autofix.advice import matching
from dtype_autofix.cli import verify
from dtype_autofix.core import gates, registry
from helpers import shows_its_fault


@pytest.mark.parametrize("patch", registry.patches().values(), ids=registry.patches())
def test_fails_when_off_and_is_repaired_when_on(patch):
    if not (gate := gates.version_gate(patch)).is_open:
        pytest.skip(gate.reason)
    if not shows_its_fault(patch.id):
        pytest.skip("this torch shows the fault only on a GPU")

    off = verify.run_reproducer(patch, "off")
    assert not off.passed and re.search(patch.fails_with, off.error), off.stderr
    assert "dtype-autofix:" not in off.stderr
    if "AssertionError" not in off.error:  # An error of the library's own, so it has to lead to the page.
        assert matching.find(off.stderr)[0].id == patch.id

    on = verify.run_reproducer(patch, "on")
    assert on.passed, on.stderr
    assert re.search(rf"^dtype-autofix: {patch.id} at .*reproduce.py:\d+.*Fix by hand", on.stderr, re.M), on.stderr
