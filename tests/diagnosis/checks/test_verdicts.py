"""`caused_by_dtype` agrees with a real run in float32, or is None. No overflow is taken for a plain NaN."""

import ctypes

import pytest
import torch
from torch import nn

from helpers import needs
from support.findings import diagnosed, found_in, gaps_in, lines_marked, marked_in

pytestmark = needs("torch", ">=2.3")  # Before that, the CPU has few kernels for float16.
HALF, BF16 = torch.float16, torch.bfloat16


def underflow(dtype, device):
    small = torch.full((8,), 1e-4, dtype=dtype, device=device)
    squares = small * small  # ROUNDED
    return squares.float() / squares.float()


def rounded_to_one(dtype, device):
    logits = torch.zeros(5000, dtype=dtype, device=device).index_fill(0, torch.tensor([7], device=device), 10)
    chances = logits.sigmoid()  # ROUNDED
    logarithms = (1 - chances).log()
    return logarithms * 0


def rounded_buffer(dtype, device):
    (schedule := nn.Module()).register_buffer("keep", torch.tensor([0.9999, 0.9998], device=device))
    schedule.to(dtype)  # ROUNDED
    return (1 - schedule.keep[0]) / (1 - schedule.keep[1])


def through_a_choice(dtype, device):
    is_above = torch.full((8,), 1.0001, device=device).to(dtype) > 1
    return is_above.float() / is_above.sum()


def through_python(dtype, device):
    return torch.zeros(2, device=device) / (1 - torch.full((), 0.9999, device=device).to(dtype)).item()


def through_numpy(dtype, device):
    rest = torch.from_numpy((1 - torch.full((2,), 0.9999).to(dtype)).float().numpy().copy())
    return rest / rest


def through_an_update(dtype, device):
    weight = torch.ones(2, dtype=dtype, device=device, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], 1e-4).step()
    return (1 - weight) / (1 - weight)


def nans_of(program, *arguments, precision):
    report = diagnosed(lambda: program(*arguments).sum().item(), precision=precision)
    return [each for each in report.findings if each.kind == "nan"]


@pytest.mark.parametrize("program, dtype", [(underflow, HALF), (rounded_to_one, BF16), (rounded_buffer, BF16)])
def test_shadows_show_that_rounding_made_a_nan_and_name_its_line(program, dtype, device):
    assert program(torch.float32, device).isfinite().all()
    (finding,) = nans_of(program, dtype, device, precision=False)
    assert finding.caused_by_dtype is None and "may be the cause: run diagnose --precision" in finding.message
    (finding,) = diagnosed(lambda: program(dtype, device).sum().item(), precision=True).findings
    assert (finding.kind, finding.caused_by_dtype) == ("nan", True)
    assert f"{__file__}:{lines_marked('ROUNDED', program)[0]}" in finding.message


@pytest.mark.parametrize("program", [through_a_choice, through_python, through_numpy, through_an_update])
def test_a_shadow_that_has_taken_over_rounded_values_clears_nothing(program, device):
    assert program(torch.float32, device).isfinite().all()
    (finding,) = nans_of(program, BF16, device, precision=True)
    assert finding.caused_by_dtype is None and "run the program in float32" in finding.message


def test_a_tensor_that_was_rounded_before_the_block_clears_nothing():
    keep = torch.full((2,), 0.9999).bfloat16()
    assert nans_of(lambda: (1 - keep) / (1 - keep), precision=True)[0].caused_by_dtype is None


@pytest.mark.parametrize("dtype, precision", [(torch.float32, False), (torch.float32, True), (BF16, True)])
def test_the_dtype_is_cleared_where_float32_has_the_nan_too(dtype, precision, device):
    def mean_of_an_empty_text():
        hidden, mask = nn.Linear(4, 4).to(device, dtype)(torch.randn(3, 4).to(device, dtype)), torch.zeros(3, 1)
        return (hidden * mask.to(hidden)).sum(0) / mask.to(hidden).sum(0)

    (finding,) = nans_of(mean_of_an_empty_text, precision=precision)
    assert finding.caused_by_dtype is False and "not the dtype's fault" in finding.message


@pytest.mark.parametrize("dtype", [HALF, BF16])
def test_an_inf_whose_shadow_is_finite_is_the_dtypes_fault(dtype, device):
    def program():
        chances = torch.full((8,), 0.9999, device=device).to(dtype)  # ROUNDED
        (1 - chances).log().tolist()  # precision_lost

    report = diagnosed(program, precision=True)
    assert found_in(report) == marked_in(program) and report.findings[0].caused_by_dtype is True
    assert f"{__file__}:{lines_marked('ROUNDED', program)[0]}" in report.findings[0].message


class Quantized(torch.Tensor):
    """A stand-in for a quantized weight. It unpacks itself for each operator."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, steps):
        weight = torch.Tensor._make_wrapper_subclass(cls, steps.shape, dtype=HALF, device=steps.device)
        weight.steps = steps
        return weight

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return function(*(each.steps.half() if type(each) is cls else each for each in args), **kwargs or {})


def test_an_overflow_is_found_beside_unread_memory_in_a_random_operator_and_with_a_subclass(device):
    def program():
        x = torch.full((2, 8, 8), 6e4, dtype=HALF, device=device)
        unread = torch.full_like(x, torch.nan)
        results = [torch.baddbmm(unread, x, x, beta=0)]  # overflow
        results += torch.native_dropout(x, 0.5, True)[:1]  # overflow
        results += [x[0] @ Quantized(torch.ones(8, 8, dtype=torch.int8, device=device))]  # overflow
        return [each.softmax(-1).sum().item() for each in results]

    report = diagnosed(program)
    assert found_in(report) == marked_in(program) and all(each.caused_by_dtype for each in report.findings)


def test_an_inf_that_a_subclass_holds_is_no_overflow():
    assert not diagnosed(lambda: torch.ones(2).half() + Quantized(torch.tensor([0, -torch.inf]))).findings


def test_another_librarys_operator_may_have_overflowed_and_is_not_run_twice():
    runs, library = [], torch.library.Library("verdicts", "DEF")
    library.define("square(Tensor x) -> Tensor")
    library.impl("square", lambda x: runs.append(1) or x * x, "CPU")
    (finding,) = diagnosed(lambda: torch.ops.verdicts.square(torch.full((2,), 300.0).half())).findings
    assert (finding.kind, finding.caused_by_dtype, runs) == ("overflow", None, [1])


@pytest.mark.parametrize("bits", [0x7E00, 0x7C00])
def test_a_nan_or_an_inf_from_a_raw_kernel_is_not_passed_over(bits):
    def program():
        out = torch.empty(4, dtype=HALF)
        (ctypes.c_uint16 * 4).from_address(out.data_ptr())[:] = [bits, 0, 0, 0]
        (out * out).sum().item()

    report = diagnosed(program)
    assert not report.findings and "could not watch what made the NaN or inf that arrived at" in gaps_in(report)[0]


def test_an_overflow_that_float32_has_too_is_not_blamed_on_float16():
    (finding,) = diagnosed(lambda: torch.tensor([20.0, 200]).half().exp().sum().item()).findings
    assert (
        finding.caused_by_dtype is None and "inf in float32 too" in finding.message and "bfloat16" not in str(finding)
    )
