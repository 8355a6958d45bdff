"""diagnose names the line where a number went wrong, and leaves the command as it is."""

import json
import re

import pytest

from helpers import ROOT, diagnose, findings_in, marked_findings, needs, passes, run

PROGRAMS = ROOT / "tests/programs"


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    log = tmp_path_factory.mktemp("log")
    said, _, summary = passes(diagnose(PROGRAMS / "wrong_numbers.py", DTYPE_AUTOFIX_LOG=log)).stderr.partition(
        "diagnose has "
    )
    return said, summary, log


def test_each_finding_names_its_line_at_once_and_in_the_summary(faulty):
    said, summary, _ = faulty
    assert findings_in(said) == findings_in(summary) == marked_findings("wrong_numbers")
    assert "in backward, mul overflowed" in said and "could not watch code under torch.compile" in summary


def test_findings_reach_the_report_without_the_sizes(faulty):
    said, _, log = faulty
    lines = json.loads(run("-m", "dtype_autofix", "report", log, "--json").stdout)["lines"]
    logged = sorted((line["patch"], line["line"]) for line in lines if line.get("kind") == "finding")
    assert logged == marked_findings("wrong_numbers")
    assert "90000" in said and "90000" not in str([line.get("message") for line in lines])


def test_a_healthy_run_keeps_its_bits_and_has_no_findings():
    plain, watched = (passes(start(PROGRAMS / "healthy_training.py")) for start in (run, diagnose))
    assert watched.stdout == plain.stdout
    assert watched.stderr.endswith("dtype-autofix: diagnose has no findings.\n"), watched.stderr


def test_a_loss_with_a_small_term_brings_no_warning():
    code = "import torch\nloss = torch.ones((), requires_grad=True).bfloat16()\nloss + 0.001 * loss"
    assert passes(diagnose("-c", code)).stderr == "dtype-autofix: diagnose has no findings.\n"


def test_what_is_known_of_a_tensor_is_forgotten_with_it():
    code = """import torch
from dtype_autofix.diagnose import origins
kept, batch = torch.ones(2).double(), [torch.ones(2) for _ in range(3000)]
del batch
for _ in range(6000):
    torch.ones(2)
assert len(origins.table.entries) < 1000 and origins.of(kept).how == "by a cast"
"""
    passes(diagnose("-c", code))


def test_an_operator_that_cannot_be_redone_says_so_and_gets_a_fix_for_its_dtype():
    code = """import torch
library = torch.library.Library("mine", "DEF")
library.define("ratio(Tensor x) -> Tensor")
library.impl("ratio", lambda x: (x + 1 - 1) / (x + 1 - 1), "CPU")
torch.ops.mine.ratio(torch.tensor(1e-4).bfloat16()).item()
torch.ops.mine.ratio(torch.tensor(1e-4).half()).item()
torch.zeros(()).bfloat16().div_(0).item()
"""
    in_bfloat16, in_float16, in_place = re.findall(r"nan at .*", passes(diagnose("-c", code)).stderr)[:3]
    assert "could not be redone in float32. Fix by hand: compute this in float32" in in_bfloat16
    assert "could not be redone in float32. Fix by hand: use bfloat16" in in_float16
    assert "NaN in float32 too" in in_place


def test_an_error_that_stands_keeps_its_advice():
    done = diagnose("-c", "import torch; torch.nn.Embedding(4, 2)(torch.ones(2) / 2)")
    assert done.returncode == 1 and "explain float_token_ids" in done.stderr and "torch.ops" not in done.stderr


@needs("torch", ">=2.13")
def test_each_rank_is_watched(tmp_path):
    (script := tmp_path / "train.py").write_text("import torch\ntorch.full((2,), 300.0).half() * 300")
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    stderr = passes(diagnose(*launcher, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", script)).stderr
    assert sorted(re.findall(r"^dtype-autofix: overflow at \S+:2 on rank (\d)", stderr, re.M)) == ["0", "1"]
    assert "has 1 finding" in stderr


@needs("expecttest")
@needs("torch", ">=2.13")
def test_healthy_architectures_raise_no_alarm():
    assert "4 clean runs" in passes(run(ROOT / "tools/false_alarms.py", "gpt2", "t5")).stdout


def test_modes_and_subclasses_see_the_calls_that_they_see_without_it():
    stock = passes(run(PROGRAMS / "overriding.py", DTYPE_AUTOFIX="off")).stdout
    assert "Tensor meta" in stock and "tensor True ()" in stock
    for start in run, diagnose:
        assert passes(start(PROGRAMS / "overriding.py")).stdout == stock


def test_a_librarys_round_trip_through_float32_is_not_the_origin_of_a_dtype(tmp_path):
    (library := tmp_path / "site-packages").mkdir()
    (library / "norms.py").write_text("def normalize(x):\n    return (x.float() / 2).to(x.dtype)")
    (script := tmp_path / "train.py").write_text("""import norms, torch
x = torch.ones(2).bfloat16()
x = norms.normalize(x)
torch.nn.Linear(2, 2)(x)
""")
    said = passes(diagnose(script, PYTHONPATH=library)).stderr.partition("diagnose has ")[0]
    assert findings_in(said) == [("dtype_origin", 2)]
