"""Which edits are dropped, given the records of the runs before and after them."""

import math
from pathlib import Path

import pytest

from dtype_autofix.fix import plan
from dtype_autofix.fix.records import CallReached, Form, ProcessStarted, TensorSample, UncaughtError
from dtype_autofix.fix.verification import Comparison, LineMap, Problem
from support.runs import FILE, at_the_call, call, fault, made, project, repaired, run_of, value

pytestmark = pytest.mark.no_torch
FAULTY = [made(3), repaired(5, value(3))]


def compared(before, after, added_line=0):
    return Comparison(
        before,
        after,
        plan.choose(before, {}, project()),
        LineMap({Path(FILE): [added_line] * bool(added_line)}),
        project(),
    )


def problem_of(*arguments, **options):
    rejection = compared(*arguments, **options).rejection()
    return rejection and rejection.problem


def reached(line, *columns, involves_half=False):
    return [CallReached(call(line), involves_half), TensorSample(call(line), (0, 0, 1, 0), columns)]


@pytest.mark.parametrize(
    "after, status, problem",
    [
        ([reached(5)], 0, None),
        ([], 0, Problem.NOT_REACHED),
        ([repaired(5)], 0, Problem.FAULT_REMAINS),
        ([reached(5), repaired(7)], 0, Problem.NEW_FAULT),
        ([reached(5)], 1, Problem.NEW_ERROR),
        ([reached(5), UncaughtError("KeyError: 1", (), 0)], 0, Problem.NEW_ERROR),
        ([reached(5), UncaughtError("KeyError: 1", (), 0, may_be_handled=True)], 0, None),
        ([reached(5), ProcessStarted(7)], 0, Problem.NEW_ERROR),
    ],
)
def test_each_reason_to_drop_an_edit(after, status, problem):
    assert problem_of(run_of(*FAULTY), run_of(*after, status=status)) is problem


def test_a_new_error_is_blamed_on_the_edit_in_its_traceback():
    after = run_of(reached(1), reached(2), UncaughtError("TypeError: x", (call(2).site,), 0), status=1)
    assert compared(run_of(repaired(1), repaired(2)), after).rejection().faults == {fault(2)}


def test_an_error_that_was_there_before_is_not_new_although_its_numbers_differ():
    old, new = (UncaughtError(f"TimeoutError: {number}", (), 0) for number in (12, 345))
    assert problem_of(run_of(*FAULTY, old, status=1), run_of(reached(5), new, status=1)) is None


@pytest.mark.parametrize(
    "after, problem",
    [(reached(6, (1.0,)), None), (reached(6, (2.0,)), Problem.OTHER_NUMBERS), (repaired(6), Problem.FAULT_REMAINS)],
)
def test_lines_are_renumbered_after_an_added_import(after, problem):
    assert problem_of(run_of(*FAULTY, reached(5, (1.0,))), run_of(after), added_line=1) is problem


def test_lines_above_an_added_import_keep_their_numbers():
    assert problem_of(run_of(*FAULTY), run_of(reached(5)), added_line=6) is None


def test_columns_are_compared_one_by_one():
    times, before = (1.7e9,) * 8, run_of(*FAULTY, reached(5, (1.7e9,) * 8, (0.5,) * 8))
    assert problem_of(before, run_of(reached(5, times, (0.5,) * 8))) is None
    assert problem_of(before, run_of(reached(5, times, (0.0,) * 8))) is Problem.OTHER_NUMBERS


@pytest.mark.parametrize(
    "change, involves_half, is_kept",
    [(1e-5, False, True), (0.01, False, False), (0.01, True, True), (0.1, True, False)],
)
def test_numbers_may_differ_by_rounding(change, involves_half, is_kept):
    old, new = (reached(5, (each, math.nan, math.inf), involves_half=involves_half) for each in (1, 1 + change))
    assert (problem_of(run_of(*FAULTY, old), run_of(new)) is None) == is_kept


def test_each_execution_and_each_line_is_compared():
    def printed(second):
        return [TensorSample(call(9), (0, 0, number, 0), ((each,),)) for number, each in enumerate([1.0, second])]

    assert problem_of(run_of(*FAULTY, printed(2.0)), run_of(reached(5), printed(2.0))) is None
    assert problem_of(run_of(*FAULTY, printed(2.0)), run_of(reached(5), printed(3.0))) is Problem.OTHER_NUMBERS


def test_a_guarded_edit_is_not_blamed_for_other_numbers():
    guarded = [each for each in repaired(5) if each != at_the_call(fault(5), ".float()", Form.SHORT)]
    before = run_of(guarded, at_the_call(fault(5), ".guarded()", Form.GUARDED), reached(5, (1.0,)))
    comparison = compared(before, run_of(reached(5, (2.0,))))
    assert comparison.rejection() is None and comparison.have_other_numbers()
