"""Where the edits go, given a run's records."""

import pytest

from dtype_autofix.fix import plan
from dtype_autofix.fix.plan import Placement
from dtype_autofix.fix.records import CastEnds, DtypeRuledOut, Form, Parent, TracingFailed, WidenedResult
from dtype_autofix.recording.records import Count
from support.runs import at_the_call, fault, made, project, repaired, run_of, value

pytestmark = pytest.mark.no_torch
CHAIN = [made(1), made(2, 1), repaired(3, value(2))]


def edits_for(run, next_to_try=None, **answers):
    return {
        edit for choice in plan.choose(run, next_to_try or {}, project(**answers)).values() for edit in choice.edits
    }


def lines_for(*arguments, **options):
    return sorted(edit.start[0] for edit in edits_for(*arguments, **options))


def test_one_edit_at_the_origin_serves_every_call():
    assert lines_for(run_of(*CHAIN, repaired(4, value(1)))) == [1]


@pytest.mark.parametrize("needed, line", [(1, 2), (2, 3)])
def test_the_edit_comes_after_the_last_value_that_some_use_needs_as_it_is(needed, line):
    assert lines_for(run_of(*CHAIN, DtypeRuledOut(value(needed), "float32"))) == [line]


def test_the_edit_does_not_go_where_its_cast_would_not_arrive():
    assert lines_for(run_of(*CHAIN, CastEnds(value(2), value(1), "float32"))) == [2]


def test_an_expression_that_joins_two_origins_takes_their_edit():
    assert lines_for(run_of(made(1), made(2), made(3, 1, 2), repaired(4, value(3)), repaired(5, value(3)))) == [3]


def test_an_expression_that_also_makes_another_dtype_is_not_edited():
    assert lines_for(run_of(*CHAIN, made(1, dtype="int64"))) == [2]


def test_a_helper_loses_a_tie():
    assert lines_for(run_of(made(1, is_in_a_helper=True), *CHAIN[1:])) == [2]


def test_an_origin_in_a_file_that_may_not_be_edited_is_passed_over():
    assert lines_for(run_of(*CHAIN), can_edit=lambda edit: edit.start[0] > 1) == [2]


@pytest.mark.parametrize("ending", [{"was_interrupted": True}, {"status": 1}])
def test_a_run_that_was_cut_short_keeps_a_single_edit_at_its_call(ending):
    assert lines_for(run_of(*CHAIN, **ending)) == [3]


@pytest.mark.parametrize("repairs, are_too_wide, line", [(1, False, 2), (30, False, 1), (1, True, 1)])
def test_a_cast_into_half_precision_moves_only_to_save_casts_or_to_keep_the_model_narrow(repairs, are_too_wide, line):
    origin = made(1, dtype="float32", wanted="bfloat16")
    repair = repaired(2, value(1, "float32"), "bfloat16", ".to(w.dtype)", are_too_wide=are_too_wide)
    assert lines_for(run_of(origin, repair, Count(fault(2, ("bfloat16",)), repairs))) == [line]


def test_a_line_that_meets_two_dtypes_gets_the_guarded_edit():
    casts = {"float32": ".float()", "float64": ".double()"}
    run = run_of(*(repaired(1, None, dtype, cast, ".to(w.dtype)") for dtype, cast in casts.items()))
    assert [edit.after for edit in edits_for(run)] == [".to(w.dtype)"]


def test_each_placement_is_tried_in_turn():
    run = run_of(made(1), repaired(2, value(1), guarded_cast=".to(w.dtype)"))
    tried = [[edit.after for edit in edits_for(run, {fault(2): placement})] for placement in list(Placement)[2:]]
    assert tried == [[".float()"], [".to(w.dtype)"], []]


def test_an_edit_stays_at_the_call_unless_every_use_is_known():
    assert lines_for(run_of(*CHAIN), knows_every_use=lambda candidate: False) == [3]
    assert lines_for(run_of(*CHAIN, TracingFailed())) == [3]


def test_the_shortest_form_that_the_source_allows_is_taken():
    run = run_of(repaired(1, guarded_cast=".guarded()"))
    assert [edit.after for edit in edits_for(run)] == [".float()"]
    assert [edit.after for edit in edits_for(run, allows=lambda option: option.form > Form.SHORT)] == [".guarded()"]
    assert not edits_for(run, allows=lambda option: False)


@pytest.mark.parametrize(
    "later, casts",
    [
        ([], [".float()"]),
        (repaired(2, value(1, "float32"), "bfloat16", ".second()"), [".narrowed()"]),
        (
            [
                *repaired(2, value(1, "float32"), "bfloat16", ".second()"),
                DtypeRuledOut(value(1, "float32"), "bfloat16"),
            ],
            [".float()", ".second()"],
        ),
    ],
)
def test_a_stray_float32_is_narrowed_where_widening_takes_a_second_edit(later, casts):
    result = value(1, "float32")
    narrowing = at_the_call(fault(1), ".narrowed()", Form.SHORT, narrows=True)
    run = run_of(repaired(1), narrowing, Parent(result, None), WidenedResult(fault(1), result, "bfloat16"), later)
    assert sorted(edit.after for edit in edits_for(run)) == casts
