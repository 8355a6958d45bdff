import json
import shutil

import pytest

import dtype_autofix
from helpers import ROOT, passes, run, run_code

pytestmark = pytest.mark.no_torch
ASK = "import toy.first; print(toy.first.answer())"
STATUS = "\nimport dtype_autofix, json; print(json.dumps(dtype_autofix.status()['patches']['toy_halved']))"


def status(done):
    return json.loads(passes(done).stdout.splitlines()[-1])


def test_a_start_gains_one_module():
    def modules(line):
        code = f"import sys; sys.path.insert(0, {dtype_autofix.__path__[0]!r} + '/..'); import os; {line}"
        return set(passes(run("-S", "-c", code + "; print(*sys.modules)")).stdout.split())

    assert modules("import dtype_autofix; dtype_autofix.install()") - modules("pass") == {"dtype_autofix"}
    started = passes(run_code("import sys; print(*sys.modules)")).stdout.split()
    assert [name for name in started if name.startswith(("dtype_autofix", "wrapt"))] == ["dtype_autofix"]


def test_one_folder_is_one_patch_and_it_announces_once_for_each_line(sandbox):
    done = sandbox.run("import toy.first as t\nfor _ in range(3): t.answer()\nprint(t.answer())" + STATUS)
    assert done.stdout.startswith("42\n") and status(done) == {"state": "applied", "reason": "toy 1.0", "fired": 4}
    assert done.stderr.splitlines() == [
        f"dtype-autofix: toy_halved at <string>:{line}: repaired the answer, half -> whole (exact). "
        "Fix by hand: double it."
        for line in (2, 3)
    ]


def test_a_process_without_a_fault_prints_nothing(sandbox):
    done = sandbox.run("import toy" + STATUS)
    assert status(done)["state"] == "waiting" and done.stderr == ""


@pytest.mark.parametrize(
    "quietening",
    [
        "logging.basicConfig(level='ERROR')",
        "logging.disable(logging.CRITICAL)",
        "logging.basicConfig(); logging.disable(logging.WARNING)",
        "logging.basicConfig(); logging.root.handlers[0].setLevel('ERROR')",
        "logging.root.addHandler(logging.NullHandler())",
        "logging.config.dictConfig({'version': 1})",
        "logging.basicConfig(); logging.root.handlers[0].addFilter(logging.Filter('myapp'))",
        "logging.lastResort = None",
    ],
)
def test_quietening_other_loggers_does_not_hide_a_repair(sandbox, quietening):
    done = sandbox.run(f"import logging.config; {ASK}; {quietening}\n{ASK}", RANK=3)
    assert done.stderr.count("on rank 3") == 2


@pytest.mark.parametrize(
    ("setting", "routed"),
    [
        ("logger.setLevel('ERROR')", 0),
        ("logger.disabled = True", 0),
        ("logger.addFilter(lambda record: False)", 0),
        ("logger.addHandler(logging.NullHandler())", 0),
        ("logger.addHandler(logging.StreamHandler(sys.stdout))", 1),
        ("logging.basicConfig(stream=sys.stdout)", 1),
    ],
)
def test_the_packages_own_logger_routes_and_quietens(sandbox, setting, routed):
    code = f"import logging, sys; logger = logging.getLogger('dtype_autofix'); logging.disable(); {setting}; {ASK}"
    done = sandbox.run(code)
    assert (done.stderr, done.stdout.count("toy_halved")) == ("", routed)


@pytest.mark.parametrize("value", ["off", " OFF ", "0", "False", "no"])
def test_off_installs_nothing(sandbox, value):
    code = ASK + "; import sys; print([m for m in sys.modules if 'autofix' in m], 'autofix' in str(sys.meta_path))"
    assert sandbox.run(code, DTYPE_AUTOFIX=value).stdout == "21\n['dtype_autofix'] False\n"


def test_a_script_can_turn_it_off_before_its_imports(sandbox):
    assert sandbox.run("import os; os.environ['DTYPE_AUTOFIX'] = 'off'; " + ASK).stdout == "21\n"


def test_typos_get_one_warning_each(sandbox):
    done = sandbox.run(ASK + "; import toy.second", DTYPE_AUTOFIX="of", DTYPE_AUTOFIX_DISABLE="toy_halfed, toy_halved")
    first, second = done.stderr.splitlines()
    assert done.stdout == "21\n" and "on, off, all, strict" in first and "Did you mean toy_halved?" in second


