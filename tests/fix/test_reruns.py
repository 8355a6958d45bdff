"""A rerun starts from the folder as it was, and leaves no trace. The programs here need no torch."""

import os
import subprocess
import sys

import pytest

from dtype_autofix.cli import child
from dtype_autofix.fix import snapshot
from dtype_autofix.fix.reruns import CannotRerunError, Hindrance, Reruns

pytestmark = pytest.mark.no_torch
START = "import os, pathlib, shutil, sqlite3, sys, tempfile\nfrom pathlib import Path\n"


def start(command, variables, folder, stdin):
    status, _, records = child.run(command, "fix", variables, cwd=folder, stdin=stdin)
    return records, status, False


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A project with a large file, a large folder and a link, beside other data."""
    monkeypatch.setattr(snapshot, "LARGEST_COPY", 1000)
    monkeypatch.setattr(snapshot, "_FILES_IN_A_LARGE_FOLDER", 2)
    names = ["project/state.txt", "project/src/mine.py", "beside/rows.txt", *(f"project/data/{n}" for n in range(3))]
    for path in map(tmp_path.joinpath, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("0")
    (tmp_path / "project/large.bin").write_bytes(bytes(2000))
    (tmp_path / "project/linked").symlink_to(tmp_path / "beside")
    (tmp_path / "project/latest").symlink_to(tmp_path / "project/state.txt")
    return (tmp_path / "project").resolve()


def rerun(folder, code, first_run="", edited=None, arguments=()):
    (folder / "train.py").write_text(START + code)
    with Reruns.prepared([sys.executable, "train.py", *arguments], folder, start) as reruns:
        subprocess.run([sys.executable, "-c", START + first_run], cwd=folder, check=True)
        before = contents(folder.parent)
        try:
            return [reruns.run(edited or {}, ()).error for _ in range(2)]
        finally:
            assert contents(folder.parent) == before


def test_each_rerun_starts_from_the_state_before_the_first_run(folder):
    change = "Path('latest').write_text('1'); Path('data/new').touch()\n"
    change += "shutil.rmtree('src'); Path('../new').touch()\n"
    check = """assert Path('state.txt').read_text() == '0' and len(os.listdir('data')) == 3
assert not Path('../new').exists()
assert Path('../beside/rows.txt').read_text() == Path('linked/rows.txt').read_text() == Path('data/2').read_text()
assert Path('large.bin').is_symlink()
tempfile.TemporaryFile(), open(os.devnull, 'w'), os.makedirs('linked', exist_ok=True)
"""
    assert rerun(folder, check + change, first_run=change) == ["", ""]


def test_paths_into_the_folder_lead_into_the_copy(folder, monkeypatch):
    monkeypatch.setenv("OUTPUT", f"{folder}/out.txt")
    code = f"""sys.path.insert(0, {str(folder / "src")!r})
from mine import is_edited
Path(os.environ['OUTPUT']).touch(), Path(sys.argv[1].removeprefix('--log=')).touch()
"""
    edited = {folder / "src/mine.py": b"is_edited = True"}
    assert rerun(folder, code, edited=edited, arguments=[f"--log={folder}/log.txt"]) == ["", ""]


@pytest.mark.parametrize(
    "write",
    [
        "open('../beside/rows.txt', 'a')",
        "Path('linked/new').touch()",
        "open('large.bin', 'r+b')",
        "os.remove('data/0')",
        "os.rename('state.txt', 'data/0')",
        "shutil.rmtree('../beside/')",
        "shutil.copy('state.txt', HERE)",
        "os.chdir(HERE); os.mkdir('new')",
        "sqlite3.connect('linked/runs.db')",
        "sqlite3.connect('file:linked/runs.db?mode=rwc', uri=True)",
        "os.open('new', os.O_CREAT, dir_fd=os.open('linked', os.O_RDONLY))",
        "os.remove('rows.txt', dir_fd=os.open('linked', os.O_RDONLY))",
        "import subprocess; subprocess.run([sys.executable, '-c', 'open(\"linked/new\", \"w\")'], env={})",
        "import subprocess; subprocess.run([sys.executable, '-c', 'open(\"linked/new\", \"w\")'])",
    ],
)
def test_a_write_outside_the_copy_is_stopped_even_if_the_program_catches_that(folder, write):
    with pytest.raises(CannotRerunError) as caught:
        rerun(folder, f"HERE = {str(folder)!r}\ntry:\n    {write}\nexcept OSError:\n    pass")
    assert caught.value.hindrance is Hindrance.WRITES_OUTSIDE and str(folder.parent) in caught.value.detail


@pytest.mark.parametrize("change", ["Path('large.bin').write_text('')", "os.remove('data/1')"])
def test_there_is_no_rerun_once_a_file_without_a_copy_has_changed(folder, change):
    with pytest.raises(CannotRerunError) as caught:
        rerun(folder, "", first_run=change)
    assert caught.value.hindrance is Hindrance.CHANGED_DATA


def test_a_librarys_cache_may_be_written(folder, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(home := tmp_path_factory.mktemp("cache")))
    assert rerun(folder, "Path(os.environ['HF_HOME'], 'hub').touch()") == ["", ""] and os.listdir(home) == ["hub"]


def test_a_folder_with_too_many_files_is_refused(folder, monkeypatch):
    monkeypatch.setattr(snapshot, "MOST_FILES", 5)
    with pytest.raises(snapshot.TooManyFilesError):
        rerun(folder, "")
