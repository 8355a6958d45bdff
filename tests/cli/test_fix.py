"""What `fix` prints, returns and leaves behind."""

import os
import signal
import subprocess
import sys

import pytest

from helpers import passes, run
from support.projects import fix, summary_of

pytestmark = [pytest.mark.slow, pytest.mark.current_stack]
START = "import sys, time, numpy as np, torch\nhead = torch.nn.Linear(2, 1)\n"
FAULT = "x = torch.from_numpy(np.random.default_rng().normal(size=(4, 2)))\nprint('RAN', head(x).sum().item())\n"


def project(folder, code):
    (path := folder / "train.py").write_text(START + code)
    return path


def test_the_diff_applies_and_then_nothing_is_left(tmp_path):
    original = (path := project(tmp_path, FAULT)).read_text()
    done = fix(tmp_path, write=False)
    assert done.returncode == 1 and path.read_text() == original and "unverified" in summary_of(done)
    subprocess.run(["git", "apply"], input=done.stdout, text=True, cwd=tmp_path, check=True)
    assert "size=(4, 2))).float()" in (edited := path.read_text())
    again = passes(fix(tmp_path))
    assert again.stdout == "" and again.stderr.count("RAN") == 1 and path.read_text() == edited
    assert os.listdir(tmp_path) == ["train.py"]


def test_an_edit_that_changes_the_numbers_is_tried_at_the_call(tmp_path):
    code = """x = torch.from_numpy(np.ones((4, 2)))
bits = torch.finfo(x.dtype).bits
print(head(x).tolist(), head(x * 2).tolist(), (torch.ones(1) * bits).item())
"""
    path = project(tmp_path, code)
    assert "other numbers" in summary_of(passes(fix(tmp_path)))
    assert path.read_text() == START + code.replace("head(x)", "head(x.float())").replace("x * 2", "(x * 2).float()")


def test_runs_that_differ_by_themselves_get_the_edits_that_one_run_verifies(tmp_path):
    path = project(tmp_path, "head.weight.data += time.time() % 1 * 1e3\n" + FAULT)
    assert "differ by themselves, so each edit" in summary_of(passes(fix(tmp_path)))
    assert "head(x.to(head.weight.dtype) if x.dtype == torch.float64 and type(head) is" in path.read_text()


@pytest.mark.parametrize(
    "ending, error, status",
    [("assert wanted is torch.float64", "AssertionError", 0), ("sys.exit(wanted.itemsize)", "exit status 4", 1)],
)
def test_an_edit_that_brings_an_error_is_tried_at_the_call(tmp_path, ending, error, status):
    path = project(tmp_path, f"{FAULT}print(head(x))\nwanted = x.dtype\n{ending}\n")
    done = fix(tmp_path)
    assert done.returncode == status and f"brought a new error, {error}" in summary_of(done)
    assert path.read_text().count("head(x.float())") == 2 and ")).float()" not in path.read_text()


def test_a_line_that_has_also_worked_keeps_working_when_the_errors_numbers_vary(tmp_path):
    code = """half = torch.nn.Linear(2, 1).bfloat16()
for model, x in (head, torch.DoubleTensor([1, 2])), (half, torch.BFloat16Tensor([1, 2])):
    model(x)
raise TimeoutError(time.time_ns())
"""
    path = project(tmp_path, code)
    assert "dropped" not in summary_of(fix(tmp_path))
    assert "model(x.to(model.weight.dtype) if x.dtype == torch.float64 and type(model) is" in path.read_text()


def test_what_stays_and_the_error_that_ended_the_run_are_named(tmp_path):
    code = "torch.nn.Sequential(head, torch.nn.Linear(1, 1).bfloat16())(torch.ones(2))\nhead(torch.ones(3))\n"
    path = project(tmp_path, FAULT + code)
    done = fix(tmp_path)
    assert done.returncode == 1 and path.read_text().count(".float()") == 1
    assert "run time: torch_layer_input" in summary_of(done) and "shapes cannot be multiplied" in summary_of(done)


