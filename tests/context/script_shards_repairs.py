"""Faults on DTensors have the results, gradients, placements and collectives of the cast by hand."""

import sys

import torch
import torch.nn.functional as F
from ranks import notices, on_two_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
from torch.nn.attention import SDPBackend, sdpa_kernel

BF16, F32 = torch.bfloat16, torch.float32
# Each is given a float32 and a bfloat16 matrix, and the function that casts by hand, or does nothing.
FAULTS = {
    "linear": lambda wide, narrow, cast: F.linear(cast(wide, BF16), narrow),
    "wide linear": lambda wide, narrow, cast: F.linear(cast(narrow, F32), wide),
    "bias": lambda wide, narrow, cast: F.linear(wide, wide, cast(narrow[0], F32)),
    "addmm": lambda wide, narrow, cast: torch.addmm(cast(narrow, F32), wide, wide),
    "matmul": lambda wide, narrow, cast: wide @ cast(narrow, F32),
    "bmm": lambda wide, narrow, cast: torch.bmm(cast(narrow[None], F32), wide[None]),
    "einsum": lambda wide, narrow, cast: torch.einsum("ij,kj->ik", wide, cast(narrow, F32)),
    "lerp": lambda wide, narrow, cast: torch.lerp(wide, cast(narrow, F32), 0.25),
    "foreach": lambda wide, narrow, cast: torch._foreach_lerp([wide], [cast(narrow, F32)], 0.25)[0],
    "loss": lambda wide, narrow, cast: F.cross_entropy(wide, cast(labels_like(wide), torch.int64), reduction="none"),
    "mean": lambda wide, narrow, cast: cast(wide > 0, F32).mean(0),
    "attention": lambda wide, narrow, cast: attend(cast(wide.view(1, 4, 1, 4), BF16), narrow.view(1, 4, 1, 4)),
}
LAYOUTS = [(Replicate(), Replicate()), (Shard(0), Replicate()), (Shard(0), Shard(0)), (Shard(1), Shard(1))]


def attend(query, memory):
    with sdpa_kernel(SDPBackend.MATH):  # The CPU's fused kernel has no backward for DTensors.
        return F.scaled_dot_product_attention(query, memory, memory)


def labels_like(logits):
    return distribute_tensor(torch.tensor([0, 3, 1, 1], dtype=torch.int32), logits.device_mesh, [Replicate()])


def observed(fault, mesh, layout, cast):
    torch.manual_seed(0)
    leaves = [
        DTensor.from_local(torch.randn(4, 4).to(dtype), mesh, [placement]).requires_grad_()
        if placement.is_partial()
        else distribute_tensor(torch.randn(4, 4).to(dtype), mesh, [placement]).requires_grad_()
        for dtype, placement in zip((F32, BF16), layout)
    ]
    with CommDebugMode() as collectives:
        result = fault(*leaves, cast)
        if result.requires_grad:
            result.backward(torch.ones_like(result))
    tensors = [result, *(leaf.grad for leaf in leaves if leaf.grad is not None)]
    placements = [each.placements for each in tensors]
    return [each.full_tensor() for each in tensors], placements, dict(collectives.get_comm_counts())


def operators(mesh):
    for name, fault in FAULTS.items():
        for layout in [*LAYOUTS, *[(Partial(), Replicate())] * (name in ("linear", "matmul"))]:
            want = observed(fault, mesh, layout, torch.Tensor.to)
            before = len(notices)
            got = observed(fault, mesh, layout, lambda tensor, dtype: tensor)
            torch.testing.assert_close(got[0], want[0], rtol=0, atol=0, msg=lambda text, name=name: f"{name}: {text}")
            assert got[1:] == want[1:], (name, layout, got[1:], want[1:])
            assert layout is not LAYOUTS[0] or len(notices) == before + 1, name


def blocks(mesh):
    torch.manual_seed(0)
    block, head = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)).bfloat16(), nn.Linear(8, 2)
    parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    batch = torch.randn(4, 8)
    want = head(block(batch.bfloat16()).float())
    assert not notices
    for run in block, torch.compile(block, backend="aot_eager"):
        assert torch.equal(head(run(batch)), want)
    assert notices and not any("site-packages" in notice for notice in notices), notices


def input_gradient(mesh):
    torch.manual_seed(0)
    layer = parallelize_module(nn.Linear(64, 64), mesh, ColwiseParallel())
    batch, seen = torch.randn(32, 64).bfloat16().requires_grad_(), []
    for given in batch.float(), batch:
        with torch.profiler.profile() as profile:  # CommDebugMode would put hooks between the wrapping and the layer.
            gradient = torch.autograd.grad(layer(given).square().sum(), batch)[0].tolist()
        seen.append((gradient, [event.name for event in profile.events() if event.name.startswith("gloo:")]))
    assert seen[0] == seen[1] and len(seen[0][1]) == 1


def checks_of_values(mesh):
    """Only the second rank's rows would overflow, and both ranks keep the error."""
    rows = distribute_tensor(torch.tensor([[1.0, 2.0], [3.0, 1e6]]), mesh, [Shard(0)])
    weight, errors = distribute_tensor(torch.ones(2, 2).half(), mesh, [Replicate()]), []
    try:
        F.linear(rows, weight)
    except RuntimeError as error:
        errors.append(error)
    assert "DTensor" in errors[0].__notes__[0] and not notices


def parallel_loss(mesh):
    def gradient(dtype):
        logits = distribute_tensor(torch.arange(32.0).view(4, 8).sin(), mesh, [Shard(1)]).requires_grad_()
        with loss_parallel():
            F.cross_entropy(logits, torch.tensor([1, 5, 0, 4], dtype=dtype)).backward()
        return logits.grad.full_tensor()

    want = gradient(torch.int64)
    assert torch.equal(gradient(torch.int32), want) and not notices
    assert all(torch.equal(gradient(dtype), want) for dtype in (torch.uint8, torch.int16, torch.uint16))


def work(rank):
    mesh = init_device_mesh("cpu", (2,))
    for name in sys.argv[1:]:
        notices.clear()
        globals()[name](mesh)


if __name__ == "__main__":
    on_two_ranks(work)
