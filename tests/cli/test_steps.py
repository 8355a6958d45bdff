"""`--steps` ends a job cleanly, and a terminal is shown how far it is."""

import os
import subprocess
import sys

import pytest

from helpers import passes, run
from support.projects import summary_of

pytestmark = [pytest.mark.slow, pytest.mark.current_stack]
START = "import itertools, torch\nnet = torch.nn.Linear(2, 1)\nx = torch.ones(4, 2)\n"
SGD = "optimizer = torch.optim.SGD(net.parameters(), 0.1)\n"
STEP = "print('STEP', flush=True); net(x).sum().backward(); optimizer.step()"


def command_for(folder, code, *words, launcher=()):
    (folder / "train.py").write_text(START + code)
    return ["-m", "dtype_autofix", *words, "--", sys.executable, *launcher, "train.py"]


@pytest.mark.parametrize(
    "code, steps, unit",
    [
        (f"{SGD}while True:\n    try: {STEP}\n    except Exception: pass", 3, "steps"),
        (f"{SGD}while True:\n    try: {STEP}\n    except: pass", 4, "steps"),
        (
            f"{SGD}import threading\ndef work():\n    while True: {STEP}\nthreading.Thread(target=work).start()",
            3,
            "steps",
        ),
        (
            f"{SGD}scaler = torch.amp.GradScaler('cpu')\nfor n in itertools.count():\n    print('STEP')\n"
            "    scaler.scale(net(x).sum() * (torch.inf if n else 1)).backward()\n"
            "    scaler.step(optimizer); scaler.update()",
            3,
            "steps",
        ),
        ("net = torch.nn.Sequential(net)\nwhile True: print('STEP'); torch.nn.Tanh()(net(x))", 3, "model calls"),
        ("net = torch.compile(net, backend='eager')\nwhile True: print('STEP'); net(x)", 3, "model calls"),
    ],
    ids=["except Exception", "bare except", "thread", "skipped steps", "no optimizer", "compiled"],
)
def test_an_endless_job_ends_well(tmp_path, code, steps, unit):
    done = passes(run(*command_for(tmp_path, code, "diagnose", "--steps", "3"), cwd=tmp_path))
    assert done.stdout.count("STEP") == steps and f"after 3 {unit}." in done.stderr and "Traceback" not in done.stderr


def test_all_ranks_stop_at_the_same_step(tmp_path):
    code = f"""from torch.distributed.optim import ZeroRedundancyOptimizer
torch.distributed.init_process_group("gloo")
net = torch.nn.parallel.DistributedDataParallel(net)
optimizer = ZeroRedundancyOptimizer(net.parameters(), torch.optim.SGD, lr=0.1)
try:
    while True: {STEP}
finally:
    print("FINALLY")
"""
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = command_for(
        tmp_path, code, "diagnose", "--steps", "3", launcher=[*launcher.split(), "--local-addr", "127.0.0.1"]
    )
    done = passes(run(*command, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo"))
    assert (done.stdout.count("STEP"), done.stdout.count("FINALLY")) == (6, 2)


def test_a_pool_is_not_left_waiting_for_its_worker(tmp_path):
    code = """import multiprocessing
def work(_): return net(x).sum().item()
print(len(multiprocessing.get_context("fork").Pool(1).map(work, range(9))))
"""
    assert passes(run(*command_for(tmp_path, code, "diagnose", "--steps", "3"), cwd=tmp_path)).stdout == "9\n"


def test_fix_verifies_those_steps_and_leaves_a_value_that_later_code_uses(tmp_path):
    code = f"{SGD}x = x.double()\nfor _ in range(10**9):\n    {STEP}\nprint(x)\n"
    done = passes(run(*command_for(tmp_path, code, "fix", "--write", "--steps", "2"), cwd=tmp_path))
    assert "verified, in the first 2 steps only" in summary_of(done) and "run 2, step" not in done.stderr
    assert (tmp_path / "train.py").read_text() == START + code.replace("net(x)", "net(x.float())")


def test_a_terminal_is_shown_the_run_and_the_step(tmp_path):
    command = command_for(tmp_path, f"{SGD}x = x.double()\nwhile True: {STEP}", "fix", "--write", "--steps", "3")
    screen, terminal = os.openpty()
    subprocess.run([sys.executable, *command], cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    os.close(terminal)
    shown = b""
    while b"verified" not in shown:
        shown += os.read(screen, 2**16)
    os.close(screen)
    assert b"run 1, step 1 of 3" in shown and b"run 2, step 3 of 3" in shown


@pytest.mark.parametrize(
    "code, flags, status",
    [
        ("net(x)", ["--check"], 0),
        ("(x * 7e4).half().tolist()", ["--check"], 1),
        ("(x * 7e4).half().tolist(); raise SystemExit(3)", ["--check"], 3),
        ("net(x * 1e9)", ["--check", "--output", "a.html", "--output", "a.json"], 0),
        ("", ["--output", "a.json", "--output", "a.pdf"], 2),
        ("", ["--steps", "0"], 2),
    ],
)
def test_the_status_of_diagnose(tmp_path, code, flags, status):
    assert run(*command_for(tmp_path, code, "diagnose", *flags), cwd=tmp_path).returncode == status
    assert sorted(path.name for path in tmp_path.glob("a.*")) == ["a.html", "a.json"] * ("a.html" in flags)


def test_check_fails_where_nothing_was_watched():
    assert run("-m", "dtype_autofix", "diagnose", "--check", "--", sys.executable, "-c", "pass").returncode == 1
