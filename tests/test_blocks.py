"""`with dtype_autofix.diagnose()` gives a report of its own, and leaves nothing behind."""

import json
import multiprocessing
import threading
from pathlib import Path

import pytest
import torch

import dtype_autofix
from helpers import needs, passes, run, stands
from support.findings import diagnose_command, diagnosed, found_in, gaps_in, marked_in

SCRIPT = Path(__file__).with_name("script_blocks.py")


def overflow():
    return torch.full((4,), 300.0).half() * 300  # overflow


def cancellation():
    return (1 - torch.full((64,), 0.999).bfloat16()).tolist()  # precision_lost


def test_a_block_can_be_repeated():
    for precision in False, True, False:
        assert found_in(diagnosed(overflow, precision=precision)) == marked_in(overflow)
        assert "no findings" in str(diagnosed(torch.ones, 2, precision=precision))


def test_a_model_from_before_the_block_has_its_layers_and_its_repairs_counted():
    model, x = torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.ones(2).double()
    model(x)
    for _ in range(2):
        report = diagnosed(lambda: [model(torch.ones(2).double()) for _ in range(11)])
        assert [(row.patch, row.file, row.count) for row in report.repairs] == [("torch_layer_input", __file__, 11)]
        assert "the input of Sequential.0" in report.findings[0].message


def test_the_report_is_complete_after_an_exception():
    def program():
        torch.zeros(2) / 0  # nan
        ids = torch.rand(2).double()  # dtype_origin
        torch.nn.Embedding(4, 2)(ids)

    with stands(RuntimeError, "indices"), dtype_autofix.diagnose() as report:
        assert "still watching" in str(report)
        program()
    assert found_in(report) == marked_in(program)
    assert f"the error at {__file__}:{program.__code__.co_firstlineno + 3}" in report.findings[1].message


def test_the_report_is_plain_data(tmp_path):
    report = diagnosed(cancellation, precision=True)
    report.save(tmp_path / "report.json")
    assert (data := json.loads((tmp_path / "report.json").read_text())) == report.to_dict()
    ((_, line),) = marked_in(cancellation)
    assert data["drifts"] == [
        {"what": "tolist()", "file": __file__, "line": line, "drift": pytest.approx(1), "non_finite": 0, "note": ""}
    ]
    assert isinstance(report, dtype_autofix.Report) and isinstance(report.findings[0], dtype_autofix.Finding)


@pytest.mark.parametrize("outer_precision", [False, True])
@pytest.mark.parametrize("inner_precision", [False, True])
def test_an_inner_block_has_its_own_findings_and_the_outer_has_all(outer_precision, inner_precision):
    def later():
        torch.arange(2048).bfloat16()  # whole_numbers_rounded

    with dtype_autofix.diagnose(precision=outer_precision) as outer:
        overflow(), cancellation()
        inner = diagnosed(lambda: (overflow(), cancellation()), precision=inner_precision)
        healthy = diagnosed(torch.ones, 2)
        later()
    assert found_in(inner) == marked_in(overflow, *[cancellation] * inner_precision) and not healthy.findings
    assert found_in(outer) == marked_in(overflow, later, *[cancellation] * outer_precision)
    assert (len(inner.drifts), len(outer.drifts)) == (inner_precision, outer_precision)


def test_an_inner_block_decides_nothing_for_the_outer():
    with dtype_autofix.diagnose() as outer:
        with dtype_autofix.diagnose() as inner:
            ratios = torch.zeros(2) / torch.zeros(2)
        ratios.nan_to_num()
    assert [each.kind for each in inner.findings] == ["nan"] and not outer.findings


def test_a_thread_from_before_is_named_and_one_that_outlives_the_block_is_let_go():
    ended, results = threading.Event(), []
    (earlier := threading.Thread(target=ended.wait, name="prefetcher")).start()
    with dtype_autofix.diagnose() as report:
        (later := threading.Thread(target=lambda: ended.wait() and results.append(overflow()))).start()
    ended.set(), earlier.join(), later.join()
    assert "prefetcher" in report.unwatched[0] and later.name not in report.unwatched[0]
    assert results[0].isinf().all() and not report.findings


def test_blocks_on_two_threads_may_end_in_any_order():
    has_begun, may_end, reports = threading.Event(), threading.Event(), []

    def second_block():
        may_end.wait()
        reports.append(diagnosed(lambda: (has_begun.set(), first_has_ended.wait(), overflow())))

    first_has_ended = threading.Event()
    (thread := threading.Thread(target=second_block)).start()
    first = diagnosed(lambda: (may_end.set(), has_begun.wait()))
    first_has_ended.set(), thread.join()
    assert not first.findings and found_in(reports[0]) == marked_in(overflow)


def test_blocks_of_two_tasks_on_one_thread_may_overlap():
    first, second = dtype_autofix.diagnose(), dtype_autofix.diagnose()
    first.__enter__()
    with second as report:
        first.__exit__(None, None, None)
        overflow()
    assert found_in(report) == marked_in(overflow) and not torch._C._len_torch_dispatch_stack()


def test_an_error_that_ends_an_inner_block_and_is_caught_is_no_finding_of_the_outer():
    with dtype_autofix.diagnose() as outer, stands(RuntimeError, "indices"), dtype_autofix.diagnose() as inner:
        torch.nn.Embedding(4, 2)(torch.rand(2))
    assert [each.kind for each in inner.findings] == ["dtype_origin"] and not outer.findings


def test_a_persistent_workers_nan_is_found_and_a_later_block_names_the_worker():
    def collate(samples):
        return torch.zeros(2) / 0  # nan

    loader = torch.utils.data.DataLoader([0], collate_fn=collate, num_workers=1, persistent_workers=True)
    assert found_in(diagnosed(list, loader)) == marked_in(collate)
    assert "worker processes that were already running" in str(diagnosed(list, loader))


def test_a_module_that_is_imported_in_a_block_keeps_no_wrapper(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("from torch import frombuffer, save")
    monkeypatch.syspath_prepend(tmp_path)
    with dtype_autofix.diagnose(precision=True):
        import imported_late
    assert (imported_late.frombuffer, imported_late.save) == (torch.frombuffer, torch.save)


def test_a_fork_is_watched_and_a_spawned_process_is_named():
    def start(method, target):
        (process := multiprocessing.get_context(method).Process(target=target)).start()
        process.join()

    def nan():
        torch.zeros(2) / 0  # nan

    assert found_in(diagnosed(start, "fork", nan)) == marked_in(nan)
    assert gaps_in(diagnosed(start, "spawn", int)) == [
        "diagnose could not watch the processes that the block has spawned."
    ]


@pytest.mark.slow
@needs("torch", ">=2.4")
@pytest.mark.parametrize("mode", ["on", "off"])
def test_everything_is_as_it_was_afterwards(mode):
    passes(run(SCRIPT, DTYPE_AUTOFIX=mode))


@pytest.mark.slow
def test_a_block_under_the_command_does_not_disturb_it():
    code = """import torch, dtype_autofix
def overflow(): torch.full((4,), 300.0).half() * 300
for _ in range(2):
    with dtype_autofix.diagnose(precision=True) as report:
        overflow()
    print(*(each.line for each in report.findings))
torch.arange(2048).bfloat16().tolist()
"""
    done = passes(diagnose_command("-c", code))
    assert done.stdout == "2\n2\n" and done.stderr.count("Fix by hand") == 2
    assert "diagnose has 2 findings" in done.stderr and "drift" not in done.stderr
