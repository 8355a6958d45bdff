"""A repair that is repeated from the same line skips the refusal. It has to do just what the first one did."""

import inspect
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import dtype_autofix
from dtype_autofix.intercept import dispatch
from helpers import needs, refused, stands

X = torch.linspace(-1, 1, 8, dtype=torch.float64).view(2, 4)


def fired():
    return dtype_autofix.status()["patches"]["torch_layer_input"]["fired"]


@pytest.fixture
def forward():
    """Calls one layer, always from the same line."""
    layer = nn.Linear(4, 4)
    call = lambda x: layer(x)  # noqa: E731
    with torch.no_grad():
        call(X)
        yield call


def test_it_is_counted_and_not_refused_again(forward, monkeypatch):
    monkeypatch.delattr(dispatch, "repair")
    before = fired()
    assert all(torch.equal(forward(X * scale), forward((X * scale).float())) for scale in (1, 2, 3))
    assert fired() == before + 3


def test_a_rare_fault_is_refused_again_so_that_healthy_calls_need_no_look(forward, monkeypatch):
    monkeypatch.setattr(dispatch, "_is_refusal", refusals := mock.Mock(wraps=dispatch._is_refusal))
    for healthy_calls, expected in (5, 0), (30, 0), (100, 1), (5, 1):
        *_, want = [forward(X.float()) for _ in range(healthy_calls)]
        assert torch.equal(forward(X), want) and refusals.call_count == expected


def test_values_are_checked_each_time(forward):
    x = X.clone()
    forward(x)
    for too_large in x.mul_(1e300), X * 1e300:
        with refused("same dtype", "inf"):
            forward(too_large)


def test_values_that_change_behind_torchs_back_are_checked_too(forward):
    x = X.clone()
    forward(x)
    x.numpy()[0] = 1e300
    with refused("same dtype", "inf"):
        forward(x)


def test_autocast_keeps_its_own_work(forward):
    forward(X.bfloat16())
    before = fired()
    with torch.autocast("cpu", torch.bfloat16):
        assert forward(X.bfloat16()).dtype is torch.bfloat16
    assert fired() == before


@pytest.mark.parametrize(
    ("call", "accepted", "refused"),
    [
        (lambda order: torch.linalg.norm(X.bfloat16(), order), 1, 2),
        (lambda n: torch.cdist(*[X.new_ones(n, 2).bfloat16()] * 2), 32, 8),
    ],
)
def test_a_call_that_torch_accepts_is_not_repaired_after_one_that_it_refused(call, accepted, refused):
    with torch.no_grad():
        first, second, third = (call(each) for each in (accepted, refused, accepted))
    assert second.dtype is torch.float32 and third.dtype is first.dtype


@needs("torch", ">=2.6")
def test_a_scalar_that_torch_promotes_is_not_repaired_after_a_vector_that_it_refused():
    start, weight = torch.ones(2).bfloat16(), torch.full((2,), 0.5)
    with torch.no_grad():
        results = [torch.lerp(start, start, each) for each in (weight, weight[0])]
    assert [each.dtype for each in results] == [torch.float32, torch.bfloat16]


@pytest.mark.parametrize("is_the_default", [False, True])
def test_a_fill_that_fits_another_dtype_is_left_as_it_is(is_the_default):
    def filled(dtype):
        torch.set_default_dtype(dtype if is_the_default else torch.float32)
        return torch.full((2,), -1e9, dtype=None if is_the_default else dtype)[0].item()

    with torch.no_grad():
        assert [filled(dtype) for dtype in (torch.float16, torch.float32)] == [-65504, -1e9]


def test_a_write_that_fails_half_way_is_not_made_twice():
    def add(total, *index):
        return total.scatter_add_(0, torch.tensor(index), torch.ones(2))

    total = torch.zeros(2).double()
    with torch.no_grad():
        add(torch.zeros(2).double(), 0, 1)
        with stands(RuntimeError):
            add(total, 0, 5)
    assert total.tolist() == [1, 0]


def test_a_mode_sees_the_call_as_it_was_written(forward):
    class Answer(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return args[0]

    with Answer():
        assert forward(X) is X


def test_another_line_gets_its_own_notice_and_keeps_its_own_fallback(notices):
    weight = torch.ones(4, 4)
    F.linear(X, weight)
    F.linear(X, weight)
    with pytest.raises(RuntimeError, match=r"dtype|scalar type"):
        F.linear(X, weight)
    assert len(notices) == 2


def test_running_statistics_and_random_draws_happen_once_for_each_call():
    def run(x):
        torch.manual_seed(0)
        norm = nn.BatchNorm1d(4)
        outputs = [F.scaled_dot_product_attention(norm(x)[None], x[None], x[None], dropout_p=0.5) for _ in range(3)]
        return outputs, norm.state_dict(), torch.rand(1)

    torch.testing.assert_close(run(X), run(X.float()), rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_recomputes_a_repaired_layer(reentrant):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 1)), X.clone().requires_grad_()
    want = torch.autograd.grad(model(x.float()).sum(), x)[0]
    for _ in range(3):
        checkpoint(model, x, use_reentrant=reentrant).sum().backward()
        assert torch.equal(x.grad, want)
        x.grad = None


@needs("torch", ">=2.5")
def test_selective_checkpointing_sees_no_refused_call():
    layer, x = nn.Linear(4, 4), X.clone().requires_grad_()
    contexts = lambda: torch.utils.checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])  # noqa: E731
    checkpoint(lambda x: layer(x).tanh(), x, use_reentrant=False, context_fn=contexts).sum().backward()
    assert torch.equal(x.grad, torch.autograd.grad(layer(x.float()).tanh().sum(), x)[0])


@needs("torch", ">=2.4")
def test_another_autocast_dtype_is_another_repair():
    query, key = X[None], X[None].float()
    for dtype in torch.bfloat16, torch.float16:
        with torch.autocast("cpu", dtype), torch.no_grad():
            assert torch.equal(*(F.scaled_dot_product_attention(each, key, key) for each in (query, query.to(dtype))))


def test_a_mask_that_numpy_rewrites_is_read_again():
    mask, attend = torch.zeros(2, 2, dtype=torch.int64), F.scaled_dot_product_attention
    for values in [1, 0], [0, -10000]:
        mask.numpy()[:] = values
        assert torch.equal(attend(X, X, X, mask), attend(X, X, X, torch.tensor([True, False]).expand(2, 2)))


@needs("torch", "<2.16")
def test_a_trace_holds_the_cast(forward):
    layer = nn.Linear(4, 4)
    assert torch.equal(torch.jit.trace(layer, X)(X * 2), layer((X * 2).float()))


@needs("torch", ">=2.4")
@pytest.mark.parametrize("strict", [True, False])
def test_an_exported_program_holds_the_cast(strict):
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4).double())
    program = torch.export.export(model, (X.bfloat16(),), strict=strict).module()
    want = model[1](inspect.unwrap(F.linear)(X.bfloat16().float(), *model[0].parameters()).double())
    assert torch.equal(program(X.bfloat16()), want)
