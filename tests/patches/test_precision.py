"""diagnose --precision measures the drift from float32, and leaves the command as it is."""

import json
import re
import sys

import pytest

from helpers import ROOT, audit, diagnose, findings_in, marked_findings, needs, passes, run

PROGRAMS = ROOT / "tests/programs"


def drifts_in(text):
    return [(float(share.replace(",", "")), what) for share, what in re.findall(r"fix: +([\d.,]+)%  (.*) at ", text)]


def test_the_table_has_the_drift_of_a_real_rerun_with_the_worst_first():
    code = """import copy, torch
torch.manual_seed(0)
exact, x = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 64)), torch.randn(64, 64)
results = []
for model in exact, copy.deepcopy(exact).bfloat16():
    output = model(x.to(model[0].weight.dtype))
    output.float().square().mean().backward()
    results.append([output, torch.cat([each.grad.flatten() for each in model.parameters()])])
    torch.optim.SGD(model.parameters(), 0.1).step(lambda: (output * 1.1).tolist())
for wide, half in zip(*results):
    print(100 * (wide - half).detach().norm().numpy() / wide.detach().norm().numpy())
"""
    done = passes(audit("-c", code))
    table = {what: share for share, what in drifts_in(done.stderr)}
    by_rerun = list(map(float, done.stdout.split()))
    assert [table["the output of Sequential"], table["the gradients"]] == pytest.approx(by_rerun, abs=0.051)
    assert min(by_rerun) > 0.2 and {"the loss", "tolist()"} <= table.keys()
    assert list(table.values()) == sorted(table.values(), reverse=True)
    assert done.stderr.endswith("diagnose has no findings.\n")


def test_a_finding_reaches_the_report_without_its_drift_and_a_killed_process_keeps_it(tmp_path):
    code = "import os, torch\nx = torch.full((16,), 0.999).bfloat16()\n(1 - x).tolist()\nos._exit(0)"
    said = passes(audit("-c", code, DTYPE_AUTOFIX_LOG=tmp_path)).stderr
    (line,) = json.loads(run("-m", "dtype_autofix", "report", tmp_path, "--json").stdout)["lines"]
    assert (line["patch"], line["kind"], line["line"]) == ("precision_lost", "finding", 3)
    assert "%" not in line["message"] and drifts_in(said) == [(100.0, "tolist()")]


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
@pytest.mark.parametrize("whose", ["shadows", "program"])
def test_shadows_do_not_grow_and_give_way_when_memory_runs_out(whose):
    done = passes(audit(PROGRAMS / "shadows_and_memory.py", whose))
    assert (
        done.stdout == "0.10009765625 0.0\n" and done.stderr.count("has stopped") == 1 and "failed" not in done.stderr
    )
    assert "nothing was compared with float32" in done.stderr
    assert "could not watch precision after its shadows ran out of memory" in done.stderr


ROOMY = {"proc/meminfo": "MemTotal:  1000 kB\nMemAvailable:  900 kB\n"}
LINUX_FILES = {
    "a machine": {"proc/meminfo": "MemTotal:  1000 kB\nMemFree:  5 kB\nMemAvailable:  {left} kB\n"},
    "a step of a job, with cgroup 2": {
        **ROOMY,
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": "1000\n",
        "sys/fs/cgroup/job/memory.stat": "anon {rest}\nfile 120\nshmem 100\nanon_thp 500\n",
    },
    "a container, with cgroup 1": {
        **ROOMY,
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n0::/\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
        "sys/fs/cgroup/memory/memory.stat": "shmem 100\ntotal_cache 120\ntotal_rss {rest}\ntotal_shmem 100\n",
    },
}


@pytest.mark.parametrize("limited", LINUX_FILES)
def test_shadows_stop_before_linux_would_kill_the_process(limited, tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    from dtype_autofix.diagnose.precision import memory

    def make_a_shadow(left):
        for name, text in LINUX_FILES[limited].items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text.format(left=left, rest=900 - left))
        memory.count(torch.empty(2**24))

    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    make_a_shadow(left=40)
    with pytest.raises(MemoryError):
        make_a_shadow(left=20)


