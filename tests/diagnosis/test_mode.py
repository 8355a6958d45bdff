"""The dispatch mode leaves the program as it is, and says where it could not look."""

import gc
from pathlib import Path

import pytest
import torch
import torch._dynamo
from torch.utils._python_dispatch import TorchDispatchMode

import dtype_autofix
from dtype_autofix.diagnosis.checks.whole_numbers import WholeNumberCheck
from dtype_autofix.diagnosis.notes import Notes
from helpers import needs, passes, run
from support.findings import diagnose_command, diagnosed, gaps_in


def overflow():
    return torch.full((4,), 300.0).half() * 300


@pytest.mark.slow
def test_modes_and_subclasses_see_the_calls_that_they_see_without_it():
    stock = passes(run(script := Path(__file__).with_name("script_mode.py"), DTYPE_AUTOFIX="off")).stdout
    assert "Tensor meta" in stock and "tensor True ()" in stock
    for start in run, diagnose_command:
        assert passes(start(script)).stdout == stock


def test_what_is_known_of_a_tensor_is_forgotten_with_it():
    with dtype_autofix.diagnose() as report:
        kept, batch = torch.ones(2).double(), [torch.ones(2) for _ in range(3000)]
        del batch
        for _ in range(6000):
            torch.ones(2)
        assert sum(type(each) is Notes for each in gc.get_objects()) < 1000
        torch.nn.Linear(2, 2)(kept)
    assert "by a cast" in report.findings[0].message
    gc.collect()
    assert not any(type(each) is Notes for each in gc.get_objects())


@pytest.mark.parametrize("is_compiled_first", [False, pytest.param(True, marks=needs("torch", ">=2.2"))])
def test_compiled_code_stays_compiled_and_the_rest_is_watched(is_compiled_first):
    runs = []

    def compile():
        torch._dynamo.reset()
        return torch.compile(lambda x: x * 2, backend=lambda graph, _: lambda *args: runs.append(1) or graph(*args))

    earlier = compile() if is_compiled_first else None
    report = diagnosed(lambda: ((earlier or compile())(torch.ones(2)), overflow()))
    assert runs == [1] and [each.kind for each in report.findings] == ["overflow"]
    assert gaps_in(report) == ["diagnose could not watch code under torch.compile or torch.export."]


def test_a_mode_that_was_on_first_is_named():
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {})

    with Counting():
        report = diagnosed(overflow)
    assert "could not watch operators under Counting" in str(report)


def test_a_check_that_fails_is_named_and_takes_no_other_with_it(monkeypatch):
    monkeypatch.setattr(WholeNumberCheck, "after_op", lambda *_: 1 / 0)
    with dtype_autofix.diagnose() as report:
        assert overflow().isinf().all()
    assert [each.kind for each in report.findings] == ["overflow"]
    assert gaps_in(report) == ["diagnose could not watch the operators at which one of its checks failed."]