def test_a_loss_that_is_refused_only_in_backward_is_no_fault_without_one(tmp_path):
    project(tmp_path, "torch.nn.functional.huber_loss(head(torch.ones(2)), torch.ones(1).double())\n")
    assert passes(fix(tmp_path, write=False)).stdout == ""


@pytest.mark.parametrize(("run_number", "number"), [(1, signal.SIGINT), (2, signal.SIGTERM)])
def test_an_interruption_leaves_the_source_as_it_was(run_number, number, tmp_path):
    pause = f"import os\nif (os.getcwd() == {str(tmp_path)!r}) == {run_number == 1}:\n"
    original = (
        path := project(tmp_path, FAULT + pause + "    print('WAITING', flush=True); time.sleep(60)\n")
    ).read_text()
    command = [sys.executable, "-m", "dtype_autofix", "fix", "--write", "--", sys.executable, "train.py"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell starts a job in the background with Ctrl-C ignored.
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, cwd=tmp_path, preexec_fn=restore, **streams) as process:
        next(line for line in process.stderr if line.startswith("WAITING"))
        process.send_signal(number)
        diff, said = process.communicate()
    assert process.returncode == 1 and path.read_text() == original and "interrupted" in said
    assert ".float()" in diff


def test_pytest_as_the_command(tmp_path):
    tests = """import pytest
def test_it():
    half = torch.nn.Linear(2, 1).bfloat16()
    assert half(torch.ones(2)) < 9
def test_the_error():
    with pytest.raises(RuntimeError):
        head(torch.ones(2).double())
"""
    (path := tmp_path / "test_it.py").write_text(START + tests)
    (tmp_path / "pytest.ini").touch()
    fix(tmp_path, "-m", "pytest", "-q")
    assert path.read_text() == START + tests.replace("ones(2))", "ones(2).to(half.weight.dtype))")


def test_the_edits_of_ranks_and_threads_merge(tmp_path):
    path = project(
        tmp_path,
        """import os, threading
first, second = (lambda: head(torch.ones(2).double())), (lambda: (torch.ones(2) > 0).mean())
threading.Thread(target=first if os.environ["RANK"] == "0" else second).start()
""",
    )
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    diff = fix(tmp_path, *launcher.split(), "--local-addr", "127.0.0.1", path.name, write=False).stdout
    assert "head(torch.ones(2).float())), (lambda: (torch.ones(2) > 0).float().mean())" in diff


def test_a_job_that_resumes_is_verified_from_its_start_and_trains_once(tmp_path):
    code = """import os
if not os.path.exists("done"):
    head(torch.DoubleTensor([1, 2]))
print(file=open("done", "a"))
"""
    path = project(tmp_path, code)
    passes(fix(tmp_path))
    assert "]).float())" in path.read_text() and (tmp_path / "done").read_text() == "\n"


@pytest.mark.parametrize(
    "code, stdin, reason",
    [
        ("torch.save(head, '../last.pt')", None, "last.pt, which is outside"),
        ("import safetensors.torch as st; st.save_model(head, '../last.pt')", None, "which is outside"),
        ("torch.jit.save(torch.jit.script(head), '../last.pt')", None, "which is outside"),
        ("torch.from_file('../last.pt', shared=True, size=1)", None, "which is outside"),
        ("sys.stdin.read()", "1 2 3", "piped in"),
    ],
)
def test_what_cannot_be_rerun_gets_its_diff_and_the_reason(tmp_path, code, stdin, reason):
    (folder := tmp_path / "project").mkdir(), (tmp_path / "last.pt").touch()
    original = (path := project(folder, FAULT + code)).read_text()
    done = fix(folder, stdin=stdin)
    assert done.returncode == 1 and reason in summary_of(done) and ".float()" in done.stdout
    assert path.read_text() == original


def test_a_pipe_that_is_not_read_is_no_hindrance(tmp_path):
    project(tmp_path, FAULT)
    passes(fix(tmp_path, stdin=""))


WORKER = """import multiprocessing as mp, os
worker = mp.get_context("fork").Process(target=lambda: (torch.ones(1), {}))
"""


