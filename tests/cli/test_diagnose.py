"""What `diagnose` prints and writes for a command."""

import json
import re

import pytest

from helpers import needs, passes, run
from support.findings import diagnose_command

pytestmark = pytest.mark.slow
LAUNCHER = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
TORCHRUN = [*LAUNCHER.split(), "--local-addr=127.0.0.1"]


def test_findings_reach_the_terminal_once_the_report_and_the_log_even_from_a_killed_process(tmp_path):
    (script := tmp_path / "train.py").write_text("""import contextlib, io, os, torch
torch.full((2,), 300.0).half() * 300
(1 - torch.full((16,), 0.999).bfloat16()).tolist()
torch.nn.Linear(2, 2)(torch.ones(2).double())
with contextlib.redirect_stderr(io.StringIO()):
    torch.arange(2048).bfloat16()
os._exit(3)
""")
    flags = ["--precision", "--output", "out.json"]
    done = diagnose_command("train.py", flags=flags, cwd=tmp_path, DTYPE_AUTOFIX_LOG=tmp_path / "log")
    wanted = [("overflow", 2), ("precision_lost", 3), ("whole_numbers_rounded", 6), ("dtype_origin", 4)]
    assert done.returncode == 3 and str(tmp_path) not in done.stderr
    for kind, line in wanted:
        assert len(re.findall(rf"{kind} at train.py:{line}\b.* Fix by hand: ", done.stderr)) == 1

    report = json.loads((tmp_path / "out.json").read_text())
    assert [(each["kind"], each["line"]) for each in report["findings"]] == wanted
    assert report["repairs"] == [{"patch": "torch_layer_input", "file": str(script), "line": 4, "count": 1}]
    assert [round(each["drift"], 2) for each in report["drifts"]] == [1.0] and report["unwatched"] == []

    logged = json.loads(run("-m", "dtype_autofix", "report", tmp_path / "log", "--json").stdout)["lines"]
    messages = {(each["patch"], each["line"]): each["message"] for each in logged if each.get("kind") == "finding"}
    assert set(messages) == set(wanted) and "90000" in done.stderr and not re.search("90000|%", str(messages))


def test_an_error_that_stands_keeps_its_advice_and_gets_its_origin():
    done = diagnose_command("-c", "import torch; torch.nn.Embedding(4, 2)(torch.ones(2) / 2)")
    assert done.returncode == 1 and "explain float_token_ids" in done.stderr and "torch.ops" not in done.stderr
    assert "1. dtype_origin at <string>:1" in done.stderr


@pytest.mark.parametrize("percent, summary", [("1", "1 finding"), (" 20% ", "no findings")])
def test_max_drift_sets_the_threshold_and_implies_precision(percent, summary):
    code = "import torch; ((10 + torch.linspace(0, 1, 64)).bfloat16() - 10).tolist()"
    said = passes(diagnose_command("-c", code, flags=["--max-drift", percent])).stderr
    assert "drift from float32" in said and f"diagnose has {summary}" in said


@pytest.mark.parametrize("percent", ["0", "nan", "five", ""])
def test_a_threshold_that_is_no_percentage_is_refused_before_the_run(percent):
    done = diagnose_command("-c", "print('ran')", flags=["--max-drift", percent])
    assert (done.returncode, done.stdout) == (2, "") and "a percentage above 0" in done.stderr


def test_a_run_that_is_killed_does_not_end_with_a_bare_no_findings():
    done = diagnose_command("-c", "import os, torch; kept = torch.zeros(2) / 0; os.kill(os.getpid(), 9)")
    assert done.returncode == -9 and "could not watch the end of the run" in done.stderr


def test_the_shadows_are_imported_only_when_asked_for():
    code = "import sys, torch; assert not [name for name in sys.modules if '.diagnosis.shadows' in name]"
    assert passes(diagnose_command("-c", code)).stderr.endswith("dtype-autofix: diagnose has no findings.\n")


@needs("torch", ">=2.13")
def test_each_rank_is_watched_and_its_gradients_are_compared_before_they_are_averaged(tmp_path):
    (script := tmp_path / "train.py").write_text("""import torch
torch.full((2,), 300.0).half() * 300
torch.distributed.init_process_group("gloo")
torch.manual_seed(torch.distributed.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(5000, 8).bfloat16())
model(torch.randint(5000, (8,))).tanh().sum().backward()
torch.optim.SGD(model.parameters(), 0.1).step()
torch.distributed.destroy_process_group()
""")
    said = passes(diagnose_command(*TORCHRUN, script, flags=["--precision", "--output", tmp_path / "out.json"])).stderr
    assert sorted(re.findall(r"^dtype-autofix: overflow at \S+:2 on rank (\d)", said, re.M)) == ["0", "1"]
    assert re.search("has 1 finding, but it could not watch .*the precision of what collectives return", said)
    drifts = json.loads((tmp_path / "out.json").read_text())["drifts"]
    assert [0 < each["drift"] < 0.02 for each in drifts if "gradients" in each["what"]] == [True]
