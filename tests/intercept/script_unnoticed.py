"""After each kind of call that the package looks at, `del` has to free a tensor at once, with the collector off.

The first time counts too, since that is when source is read and modules are imported.
"""

import gc
import weakref

import torch
import torch.nn.functional as F
from torch import nn

NARROW, WIDE = torch.ones(2, 2).bfloat16(), torch.ones(2, 2)


class Ignoring:
    """Unlike `suppress`, it does not tell the package that the error is expected."""

    def __enter__(self):
        pass

    def __exit__(self, kind, error, traceback):
        return kind is RuntimeError


def check(function):
    for _ in range(3):
        assert function()() is None, f"{function.__name__} keeps a deleted tensor alive"


def own_fallback():
    large = torch.ones(9)
    try:
        NARROW @ WIDE
    except RuntimeError:
        large += 1
    reference = weakref.ref(large)
    del large
    assert reference() is None
    return reference


def repaired_layer():
    model = nn.Sequential(nn.Linear(2, 2))
    with torch.no_grad():
        model(NARROW)
    return weakref.ref(model[0].weight)


def repaired_statement():
    operand = NARROW.clone()
    with torch.no_grad():
        F.mse_loss(operand @ WIDE, WIDE)
    reference = weakref.ref(operand)
    del operand
    assert reference() is None
    return reference


class Deleting(nn.Linear):
    def forward(self, x):
        large = torch.ones(9)
        super().forward(x)
        reference = weakref.ref(large)
        del large
        assert reference() is None
        return reference


def repair_inside_a_forward():
    return Deleting(2, 2).forward(NARROW)


def declined_call():
    operand = WIDE.double() * 1e300
    with Ignoring():
        nn.Linear(2, 2)(operand)
    return weakref.ref(operand)


def call_that_fails_again():
    operand = torch.ones(3).double()
    with Ignoring():
        nn.Linear(2, 2)(operand)
    return weakref.ref(operand)


def optimizer_with_a_closure():
    weight = torch.ones(2, 2, dtype=torch.bfloat16, requires_grad=True)
    weight.grad, optimizer = torch.ones_like(weight), torch.optim.SGD([weight], lr=0.5)
    for _ in range(7):
        optimizer.step(lambda: None)
    return weakref.ref(weight)


def snapshot_of_its_own():
    settings = locals()
    operand = NARROW.clone()
    nn.Linear(2, 2)(operand)
    assert settings == {}
    return weakref.ref(operand)


torch.optim.SGD([WIDE], lr=0.5).step()  # It imports dynamo, which leaves cycles of its own.
gc.disable()
for each in (
    own_fallback,
    repaired_layer,
    repaired_statement,
    repair_inside_a_forward,
    declined_call,
    call_that_fails_again,
    optimizer_with_a_closure,
    snapshot_of_its_own,
):
    check(each)
