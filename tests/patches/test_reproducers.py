"""Every patch against the real library: the original failure with the package off, the right numbers with it on."""

import re
import shutil

import pytest

from dtype_autofix.advice import matching
from dtype_autofix.cli import verify
from dtype_autofix.core import gates, registry
from helpers import run_in_forks, shows_its_fault


@pytest.fixture(scope="module")
def reproduce(tmp_path_factory):
    """The default patches of torch alone share one import of it. The others start afresh, as under `verify`."""
    patches = registry.patches().values()
    shared = [
        each for each in patches if [*each.affected] == ["torch"] and not each.opt_in and shows_its_fault(each.id)
    ]
    # Copies, since a notice prefers any line of the user's own, such as the runner's, to one in site-packages.
    scripts = [shutil.copy(patch.advice.folder / "reproduce.py", tmp_path_factory.mktemp(patch.id)) for patch in shared]
    runs = {
        (patch.id, mode): run
        for mode in ("off", "on")
        for patch, run in zip(shared, run_in_forks(scripts, DTYPE_AUTOFIX=mode))
    }
    return lambda patch, mode: runs.get((patch.id, mode)) or verify.run_reproducer(patch, mode)


@pytest.mark.parametrize("patch", registry.patches().values(), ids=registry.patches())
def test_fails_when_off_and_is_repaired_when_on(patch, reproduce):
    if not (gate := gates.version_gate(patch)).is_open:
        pytest.skip(gate.reason)
    if not shows_its_fault(patch.id):
        pytest.skip("this torch shows the fault only on a GPU")

    off = reproduce(patch, "off")
    assert not off.passed and re.search(patch.fails_with, off.error), off.stderr
    assert "dtype-autofix:" not in off.stderr
    if "AssertionError" not in off.error:  # An error of the library's own, so it has to lead to the page.
        assert matching.find(off.stderr)[0].id == patch.id

    on = reproduce(patch, "on")
    assert on.passed, on.stderr
    assert re.search(rf"^dtype-autofix: {patch.id} at .*reproduce.py:\d+.*Fix by hand", on.stderr, re.M), on.stderr