@pytest.mark.parametrize(
    ("version", "answer"),
    [("0.9", 21), ("2.0", 21), ("2.0.dev0", 21), ("1.0+cu118", 42), ("1.0.dev0", 42), ("1.0a0+git1f", 42), ("odd", 42)],
)
def test_version_gate(sandbox, version, answer):
    sandbox.release(version)
    assert sandbox.run(ASK).stdout == f"{answer}\n"


@pytest.mark.parametrize(("source", "answer"), [("", 42), ("__version__ = '3.0'", 21)])
def test_missing_metadata(sandbox, source, answer):
    shutil.rmtree(sandbox.folder / "toy.dist-info")
    sandbox.write("toy/__init__.py", source)
    assert sandbox.run(ASK).stdout == f"{answer}\n"


def test_a_patch_that_does_not_fit_is_skipped_whole(sandbox):
    sandbox.write("toy/second.py", "def renamed(): pass")
    done = sandbox.run("import toy.first, toy.second; " + ASK + STATUS)
    assert done.stdout.startswith("21\n") and len(done.stderr.splitlines()) == 1
    assert status(done)["state"] == "skipped" and "answer" in status(done)["reason"]


@pytest.mark.parametrize("file", ["__init__.py", "fix.py"])
def test_a_folder_that_fails_to_load_takes_no_other_with_it(sandbox, file):
    sandbox.add_patch("toy_broken")
    sandbox.write(f"dtype_autofix/patches/toy_broken/{file}", "1 / 0")
    done = sandbox.run(ASK + STATUS.replace("toy_halved", "toy_broken"))
    assert done.stdout.startswith("42\n") and done.stderr.count("toy_broken is skipped") == 1
    assert status(done)["state"] == "skipped" and "ZeroDivisionError" in status(done)["reason"]


def test_patches_share_one_wrapper_and_a_skipped_one_leaves_it_to_the_other(sandbox):
    fix = (sandbox.folder / "dtype_autofix/patches/toy_halved/fix.py").read_text()
    sandbox.add_patch("toy_twice", fix.replace('"answer"', '"answer" if "first" in module.__name__ else "gone"'))
    code = """
        import toy.first as t
        wrapper = t.answer
        assert t.answer() == 84 and not hasattr(wrapper.__wrapped__, "__wrapped__")
        import toy.second
        assert t.answer() == 42 and t.answer is wrapper
    """
    assert passes(sandbox.run(code)).stderr.count("toy_twice is skipped") == 1


def test_a_skipped_patch_leaves_another_librarys_later_wrapper_in_place(sandbox):
    sandbox.write("toy/second.py", "def renamed(): pass")
    code = """
        import functools, toy.first as t
        ours = t.answer
        t.answer = theirs = functools.wraps(ours)(lambda: ours() + 1)
        assert t.answer() == 43
        import toy.second
        assert t.answer is theirs and t.answer() == 22
    """
    assert passes(sandbox.run(code)).stderr.count("toy_halved is skipped") == 1


PATCH_FOR_A_REFUSAL = """
from dtype_autofix.authoring import Plan, Repair, on_refusal

def changes(module):
    commit = lambda: setattr(module, "is_repaired", True)
    return [on_refusal(module, "answer", lambda call: Plan([Repair("the state", "half", "whole")], commit))]
"""


def test_running_out_of_memory_is_no_refusal(sandbox):
    sandbox.add_patch("toy_halved", PATCH_FOR_A_REFUSAL)
    library = """
        class OutOfMemoryError(RuntimeError): pass
        is_repaired = False
        def answer():
            if not is_repaired: raise {}("no room")
            return 42
    """
    sandbox.write("toy/first.py", library.format("RuntimeError"))
    assert sandbox.run(ASK).stdout == "42\n"
    sandbox.write("toy/first.py", library.format("OutOfMemoryError"))
    done = sandbox.run(ASK)
    assert done.stderr.endswith("OutOfMemoryError: no room\n") and "dtype-autofix:" not in done.stderr


def test_a_change_of_state_is_announced_even_if_the_call_then_fails(sandbox):
    sandbox.add_patch("toy_halved", PATCH_FOR_A_REFUSAL)
    sandbox.write("toy/first.py", "def answer(): raise RuntimeError('still refused')")
    done = sandbox.run(ASK)
    assert "repaired the state" in done.stderr and done.stderr.endswith("RuntimeError: still refused\n")


@pytest.mark.parametrize("metadata", [b"", b"Name: toy\n", b"\xff\xfe\x00", None])
def test_a_broken_dist_info_folder_breaks_no_import(sandbox, metadata):
    path = sandbox.folder / "toy.dist-info/METADATA"
    path.unlink() if metadata is None else path.write_bytes(metadata)
    assert sandbox.run(ASK).stdout == "42\n"


