"""Trains under fully_shard or tensor parallelism, and prints rank 0's losses and weights for each run named."""

import contextlib
import json
import sys

import torch
import torch.nn.functional as F
from ranks import notices, on_two_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

BF16 = torch.bfloat16


def train(mesh, dtype=torch.float32, around=None, each_step=None, rate=1e-2, scale=1, policy=None, parallel=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)).to(dtype)
    if parallel:
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    elif mesh:
        for part in model[0], model:
            fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=policy))
    optimizer, losses = torch.optim.AdamW(model.parameters(), rate), []
    batch, labels = torch.randn(8, 16).to(dtype), torch.randint(16, (8,))
    with around or contextlib.nullcontext():
        for _ in range(12):
            with each_step or contextlib.nullcontext():
                loss = F.cross_entropy(model(batch), labels) * scale
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    weight = model[0].weight.full_tensor() if mesh else model[0].weight
    return [*losses, *weight.flatten().tolist(), torch.rand(1).item()]


def large_loss(mesh):
    model = fully_shard(nn.Linear(2, 6), mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=torch.float16))
    return [F.cross_entropy(model(torch.zeros(80_000, 2)), torch.zeros(80_000).long()).item()]


RUNS = {
    "float32": train,
    "policy": lambda mesh: train(mesh, policy=BF16),
    "bfloat16": lambda mesh: train(mesh, BF16),
    "autocast": lambda mesh: train(mesh, each_step=torch.autocast("cpu", BF16)),
    "parallel": lambda mesh: train(mesh, parallel=True),
    "parallel bfloat16": lambda mesh: train(mesh, BF16, parallel=True),
    "uncached": lambda mesh: train(mesh, around=torch.autocast("cpu", BF16, cache_enabled=False)),
    "one block": lambda mesh: train(mesh, around=torch.autocast("cpu", BF16)),
    "parallel uncached": lambda mesh: train(
        mesh, around=torch.autocast("cpu", BF16, cache_enabled=False), parallel=True
    ),
    "parallel one block": lambda mesh: train(mesh, around=torch.autocast("cpu", BF16), parallel=True),
    "lost updates": lambda mesh: train(mesh, BF16, rate=1e-6),
    "small updates": lambda mesh: train(mesh, BF16, rate=1e-4),
    "small updates unsharded": lambda mesh: train(None, BF16, rate=1e-4),
    "float16 adam": lambda mesh: train(mesh, torch.float16, scale=1e-3),
    "large loss": large_loss,
}


def work(rank):
    mesh, seen = init_device_mesh("cpu", (2,)), {}
    for name in sys.argv[1:]:
        notices.clear()
        seen[name] = {"numbers": RUNS[name](mesh), "notices": " ".join(notices)}
    if rank == 0:
        print(json.dumps(seen))


if __name__ == "__main__":
    on_two_ranks(work)
