"""The shadows do not grow with the steps, and give way when memory runs out."""

import sys
from pathlib import Path

import pytest
import torch

import dtype_autofix
from dtype_autofix.diagnosis.shadows import memory
from helpers import passes
from support.findings import diagnose_command, gaps_in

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
@pytest.mark.parametrize("left, stops", [(40, False), (20, True)])
def test_shadows_stop_before_linux_would_kill_the_process(limited, left, stops, tmp_path, monkeypatch):
    for name, text in LINUX_FILES[limited].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.format(left=left, rest=900 - left))
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    with dtype_autofix.diagnose(precision=True) as report:
        assert torch.full((2**23 + 1,), 0.1, dtype=torch.bfloat16)[0].item() == 0.10009765625
    assert gaps_in(report) == ["diagnose could not watch precision after its shadows ran out of memory."] * stops


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
@pytest.mark.parametrize("whose", ["shadows", "program"])
def test_shadows_do_not_grow_and_give_way_when_an_allocation_fails(whose):
    done = passes(diagnose_command(Path(__file__).with_name("script_memory.py"), whose, flags=["--precision"]))
    assert (
        done.stdout == "0.10009765625 0.0\n" and done.stderr.count("has stopped") == 1 and "failed" not in done.stderr
    )
    assert "nothing was compared with float32" in done.stderr
    assert "could not watch precision after its shadows ran out of memory" in done.stderr
