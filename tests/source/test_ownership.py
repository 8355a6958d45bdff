"""Code under the current folder is the user's own, whatever its name, unless it is installed there."""

import pytest

from dtype_autofix.source import ownership

pytestmark = pytest.mark.no_torch


@pytest.mark.parametrize(
    "path, module, expected",
    [
        ("project/src/transformers/trainer.py", "transformers", ownership.USER),
        ("project/peft/__init__.py", "peft", ownership.USER),
        ("project/site-packages/timm.py", "timm", ownership.INSTALLED),
        ("project/env/src/timm.py", "timm", ownership.INSTALLED),
        ("project/env/src/peft/__init__.py", "peft", ownership.LIBRARY),
        ("elsewhere/peft/__init__.py", "peft", ownership.LIBRARY),
        ("elsewhere/helpers.py", "helpers", ownership.USER),
    ],
)
def test_whose_a_file_is(path, module, expected, tmp_path, monkeypatch):
    (tmp_path / "project/env").mkdir(parents=True)
    (tmp_path / "project/env/pyvenv.cfg").touch()
    monkeypatch.chdir(tmp_path / "project")
    assert ownership.distance(str(tmp_path / path), module) == expected
