"""Programs with CUDA graphs. Each warms up on one line and captures on another, as torch's manual does."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

program, device = sys.argv[1:]


@contextlib.contextmanager
def stand_in_for_a_capture():
    """Tensors say that they are being captured, and any read of one is counted."""
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(torch.Tensor, "is_cuda", True))
        patches.enter_context(mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True))
        reads = [
            patches.enter_context(mock.patch.object(torch.Tensor, name)) for name in ("item", "tolist", "__bool__")
        ]
        yield
    assert not any(read.called for read in reads)


def assert_same_when_captured(warm_up, step):
    if device == "cpu":
        want = warm_up()
        with stand_in_for_a_capture():
            got = step()
    else:
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            want = warm_up()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            got = step()
        graph.replay()
    assert got.dtype is want.dtype and got.any() and torch.equal(got, want)


@torch.no_grad()
def layer():
    model, x = nn.Linear(64, 16).to(device).half(), torch.randn(32, 64, device=device)
    assert_same_when_captured(lambda: model(x), lambda: model(x))


def labels():
    logits, ids = torch.randn(6, 4, device=device), torch.randint(4, (6,), dtype=torch.int32, device=device)
    assert_same_when_captured(lambda: F.cross_entropy(logits, ids), lambda: F.cross_entropy(logits, ids))


def large_loss(counted=70_000):
    logits = torch.randn(70_000, 4, device=device).half().requires_grad_()
    ids = torch.where(torch.arange(70_000, device=device) < counted, 0, -100)
    assert_same_when_captured(
        lambda: torch.autograd.grad(F.cross_entropy(logits, ids), logits)[0],
        lambda: torch.autograd.grad(F.cross_entropy(logits, ids), logits)[0],
    )


def healthy_loss():
    large_loss(counted=2000)


def healthy_mask():
    x = torch.randn(2, 2, 192, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    mask = torch.ones(192, 192, dtype=torch.bool, device=device).tril()
    assert_same_when_captured(*[lambda: F.scaled_dot_product_attention(x, x, x, mask)] * 2)


def reduce_overhead():
    model = nn.Linear(4, 4, device=device, dtype=torch.float16).requires_grad_(False)
    compiled = torch.compile(lambda x: model(x) * 2, mode="reduce-overhead")
    for x in torch.randn(5, 2, 4, device=device):
        torch.testing.assert_close(compiled(x), model(x.half()) * 2)


def assert_not_retyped(model, run):
    scaler = torch.amp.GradScaler(device, 1.0)
    scaler.scale(run(model.weight.new_ones(2, 4)).float().sum()).backward()
    error = ThreadPoolExecutor().submit(scaler.step, torch.optim.Adam(model.parameters())).exception()
    assert "CUDA graph" in error.__notes__[0] and model.weight.dtype is torch.float16


def weights_of_a_graph():
    model = nn.Linear(4, 4).to(device).half()
    with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model.weight * 2
    assert_not_retyped(model, model)
    graph.replay()


def weights_of_a_compiled_graph():
    model = nn.Linear(4, 4).to(device).half()
    assert_not_retyped(model, torch.compile(model, mode="reduce-overhead"))


torch.manual_seed(0)
globals()[program]()