def test_the_patched_process_keeps_the_standard_metadata_finder(sandbox):
    sandbox.write("importlib_metadata.py", "print('imported')")
    assert sandbox.run(ASK).stdout == "42\n"


@pytest.mark.parametrize("broken", ["wrapt.py", "packaging/__init__.py"])
def test_a_broken_dependency_does_not_break_the_import(sandbox, broken):
    sandbox.write(broken, "raise ImportError('broken')")
    done = passes(sandbox.run("import toy.second; " + ASK))
    assert done.stdout == "21\n" and len(done.stderr.splitlines()) == 1


def test_an_error_in_the_library_itself_comes_through(sandbox):
    sandbox.write("toy/first.py", "raise KeyError('its own')")
    assert sandbox.run(ASK).stderr.endswith("KeyError: 'its own'\n")


def test_installing_twice_and_reloading(sandbox):
    code = "import dtype_autofix as d, importlib, toy.first; d.install(); importlib.reload(toy.first); d.install(); "
    assert sandbox.run(code + ASK).stdout == "42\n"


def test_install_after_the_import(sandbox):
    code = "import os, toy.first, dtype_autofix; del os.environ['DTYPE_AUTOFIX']; dtype_autofix.install(); "
    assert sandbox.run(code + ASK, DTYPE_AUTOFIX="off").stdout == "42\n"


def test_the_loader_leaves_no_trace(sandbox):
    code = """
        import importlib.machinery as machinery, importlib.util, pickle
        spec = importlib.util.find_spec("toy")
        assert isinstance(spec.loader, machinery.SourceFileLoader) and spec.loader.get_filename() == spec.origin
        assert type(pickle.loads(pickle.dumps(spec)).loader) is machinery.SourceFileLoader
        import toy
        assert type(toy.__loader__) is type(toy.__spec__.loader) is machinery.SourceFileLoader
    """
    passes(sandbox.run(code))


@pytest.mark.parametrize("position", ["0", "len(sys.meta_path) - 1"])
def test_beside_wrapts_own_import_hook(sandbox, position):
    code = f"""
        import sys, wrapt, dtype_autofix
        wrapt.register_post_import_hook(lambda module: print("theirs"), "toy.first")
        sys.meta_path.remove(dtype_autofix._finder)
        sys.meta_path.insert(min({position}, 1), dtype_autofix._finder)
        {ASK}
    """
    assert sandbox.run(code).stdout == "theirs\n42\n"


def test_under_coverage(sandbox, tmp_path):
    sandbox.write("main.py", ASK)
    done = run("-m", "coverage", "run", "--source=toy", "-m", "main", cwd=tmp_path, PYTHONPATH=sandbox.folder)
    assert done.stdout == "42\n"
    assert "100%" in run("-m", "coverage", "report", cwd=tmp_path).stdout


def test_threads_importing_at_once(sandbox):
    code = """
        import importlib, threading
        names = ["toy.first", "asyncio", "toy.second", "logging", "toy.first", "email.message"]
        threads = [threading.Thread(target=importlib.import_module, args=[name]) for name in names]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        import toy
        print(toy.first.answer(), toy.second.answer())
    """
    for _ in range(5):
        assert sandbox.run(code).stdout == "42 42\n"


def test_strict_raises_with_the_fix_by_hand(sandbox):
    done = sandbox.run(ASK, DTYPE_AUTOFIX="strict")
    assert done.returncode == 1 and done.stdout == "" and done.stderr.endswith("Fix by hand: double it.\n")


@pytest.mark.parametrize(("ending", "is_advised"), [("raise error", True), ("print(error); exit(1)", False)])
def test_advice_follows_only_an_error_that_ends_the_program(sandbox, ending, is_advised):
    done = sandbox.run(f"import toy; error = TypeError('Got unsupported ScalarType BFloat16'); {ending}")
    assert done.returncode == 1 and ("dtype-autofix: NumPy has no bfloat16." in done.stderr) == is_advised


def test_the_public_names_load_on_demand():
    code = """
import sys, importlib.metadata, dtype_autofix
assert [name for name in sys.modules if name.startswith("dtype_autofix")] == ["dtype_autofix"]
from dtype_autofix import Status, StrictModeError
assert issubclass(StrictModeError, RuntimeError) and dtype_autofix.status().keys() == Status.__annotations__.keys()
assert dtype_autofix.__version__ == importlib.metadata.version("dtype-autofix") and not hasattr(dtype_autofix, "x")
"""
    passes(run("-c", code))


def test_the_readme_quotes_the_pth_line():
    assert (ROOT / "src/dtype_autofix.pth").read_text() in (ROOT / "README.md").read_text()
