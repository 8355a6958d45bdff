"""Faults from public reports, whose advice has to work."""

import torch
from torch.utils.checkpoint import checkpoint

from dtype_autofix.advice import lines, matching
from helpers import needs, stands

BF16 = torch.bfloat16


def advice_for(caught):
    return " ".join([caught.notes, *lines.advice_for(caught.value)])


@needs("torch", ">=2.4")
def test_an_in_place_product_under_the_other_half():
    def adapted(dtype):
        x = torch.ones(2, 2, dtype=BF16)
        with torch.autocast("cpu", dtype):
            return (x @ x).addmm_(x @ x, x)

    with stands(RuntimeError) as caught:
        adapted(torch.float16)
    assert advice_for(caught).count("Fix by hand") == 1 and "dtype=torch.bfloat16" in caught.notes
    assert adapted(BF16).eq(6).all()


def test_the_advice_for_lerp_into_a_narrower_weight_changes_the_weight():
    w, z, weight = torch.ones(2, dtype=BF16), torch.zeros(2), 0.5
    with stands(RuntimeError) as caught:
        w.lerp_(z, weight)
    pasted = matching.find(f'File "a.py", line 1, in f\n  w.lerp_(z, weight)\nRuntimeError: {caught.value}')[0].by_hand
    for advice in advice_for(caught), pasted:
        assert "w.copy_(w.float().lerp(z, weight))" in advice and "narrower operand up" not in advice
    assert w.copy_(w.float().lerp(z, weight)).tolist() == [0.5, 0.5]


@needs("torch", ">=2.1,<2.5")
def test_a_plain_checkpoint_after_a_forward_without_gradients():
    def backward(**options):
        layer, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)), torch.ones(4, 8)
        with torch.autocast("cpu", BF16, **options):
            torch.no_grad()(layer)(x)
            result = checkpoint(layer, x.requires_grad_(), use_reentrant=False)
        result.sum().backward()

    with stands(RuntimeError, "different metadata") as caught:
        backward()
    assert "cache_enabled=False" in advice_for(caught)
    backward(cache_enabled=False)


@needs("torch", ">=2.1")
def test_a_checkpoint_that_differs_without_autocast_gets_no_advice():
    sizes = iter([2, 3])
    result = checkpoint(
        lambda x: x[: next(sizes)].exp(), torch.ones(4, dtype=BF16).requires_grad_(), use_reentrant=False
    )
    with stands(RuntimeError, "different metadata") as caught:
        result.sum().backward()
    assert not lines.advice_for(caught.value)