def test_threads_may_write_rows_of_one_tensor():
    code = """import concurrent.futures, torch
x, out = torch.randn(256, 20).bfloat16(), torch.zeros(256, 20, dtype=torch.bfloat16)
with concurrent.futures.ThreadPoolExecutor(4) as pool:
    list(pool.map(lambda row: out[row].add_(x[row].softmax(-1)), range(256)))
out.tolist()
"""
    said = passes(audit("-c", code)).stderr
    assert [0.1 < share < 1 for share, _ in drifts_in(said)] == [True] and said.endswith("diagnose has no findings.\n")


def test_an_operator_may_wait_for_another_threads_operators():
    code = """import concurrent.futures, torch
x, library = torch.ones(2).bfloat16(), torch.library.Library("mine", "DEF")
library.define("twice(Tensor x) -> Tensor")
library.impl("twice", lambda _: concurrent.futures.ThreadPoolExecutor().submit(x.mul, 2).result(60), "CPU")
print(torch.ops.mine.twice(x).tolist())
"""
    assert passes(audit("-c", code)).stdout == "[2.0, 2.0]\n"


@needs("torch", ">=2.4")
def test_the_summary_names_what_has_no_shadow():
    code = """import torch
library = torch.library.Library("mine", "DEF")
library.define("twice(Tensor x) -> Tensor")
library.impl("twice", lambda x: print("ran") or x * 2, "CPU")
x, graphs = torch.randn(4).bfloat16(), []
torch.ops.mine.twice(x)
layers = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.ReLU())
torch.compile(layers, backend=lambda graph, _: print(len(graph.graph.nodes)) or graph, fullgraph=True)(x)
layers(x)
"""
    done = passes(audit("-W", "error::UserWarning", "-c", code))
    assert done.stdout == "ran\n4\n" and [what for _, what in drifts_in(done.stderr)] == ["the output of Sequential"]
    assert "could not watch the precision of mine::twice or code under torch.compile" in done.stderr


@needs("torch", ">=2.13")
def test_each_ranks_gradients_are_compared_before_they_are_averaged(tmp_path):
    (script := tmp_path / "train.py").write_text("""import torch
torch.distributed.init_process_group("gloo")
torch.manual_seed(torch.distributed.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(5000, 8).bfloat16())
model(torch.randint(5000, (8,))).tanh().sum().backward()
torch.optim.SGD(model.parameters(), 0.1).step()
torch.distributed.destroy_process_group()
""")
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    said = passes(audit(*launcher, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", script)).stderr
    assert [0 < share < 2 for share, what in drifts_in(said) if "gradients" in what] == [True]
    assert re.search("no findings, but it could not watch .*the precision of what collectives return", said)


def test_three_faults_need_no_shadow_and_their_fixes_end_them():
    code = """import runpy, sys
runpy.run_path(sys.argv[1])
print("with the fixes", file=sys.stderr)
sys.modules["dtype_autofix.diagnose.findings"].forget()
sys.argv.append("fixed")
runpy.run_path(sys.argv[1])
assert not [name for name in sys.modules if name.startswith("dtype_autofix.diagnose.precision")]
"""
    said = passes(diagnose("-c", code, PROGRAMS / "silent_faults.py")).stderr.partition("diagnose has ")[0]
    faulty, _, fixed = said.partition("with the fixes")
    assert findings_in(faulty) == marked_findings("silent_faults") and not findings_in(fixed)
    assert "drift" not in said and "failed" not in said


@needs("expecttest")
@needs("torch", ">=2.13")
def test_healthy_architectures_raise_no_alarm():
    assert "2 clean runs" in passes(run(ROOT / "tools/drifts.py", "llama")).stdout
