"""What the folder of each patch and of each topic has to hold."""

import re

import pytest

from dtype_autofix.advice import pages
from dtype_autofix.core import registry
from helpers import ROOT

pytestmark = pytest.mark.no_torch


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
