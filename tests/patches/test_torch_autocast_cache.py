import contextlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from helpers import needs, passes, run_code, same


def autocast(**options):
    return torch.autocast("cpu", torch.bfloat16, **options)


class Product(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return x @ self.weight


class PlainDescent(torch.optim.Optimizer):
    """It writes through .data, which torch does not count as a change."""

    def __init__(self, weights):
        super().__init__(weights, {})

    def step(self, closure):
        closure()
        for weight in self.param_groups[0]["params"]:
            weight.data -= 0.1 * weight.grad


def train(outer, build=lambda: nn.Linear(4, 4), kind=torch.optim.Adam, after_step=tuple, **options):
    torch.manual_seed(0)
    model, x = build(), torch.randn(4, 4)
    optimizer = kind(model.parameters())

    def closure():
        optimizer.zero_grad()
        with autocast(**options):
            loss = model(x).float().square().mean()
        loss.backward()
        return loss

    with outer:
        for _ in range(6):
            optimizer.step(closure)
            after_step()
    return list(model.parameters())


@pytest.mark.parametrize("build", [lambda: nn.Linear(4, 4), lambda: nn.Conv1d(4, 4, 1), Product])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.LBFGS, PlainDescent])
@pytest.mark.parametrize("enabled", [True, False])
def test_a_loop_inside_one_block_learns_as_with_a_block_for_each_step(build, kind, enabled, notices):
    want = train(contextlib.nullcontext(), build, kind)
    assert not notices
    # LBFGS takes dot products, which an enabled block would lower.
    same(train(autocast(enabled=enabled and kind is not torch.optim.LBFGS), build, kind), want)
    assert len(notices) == 1 and "clear_autocast_cache" in notices[0]


@pytest.mark.parametrize("options", [{"cache_enabled": False}, {"after_step": lambda: torch.clear_autocast_cache()}])
def test_a_loop_that_has_been_corrected_is_left_alone(options, notices):
    same(train(autocast(), **options), train(contextlib.nullcontext()))
    assert not notices


def test_the_cache_is_kept_for_weights_that_were_not_stepped(notices):
    stepped, other, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(4, 4)
    with autocast():
        before = (x @ other.weight).grad_fn.next_functions[1][0]
        stepped(x).sum().backward()
        torch.optim.SGD(stepped.parameters(), 0.1).step()
        assert (x @ other.weight).grad_fn.next_functions[1][0] is before
    assert not notices


def test_a_forward_after_the_last_step_sees_the_new_weights(notices):
    model, x = nn.Linear(4, 4), torch.randn(4, 4)
    with autocast():
        model(x).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        got = model(x)
    with autocast():
        same(got, model(x))
    assert len(notices) == 1


@contextlib.contextmanager
def frozen(model):
    model.requires_grad_(False)
    yield
    model.requires_grad_(True)


@pytest.mark.parametrize("validating", [lambda _: torch.no_grad(), lambda _: torch.inference_mode(), frozen])
@pytest.mark.parametrize("forward", [nn.Module.__call__, lambda model, x: checkpoint(model, x, use_reentrant=False)])
def test_a_loop_that_validates_after_each_step(validating, forward, notices):
    def run(**options):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)), torch.randn(4, 4)
        optimizer, scores = torch.optim.SGD(model.parameters(), 0.1), []
        with autocast(**options):
            for _ in range(4):
                forward(model, x).float().square().mean().backward()
                optimizer.step(), optimizer.zero_grad()
                with validating(model):
                    scores.append(model(x).sum().item())
        return scores

    assert run() == run(cache_enabled=False) and notices


@pytest.mark.slow
@needs("torch", ">=2.3")
def test_a_notebook_that_never_leaves_autocast_with_a_scaler():
    code = """
        import sys, torch
        torch.manual_seed(0)
        model, x = torch.nn.Linear(4, 4), torch.randn(8, 4)
        optimizer, scaler = torch.optim.Adam(model.parameters(), 0.05), torch.amp.GradScaler("cpu", 64.0)
        torch.autocast("cpu", torch.float16).__enter__()
        for _ in range(10):
            scaler.scale(loss := model(x).float().square().mean()).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            {}
        print(loss.item())
    """
    stale, by_hand = (
        passes(run_code(code.format(f), DTYPE_AUTOFIX="off")) for f in ("", "torch.clear_autocast_cache()")
    )
    assert passes(run_code(code.format(""))).stdout == by_hand.stdout != stale.stdout
