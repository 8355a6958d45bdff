"""One fault of each kind that diagnose finds. A comment marks the line that each finding has to name."""

import threading

import numpy as np
import torch
from torch import nn


def in_a_thread():
    torch.full((4,), 300.0).half().float().mul(300).half()  # overflow


def in_inference_mode():
    with torch.inference_mode():
        torch.full((8, 8), 10, dtype=torch.uint8) - torch.full((8, 8), 20, dtype=torch.uint8)  # integers_wrapped


class Masters(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {})

    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight].setdefault("master", weight.detach().float() + 1e-4)


def resume():
    weights = [nn.Parameter(torch.ones(4).bfloat16())]
    old, new = Masters(weights), Masters(weights)
    old.step()
    new.load_state_dict(old.state_dict())  # updates_lost
    new.step()


thread = threading.Thread(target=in_a_thread)
thread.start()
thread.join()
in_inference_mode()
torch.arange(2048).bfloat16()  # whole_numbers_rounded
resume()
features = torch.from_numpy(np.ones((2, 4)))  # dtype_origin
nn.Linear(4, 2)(features * 2)