@pytest.mark.parametrize(
    "code, words",
    [
        (WORKER.format("os.kill(os.getpid(), 9)") + "worker.start(), worker.join()", "has died"),
        (WORKER.format("1 / 0") + "worker.start(), worker.join()", "ZeroDivisionError"),
        ("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9, 9)); head(torch.ones(2))", "incomplete"),
        ("array = torch.ones(2).bfloat16().numpy()\nif len(sys.argv) > 1: array[0] = 0", "would not reach the tensor"),
        ("np.random.shuffle(torch.ones(2).bfloat16().numpy())", "would not reach the tensor"),
        ("import IPython; IPython.InteractiveShell.instance().run_cell(START + FAULT, True)", "cells are not edited"),
    ],
)
def test_what_is_not_verified_has_status_1(tmp_path, code, words):
    original = (path := project(tmp_path, f"START, FAULT = {START!r}, {FAULT!r}\n{code}")).read_text()
    done = fix(tmp_path, IPYTHONDIR=tmp_path)
    assert done.returncode == 1 and words in summary_of(done) and path.read_text() == original


def test_a_fault_at_exit_or_in_a_child_with_its_own_environment_is_seen(tmp_path):
    (tmp_path / "late.py").write_text("import atexit\natexit.register(lambda: head(torch.ones(2).double()))\n" + START)
    project(tmp_path, "import subprocess\nsubprocess.run([sys.executable, 'late.py'], env={})")
    done = fix(tmp_path, write=False)
    assert done.returncode == 1 and "torch_layer_input at late.py:2" in summary_of(done)


def test_watching_nothing_has_status_1(tmp_path):
    done = fix(tmp_path, "-c", "pass")
    assert done.returncode == 1 and "watched nothing" in summary_of(done)


def test_workers_that_the_program_ends_have_not_died(tmp_path):
    code = """import multiprocessing as mp
with mp.get_context("fork").Pool(2) as pool:
    pool.map(torch.ones, [1, 2])
batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1, persistent_workers=True))
next(batches)
"""
    project(tmp_path, code)
    passes(fix(tmp_path))


def test_each_process_of_each_command_has_its_own_seeds_and_the_rerun_has_the_same(tmp_path):
    draws = "import random, numpy, torch; print('DRAWN', random.random(), numpy.random.rand(), torch.rand(1).item())"
    project(tmp_path, f"{FAULT}import subprocess\nfor _ in 1, 2: subprocess.run([sys.executable, '-c', {draws!r}])")
    first, second = ([line for line in passes(fix(tmp_path)).stderr.splitlines() if "DRAWN" in line] for _ in range(2))
    assert first[:2] == first[2:] and len(set(" ".join(first + second).split())) == 1 + 4 * 3


def test_a_compiled_model_runs_eagerly_and_keeps_its_keys(tmp_path):
    code = """head = torch.compile(head, fullgraph=True, backend=lambda *_: 1 / 0)
print(head(torch.ones(2)), head.state_dict())
"""
    project(tmp_path, code)
    assert "_orig_mod.weight" in passes(fix(tmp_path)).stderr


def test_a_correct_program_that_scripts_and_exports_is_not_disturbed(tmp_path):
    project(tmp_path, "x = torch.ones(1, 2)\ntorch.jit.script(head)(x), torch.export.export(head, (x,))\n")
    assert "failed" not in passes(fix(tmp_path, write=False)).stderr


def test_only_the_command_imports_its_folder(tmp_path):
    path = project(tmp_path, FAULT + "print([name for name in sys.modules if name.startswith('dtype_autofix.fix')])")
    assert passes(run(path)).stdout.endswith("[]\n")


def test_seeds_that_the_program_sets_before_it_imports_torch_win(tmp_path):
    draws = "print('DRAWN', random.random(), numpy.random.rand())"
    (tmp_path / "train.py").write_text(
        f"import random, numpy\nrandom.seed(7), numpy.random.seed(7)\nimport torch\n{draws}"
    )
    assert passes(run(tmp_path / "train.py")).stdout in passes(fix(tmp_path)).stderr
