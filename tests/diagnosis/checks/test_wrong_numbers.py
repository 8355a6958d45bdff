"""Overflows, NaNs, rounded and wrapped numbers, and origins. A comment marks each line that a finding has to name."""

import threading

import numpy as np
import pytest
import torch
from torch import nn

from dtype_autofix.diagnosis import reads
from support.findings import diagnosed, found_in, lines_marked, marked_in

HALF, BF16 = torch.float16, torch.bfloat16


def large():
    return torch.full((4,), 300.0).half()  # dtype_origin before 2.1


def in_a_thread():
    def work():
        large().float().mul(300).half()  # overflow

    (thread := threading.Thread(target=work)).start()
    thread.join()


def overflows():
    x = large()
    x * x.pow(2).mean().rsqrt()  # overflow
    torch.mul(x, x, out=x)  # overflow
    torch.tensor([1e5, 2.0], dtype=HALF)  # overflow
    large().index_put_((torch.zeros(2).long(),), torch.tensor(6e4).half(), accumulate=True)  # overflow


def in_backward():
    weight = torch.full((4,), 1e-3, dtype=HALF, requires_grad=True)
    product = weight * large()  # overflow from 2.1
    (product.float() * 300).sum().backward()  # overflow before 2.1


def running_variance():
    if torch.__version__ < "2.3":  # It has no float16 norm on the CPU.
        return
    nn.BatchNorm1d(1).half()(torch.tensor([[2e3], [-2e3]]).half())  # overflow from 2.3


def epsilons():
    x = torch.tensor([[0.0, 0], [1, 2]]).half()
    y = x / (x.sum(1, keepdim=True) + 1e-8)  # zero_constant
    y.mean().item(), y[1].sum().item()
    eps = torch.tensor(1e-8, dtype=HALF)  # zero_constant
    (x / (x + eps)).sum().item()


def no_fault_of_the_dtype():
    (torch.zeros(2) / torch.zeros(2)).sum().item()  # nan


def small_integers():
    with torch.inference_mode():
        torch.full((8, 8), 10, dtype=torch.uint8) - torch.full((8, 8), 20, dtype=torch.uint8)  # integers_wrapped
    (torch.zeros(2, dtype=torch.uint8) - 128).float()  # integers_wrapped


def positions():
    torch.arange(2048).bfloat16()  # whole_numbers_rounded
    torch.tensor(range(1000), dtype=BF16)  # whole_numbers_rounded
    torch.linspace(0, 999, 1000, dtype=BF16)  # whole_numbers_rounded


def averages():
    torch.manual_seed(0)
    first, second, weight = torch.rand(64).bfloat16() + 1, torch.rand(64).bfloat16() + 1, torch.rand(64) + 2
    for _ in range(20):
        first.lerp_(weight.bfloat16(), 0.001)  # updates_lost
        second.copy_(second * 0.999 + weight * 0.001)  # updates_lost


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


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return np.ones(4)  # MADE


def origins():
    features = torch.from_numpy(np.ones((2, 4)))  # MADE
    nn.Linear(4, 2)(features * 2)  # dtype_origin
    features = torch.frombuffer(bytearray(32), dtype=torch.float64)  # MADE
    nn.Linear(4, 2)(features)  # dtype_origin
    for batch in torch.utils.data.DataLoader(Rows() + Rows(), 4, num_workers=1):
        nn.Linear(4, 2)(batch)  # dtype_origin


def weights_without_gradients():
    layer, x = nn.Linear(2, 2), torch.ones(1, 2)
    with torch.autocast("cpu", BF16):
        with torch.no_grad():
            layer(x)
        layer(x)  # no_gradient before 2.5


FAULTS = [in_a_thread, overflows, in_backward, running_variance, epsilons, no_fault_of_the_dtype, small_integers]
FAULTS += [positions, averages, resume, origins, weights_without_gradients]


@pytest.mark.parametrize("reads_are_joined", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_each_finding_names_its_line(fault, reads_are_joined, monkeypatch):
    if reads_are_joined:  # The CPU stands in for a GPU.
        monkeypatch.setattr(reads, "is_on_the_host", lambda tensor: False)
    assert found_in(diagnosed(fault)) == marked_in(fault, *{overflows: [large]}.get(fault, []))


def test_an_overflow_has_its_operator_and_its_size():
    (finding,) = diagnosed(in_backward).findings
    assert (finding.operator, finding.dtype) == ("mul", "float16")
    assert finding.message == "in backward, mul overflowed float16, whose limit is 65504. It reached 90000."


def test_a_dtype_that_is_too_wide_is_cast_at_the_call_and_its_origin_is_named():
    for finding, line in zip(
        diagnosed(origins).findings, [*lines_marked("MADE", origins), *lines_marked("MADE", Rows)]
    ):
        assert f"at {__file__}:{line}" in finding.message and "as it enters" in finding.fix_by_hand


def test_a_librarys_round_trip_through_float32_is_not_the_origin_of_a_dtype():
    library = {"__name__": "norms"}
    exec(compile("def normalize(x): return (x.float() / 2).to(x.dtype)", "/site-packages/norms.py", "exec"), library)

    def program():
        x = torch.ones(2).bfloat16()  # dtype_origin
        nn.Linear(2, 2)(library["normalize"](x))

    assert found_in(diagnosed(program)) == marked_in(program)


def test_an_operand_from_before_the_block_is_not_said_to_be_made_in_it():
    x = torch.ones(2).double()
    (finding,) = diagnosed(lambda: nn.Linear(2, 2)(x * 2)).findings
    assert finding.message.startswith("float64 was first seen at") and "made where diagnose was not" in finding.message
