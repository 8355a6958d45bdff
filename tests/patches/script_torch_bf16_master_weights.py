"""Compares torch_bf16_master_weights with float32 copies that are kept by hand, bit for bit."""

import copy
import functools
import io

import pytest
import torch
from torch import nn, optim

torch.manual_seed(0)
START, X = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).bfloat16(), torch.randn(16, 8).bfloat16()
START.unused = nn.Parameter(torch.ones(2).bfloat16())


def loss_of(model):
    model.zero_grad()
    loss = (model(X).float() - 3).square().mean()
    loss.backward()
    return loss


def by_hand(kind, steps):
    model = copy.deepcopy(START)
    pairs = [(weight, weight.detach().float()) for weight in model.parameters()]
    optimizer = kind([master for _, master in pairs])

    def closure():
        for weight, master in pairs:
            weight.data.copy_(master)
        loss = loss_of(model)
        for weight, master in pairs:
            master.grad = None if weight.grad is None else weight.grad.float()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return [master.bfloat16() for _, master in pairs]


def train(kind, steps, checkpoint=None, with_closure=True):
    model = copy.deepcopy(START)
    optimizer = kind(model.parameters())
    if checkpoint:
        for each, state in zip((model, optimizer), torch.load(io.BytesIO(checkpoint))):
            each.load_state_dict(state)
    for _ in range(steps):
        optimizer.step(lambda: loss_of(model)) if with_closure else (loss_of(model), optimizer.step())
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    return [weight.detach() for weight in model.parameters()], file.getvalue()


def same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


for each in optim.AdamW, optim.Adagrad, optim.SGD, functools.partial(optim.LBFGS, max_iter=2):
    kind = functools.partial(each, lr=1e-4)
    want = by_hand(kind, 40)
    same(train(kind, 40)[0], want)
    same(train(kind, 20, train(kind, 20)[1])[0], want)
same(train(optim.AdamW, 10, with_closure=False)[0], by_hand(optim.AdamW, 10))

# A checkpoint from before the patch was turned on has bfloat16 moments and no copies.
weight = nn.Parameter(torch.ones(2).bfloat16())
optimizer = optim.Adam([weight], lr=1e-3)
moments = {"step": torch.tensor(9000.0), "exp_avg": torch.ones(2).bfloat16(), "exp_avg_sq": torch.ones(2).bfloat16()}
optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: moments}})
weight.grad = torch.ones_like(weight)
for _ in range(100):
    optimizer.step()
same(weight.detach(), torch.full((2,), 0.9).bfloat16())

# What the program writes into a weight counts, and a step that raises leaves the real weights in the optimizer.
weight.data.fill_(5)
optimizer.step()
with pytest.raises(ZeroDivisionError):
    optimizer.step(lambda: 1 / 0)
assert weight.tolist() == [5, 5] and optimizer.param_groups[0]["params"][0] is weight

# The program's hooks work on the real weights and gradients.
weight = nn.Parameter(torch.ones(2).bfloat16())
optimizer, weight.grad = optim.SGD([weight], lr=1), torch.ones_like(weight)
optimizer.register_step_pre_hook(lambda *_: weight.grad.__setitem__(0, 0.25))
optimizer.register_step_post_hook(lambda *_: weight.data.clamp_(min=0.5))
optimizer.step()
assert weight.tolist() == [0.75, 0.5]
