"""Only a file that may be edited is, and it is written whole or not at all."""

import os
import subprocess
import time

import pytest

from dtype_autofix.edits.edit import Edit
from dtype_autofix.fix.files import SkipReason, SourceFiles

pytestmark = pytest.mark.no_torch


def edit_for(path):
    return Edit(str(path), (1, 0), (1, 1), "x", "", ".cast()")


def file_in(folder, name):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"x")
    return path


def test_a_link_and_a_mode_stay_and_git_takes_the_diff(tmp_path):
    (real := file_in(tmp_path, "my code/réel.py")).chmod(0o751)
    (link := tmp_path / "link.py").symlink_to(real)
    files = SourceFiles(tmp_path)
    edit = edit_for(link)
    assert files.can_edit(edit)
    files.texts.update(texts := {path: text for path, (text, _) in files.with_edits([edit]).items()})
    assert files.write()
    assert link.is_symlink() and real.read_bytes() == b"x.cast()" and real.stat().st_mode & 0o777 == 0o751
    subprocess.run(["git", "apply", "--reverse"], input=files.diff(texts), cwd=tmp_path, check=True)
    assert real.read_bytes() == b"x" and os.listdir(real.parent) == [real.name]


def test_files_that_are_skipped(tmp_path):
    reasons = {
        "../outside.py": SkipReason.OUTSIDE,
        "notebook.ipynb": SkipReason.OUTSIDE,
        "env/src/library.py": SkipReason.INSTALLED,
        "lib/site-packages/library.py": SkipReason.INSTALLED,
        "locked.py": SkipReason.READ_ONLY,
        "linked.py": SkipReason.HARD_LINKS,
        "changed.py": SkipReason.CHANGED,
    }
    paths = {name: file_in(tmp_path / "project", name).resolve() for name in reversed(reasons)}
    file_in(tmp_path / "project", "env/pyvenv.cfg")
    paths["locked.py"].chmod(0o444)
    os.link(paths["linked.py"], tmp_path / "other")
    files = SourceFiles(tmp_path / "project")
    time.sleep(0.05)
    paths["changed.py"].write_bytes(b"x # saved meanwhile")
    for name, reason in reasons.items():
        assert not files.can_edit(edit_for(paths[name])) and reason is files.skipped[paths[name]].reason


def test_no_file_is_written_if_one_has_been_saved_meanwhile(tmp_path):
    other, path = (file_in(tmp_path, name).resolve() for name in ("model.py", "train.py"))
    files = SourceFiles(tmp_path)
    assert files.can_edit(edit_for(other)) and files.can_edit(edit_for(path))
    files.texts.update(dict.fromkeys([other, path], b"x.cast()"))
    path.write_bytes(b"x # mine")
    assert not files.write() and files.skipped[path].reason is SkipReason.CHANGED
    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == {"model.py": b"x", "train.py": b"x # mine"}
