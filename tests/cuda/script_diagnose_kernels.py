"""Runs the function that its argument names. Each has a part that `diagnose` cannot watch."""

import contextlib
import sys

import torch
import triton
import triton.language as tl
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 16)).to("cuda", torch.bfloat16)
x, optimizer = torch.randn(32, 64, device="cuda").bfloat16(), torch.optim.SGD(model.parameters(), 0.1)


def step(forward=model):
    optimizer.zero_grad()
    (loss := forward(x).float().square().mean()).backward()
    optimizer.step()
    return loss.detach()


def train(forward):
    losses = [step(forward).item() for _ in range(6)]
    assert losses[-1] < losses[0]


def reduce_overhead():
    train(torch.compile(model, mode="reduce-overhead"))


def graphed_callables():
    train(torch.cuda.make_graphed_callables(model, (x,)))


def captured_step():
    with torch.cuda.stream(torch.cuda.Stream()):
        first = step().item()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = step()
    graph.replay()
    assert 0 < loss.item() <= first


def device_assertion():
    with contextlib.suppress(RuntimeError):
        (x[torch.tensor([99], device="cuda")] * x).sum().item()


@triton.jit
def store_squares(source, target):
    positions = tl.arange(0, 64)
    values = tl.load(source + positions).to(tl.float32)
    tl.store(target + positions, values * values)


def triton_overflow():
    large = torch.full((64,), 300.0, device="cuda", dtype=torch.float16)
    store_squares[(1,)](large, squares := torch.empty_like(large))
    assert nn.functional.layer_norm(squares, (64,)).sum().isnan()


def triton_writes_a_row():
    cache = torch.zeros(4096, 64, device="cuda", dtype=torch.bfloat16)
    cache[:4] = x[:4]
    for position in range(4, 8):
        store_squares[(1,)](x[position], cache[position])
        (cache[: position + 1] @ x[0]).tolist()


globals()[sys.argv[1]]()
