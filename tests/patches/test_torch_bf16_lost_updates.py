import re

import pytest
import torch
from torch import nn, optim
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR

from helpers import needs, toy_llama


class WithCopies(optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data.copy_(self.state[weight].setdefault("copy", weight.detach().float()).sub_(1e-6 * weight.grad))


class RoundingAtRandom(optim.SGD):
    """Most of its updates move nothing, and they add up all the same."""

    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data.view(-1)[0] -= 1e-3


def by_hand(optimizer):
    class Schedule:
        peak, steps = optimizer.param_groups[0]["lr"], 0

        def step(self):
            self.steps += 1
            optimizer.param_groups[0]["lr"] = self.peak * min(1, 10.0 ** (self.steps // 4 - 4))

    (schedule := Schedule()).step()
    return schedule


def warm_up(steps):
    return lambda optimizer: LambdaLR(optimizer, lambda step: min(1, step / steps))


@pytest.mark.parametrize(
    ("kind", "rate", "schedule", "warnings"),
    [
        (optim.AdamW, 1e-5, None, 1),
        (optim.AdamW, 1e-5, warm_up(2000), 1),
        (optim.AdamW, 1e-5, by_hand, 1),
        (optim.SGD, 1e-4, warm_up(10), 1),
        (optim.RMSprop, 1e-6, None, 1),
        (optim.AdamW, 3e-3, None, 0),
        (optim.AdamW, 3e-3, warm_up(2000), 0),
        (optim.AdamW, 3e-3, by_hand, 0),
        (optim.AdamW, 3e-3, lambda optimizer: OneCycleLR(optimizer, 3e-3, 1000, div_factor=1e4), 0),
        (optim.RMSprop, 3e-3, warm_up(2000), 0),
        (optim.AdamW, 0.0, None, 0),
        (WithCopies, 1e-6, None, 0),
        (RoundingAtRandom, 1e-6, None, 0),
    ],
)
def test_the_verdict_goes_by_the_peak_rate(kind, rate, schedule, warnings, notices):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(2000, 64), nn.Linear(64, 64)).bfloat16()
    nn.init.normal_(model[0].weight, std=0.02)
    optimizer, state = kind(model.parameters(), lr=rate), torch.get_rng_state()
    scheduler = schedule and schedule(optimizer)
    for _ in range(30):
        model(torch.arange(8)).float().square().mean().backward()
        optimizer.step(), optimizer.zero_grad(), scheduler and scheduler.step()
    assert len(notices) == warnings and torch.equal(state, torch.get_rng_state())


def test_a_schedule_that_gives_the_rate_itself(notices):
    weight = nn.Parameter(torch.ones(64).bfloat16())
    optimizer, weight.grad = optim.AdamW([weight], lr=1.0), torch.ones_like(weight)
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1e-5 * min(step / 4, 1))
    for _ in range(20):
        optimizer.step(), scheduler.step()
    assert len(notices) == 1 and "100%" in notices[0]


def test_the_share_is_the_one_that_is_really_lost(notices):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.randn(300, 300).bfloat16() / 50)
    optimizer = optim.AdamW([weight], lr=2e-5, weight_decay=0)
    for _ in range(8):
        before, weight.grad = weight.detach().clone(), torch.ones_like(weight)
        optimizer.step()
    assert abs(int(re.search(r"(\d+)%", notices[0])[1]) - 100 * (weight == before).float().mean()) < 3


@needs("torch", ">=2.4")
def test_trainer(tmp_path, notices):
    from transformers import Trainer, TrainingArguments

    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (8, 8))]
    options = {"use_cpu": True, "save_strategy": "no", "report_to": [], "warmup_steps": 2}
    arguments = TrainingArguments(tmp_path, max_steps=6, learning_rate=1e-5, **options)
    Trainer(toy_llama().bfloat16(), arguments, train_dataset=rows).train()
    assert len(notices) == 1 and "torch_bf16_master_weights" in notices[0]
