"""Every patch against the real library: the original failure with the package off, the right numbers with it on."""

import re
import shutil

import pytest

from dtype_autofix.advice import matching
from dtype_autofix.cli import verify
from dtype_autofix.core import gates, registry
from helpers import run_in_forks, shows_its_fault

PATCHES = registry.patches().values()
# Reproducers for these libraries share their imports. Those for any other start afresh.
SHARED_IMPORTS = {"torch": [], "transformers": ["transformers.modeling_utils"]}


def library_of(patch):
    return patch.id.partition("_")[0]


def case(patch):
    gate = gates.version_gate(patch)
    marks = [
        pytest.mark.skipif(not gate.is_open, reason=gate.reason),
        pytest.mark.skipif(not shows_its_fault(patch.id), reason="this torch shows the fault only on a GPU"),
        *([pytest.mark.stack_2025] if patch.id in ("adapters_fp32_weights", "deepspeed_zero_nonfinite") else []),
    ]
    return pytest.param(patch, id=patch.id, marks=marks)


@pytest.fixture(scope="module")
def reproduce(tmp_path_factory):
    runs = {}

    def run_together(patches, mode, imports):
        # Copies, since a notice prefers any line of the user's own, such as the runner's, to one in site-packages.
        scripts = [
            shutil.copy(each.advice.folder / "reproduce.py", tmp_path_factory.mktemp(each.id)) for each in patches
        ]
        enabled = " ".join(each.id for each in patches if each.opt_in)
        results = run_in_forks(scripts, imports, DTYPE_AUTOFIX=mode, DTYPE_AUTOFIX_ENABLE=enabled, HF_HUB_OFFLINE=1)
        runs.update({(each.id, mode): run for each, run in zip(patches, results)})

    def reproduce(patch, mode):
        if (library := library_of(patch)) not in SHARED_IMPORTS:
            return verify.run_reproducer(patch, mode)
        if (patch.id, mode) not in runs:
            alike = [each for each in PATCHES if library_of(each) == library]
            alike = [each for each in alike if mode == "off" or each.opt_in == patch.opt_in]
            run_together([each for each in alike if gates.version_gate(each).is_open], mode, SHARED_IMPORTS[library])
        return runs[patch.id, mode]

    return reproduce


def assert_fault_then_repair(patch, reproduce):
    off = reproduce(patch, "off")
    assert not off.passed and re.search(patch.fails_with, off.error), off.stderr
    assert "dtype-autofix:" not in off.stderr
    if "AssertionError" not in off.error:  # An error of the library's own, so it has to lead to the page.
        assert matching.find(off.stderr)[0].id == patch.id

    on = reproduce(patch, "on")
    assert on.passed, on.stderr
    assert re.search(rf"^dtype-autofix: {patch.id} at .*reproduce.py:\d+.*Fix by hand", on.stderr, re.M), on.stderr


@pytest.mark.parametrize("patch", [case(each) for each in PATCHES])
def test_fails_when_off_and_is_repaired_when_on(patch, reproduce):
    assert_fault_then_repair(patch, reproduce)


@pytest.mark.slow
@pytest.mark.parametrize(
    "patch",
    [
        case(each)
        for each in PATCHES
        if library_of(each) in SHARED_IMPORTS and (each.opt_in or [*each.affected] != ["torch"])
    ],
)
def test_as_verify_runs_it(patch):
    """For these patches, the order of imports and the setting that turns them on could matter."""
    assert_fault_then_repair(patch, verify.run_reproducer)
