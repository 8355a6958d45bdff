"""The report merges the records of all processes, and words them."""

import json
import os

import pytest

from dtype_autofix.core.callsites import CallSite
from dtype_autofix.recording import findings
from dtype_autofix.recording.findings import Detection, Gap, Output, OutputDrift, RepairSite, Unwatched
from dtype_autofix.recording.records import Count, Location, WatchStarted
from dtype_autofix.recording.sinks import Records
from dtype_autofix.reports import sentences
from dtype_autofix.reports.report import Report

pytestmark = pytest.mark.no_torch
FILE = os.path.abspath("train.py")


def at(line, layer=""):
    return Location(CallSite(FILE, line), layer, layer_with_model=layer and f"model.{layer}")


def overflow(location, time=1.0, rank=None, printed_to=None):
    return Detection(findings.Overflow(location, "mm", "float16", 65504.0, 9e4), time, rank, printed_to)


def report_of(*records, stderr=None):
    (report := Report()).complete(Records([WatchStarted(), *records]), stderr)
    return report


def test_the_json_has_the_facts_as_fields():
    output = Output("model", CallSite(FILE, 9), "Llama", "logits")
    repairs = [Count(RepairSite("torch_matmul", CallSite(FILE, 5)), number) for number in (1, 2)]
    drifts = [OutputDrift(output, 0.1), OutputDrift(output, 0.22), OutputDrift(Output("loss", CallSite(FILE, 7)), 0.5)]
    report = report_of(overflow(at(3, "head"), rank=1), *drifts, *repairs, *[Unwatched(Gap.CUDA_GRAPHS)] * 2)
    assert json.loads(json.dumps(report.to_dict())) == {
        "format_version": 1,
        "findings": [
            {
                "kind": "overflow",
                "file": FILE,
                "line": 3,
                "layer": "head",
                "operator": "mm",
                "dtype": "float16",
                "rank": 1,
                "message": "mm overflowed float16, whose limit is 65504. It reached 90000.",
                "fix_by_hand": report.findings[0].fix_by_hand,
                "caused_by_dtype": True,
                "library_file": None,
                "library_line": None,
            }
        ],
        "drifts": [
            {"what": "the loss", "file": FILE, "line": 7, "drift": 0.5, "non_finite": 0, "note": ""},
            {"what": "the logits of Llama", "file": FILE, "line": 9, "drift": 0.22, "non_finite": 0, "note": ""},
        ],
        "layers": [],
        "repairs": [{"patch": "torch_matmul", "file": FILE, "line": 5, "count": 3}],
        "unwatched": ["diagnose could not watch CUDA graphs."],
    }


def test_ranks_and_numbered_layers_share_a_finding_and_the_first_cause_comes_first():
    report = report_of(overflow(at(3, "blocks.2"), 5, 0), overflow(at(3, "blocks.1"), 4, 1), overflow(at(8), 2, 0))
    assert [(each.line, each.layer, each.rank) for each in report.findings] == [(8, "", 0), (3, "blocks.1", 1)]


def test_the_summary_gives_in_full_only_what_has_not_reached_this_terminal():
    report = report_of(overflow(at(1), printed_to=(1, 1)), overflow(at(2), printed_to=(2, 2)), stderr=(1, 1))
    _, first, second = str(report).splitlines()
    assert first == "dtype-autofix: 1. overflow at train.py:1 (see above)"
    assert second.startswith("dtype-autofix: 2. overflow at train.py:2: mm overflowed") and "Fix by hand:" in second


def test_a_loss_of_precision_stands_for_the_rounding_that_caused_it():
    output = Output("item", CallSite(FILE, 9))
    blame = findings.Blame(at(4), "add", "bfloat16", False, False, at(4), False, "", ())
    lost = findings.PrecisionLost(at(4), "add", "bfloat16", output, 0.3, 0, blame)
    stuck = [Detection(findings.UpdatesLost(at(line), "add", "bfloat16"), 1, None) for line in (4, 6)]
    report = report_of(*stuck, Detection(lost, 2, None))
    assert [(each.kind, each.line) for each in report.findings] == [("updates_lost", 6), ("precision_lost", 4)]


def test_the_most_harmful_finding_comes_first():
    origin = findings.DtypeOrigin(at(1), "ones", "float64", at(1), CallSite(FILE, 2), False, None, "")
    stuck = findings.UpdatesLost(at(3), "add", "bfloat16")
    report = report_of(Detection(origin, 1, None), Detection(stuck, 2, None), overflow(at(4), 3))
    assert [each.kind for each in report.findings] == ["overflow", "updates_lost", "dtype_origin"]


def test_rows_with_nan_come_first_and_say_so():
    rows = [
        OutputDrift(Output("item", CallSite(FILE, 1)), 3.0),
        OutputDrift(Output("loss", CallSite(FILE, 2)), None, 1.0),
    ]
    rows += [OutputDrift(Output("numpy", CallSite(FILE, 3)), 0.01, 0.0001)]
    assert str(report_of(*rows)).splitlines()[1:4] == [
        "dtype-autofix:         -  the loss at train.py:2; 100% of the values are NaN or inf",
        "dtype-autofix:      1.0%  numpy() at train.py:3; 0.01% of the values are NaN or inf",
        "dtype-autofix:    300.0%  item() at train.py:1",
    ]


@pytest.mark.parametrize(
    "facts, advice",
    [
        ({}, "call .float() on its operands"),
        ({"is_under_autocast": True}, "inside torch.autocast(device_type, enabled=False)"),
        ({"library": CallSite("/site-packages/t5.py", 9)}, "run head in float32"),
        ({"is_in_stock_code": True}, "run head in float32"),
        ({"is_backward": True}, "run this line's forward in float32"),
    ],
)
def test_the_advice_to_widen_can_be_followed_and_says_where_to_cast_back(facts, advice):
    fix = report_of(overflow(at(3, "head")._replace(**facts))).findings[0].fix_by_hand
    assert advice in fix and "Cast back to float16" in fix and (".float()" in fix) == (not facts)


def test_a_name_can_neither_forge_a_line_nor_steer_the_terminal():
    assert str(report_of(overflow(at(1, "a\nb\x1b[0m")))).splitlines()[1].count("a\\nb\\x1b[0m") == 1


@pytest.mark.parametrize("gap", Gap)
def test_no_findings_comes_with_what_was_not_watched(gap):
    words = sentences.for_gap(Unwatched(gap, "X"))
    assert (
        str(report_of(Unwatched(gap, "X")))
        == f"dtype-autofix: diagnose has no findings, but it could not watch {words}."
    )


def test_a_run_in_which_nothing_was_watched_does_not_claim_no_findings():
    (report := Report()).complete(Records())
    assert "no findings" not in str(report) and report.unwatched[0].startswith("Nothing was watched")


def test_a_name_that_does_not_end_in_json_is_refused(tmp_path):
    report_of().save(tmp_path / "REPORT.JSON")
    with pytest.raises(ValueError, match=r"has to end in \.html or \.json"):
        report_of().save(tmp_path / "train.py")
    assert os.listdir(tmp_path) == ["REPORT.JSON"]
