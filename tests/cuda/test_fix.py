"""`fix` on a GPU: graphs, memory, and a whole command."""

import pytest
import torch

from helpers import passes, run
from support.projects import fix, traced

pytestmark = [pytest.mark.cuda, pytest.mark.current_stack]


def test_a_graph_is_captured_with_its_repair(tmp_path):
    (path := tmp_path / "train.py").write_text("""import torch
head, x, graph = torch.nn.Linear(8, 8).cuda(), torch.randn(4, 8, device="cuda").bfloat16(), torch.cuda.CUDAGraph()
with torch.no_grad():
    want = head(x * 2).softmax(-1)[0]
    with torch.cuda.graph(graph):
        got = head(x * 2).softmax(-1)[0]
graph.replay()
assert torch.equal(got, want)
""")
    assert len(traced(path).faults) == 2


def test_trials_take_under_three_times_the_logits(tmp_path):
    (path := tmp_path / "train.py").write_text("""import torch
head, hidden = torch.nn.Linear(8, 2**16).cuda().bfloat16(), torch.randn(2**10, 8).cuda().bfloat16()
with torch.no_grad():
    scores = head(hidden).float().log_softmax(-1)
""")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    traced(path)
    logits, of_the_program = 2**28, 2
    assert torch.cuda.max_memory_allocated() - before < (of_the_program + 3) * logits


def test_a_training_job_with_atomic_adds_is_verified(tmp_path):
    (path := tmp_path / "train.py").write_text("""import numpy as np, torch
net = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Dropout(), torch.nn.Linear(64, 1)).cuda().bfloat16()
optimizer = torch.optim.SGD(net.parameters(), 0.01)
for step in range(5):
    x = torch.from_numpy(np.random.normal(size=(4096, 8))).cuda()
    totals = torch.zeros(4, 1, device="cuda").index_add(0, torch.randint(4, (4096,), device="cuda"), net(x).float())
    totals.square().mean().mul(1e-6).backward()
    optimizer.step()
""")
    passes(fix(tmp_path))
    passes(run(path, DTYPE_AUTOFIX="off"))
