"""The dispatch mode leaves the program as it is, and says where it could not look."""

import gc
from pathlib import Path

import pytest
import torch
import torch._dynamo
from torch.utils._python_dispatch import TorchDispatchMode

import dtype_autofix
from dtype_autofix.diagnosis import reads
from dtype_autofix.diagnosis.checks.whole_numbers import WholeNumberCheck
from dtype_autofix.diagnosis.notes import Notes
from helpers import needs, passes, run, stands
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


def test_a_read_that_fails_takes_no_other_check_with_it(monkeypatch):
    def ask_for_what_cannot_be_read(*_):
        yield [torch.empty(2, device="meta")]

    monkeypatch.setattr(WholeNumberCheck, "applies_to", lambda *_: True)
    monkeypatch.setattr(WholeNumberCheck, "after_op", ask_for_what_cannot_be_read)
    monkeypatch.setattr(reads, "is_on_the_host", lambda tensor: False)  # The CPU stands in for a GPU.
    with dtype_autofix.diagnose(precision=True) as report:
        overflow().tolist()
    assert [each.kind for each in report.findings] == ["overflow"] and report.drifts[0].non_finite == 1
    assert gaps_in(report) == ["diagnose could not watch the operators at which one of its checks failed."]


@pytest.mark.parametrize("precision", [False, True])
def test_a_subclass_can_be_called(precision):
    class Image(torch.Tensor):
        pass

    with dtype_autofix.diagnose(precision=precision) as report:
        images = Image([1.0, 2.0]), Image(2, 3), Image(torch.ones(2)), torch.Tensor([1.0]).as_subclass(Image)
        torch.nn.LazyBatchNorm1d()(torch.ones(2, 3))
        assert (images[0] + 1).tolist() == [2, 3]
    assert {type(each) for each in images} == {Image} and not report.findings


@pytest.mark.slow
@needs("torch", ">=2.13")
def test_a_subclass_compiles_in_a_block_that_has_imported_dynamo_and_after_it():
    code = """import torch, dtype_autofix
class Image(torch.Tensor):
    def __new__(cls, x): return super().__new__(cls, x)
with dtype_autofix.diagnose():
    assert type(Image([1.0])) is Image
    torch.compile(lambda x: Image(x) * 2, backend="eager", fullgraph=True)(torch.ones(2))
torch.compile(lambda x: Image(x) * 3, backend="eager", fullgraph=True)(torch.ones(2))
"""
    passes(run("-c", code))


@needs("torch", ">=2.1")  # Before that, torch itself does not notice.
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_autograd_still_notices_a_foreach_write(dtype, device):
    weight = torch.ones(4, dtype=dtype, device=device, requires_grad=True)
    with dtype_autofix.diagnose():
        loss = (weight * weight).sum()
        with torch.no_grad():
            torch._foreach_add_([weight], 1.0)
        with stands(RuntimeError, "modified by an inplace operation"):
            loss.backward()
