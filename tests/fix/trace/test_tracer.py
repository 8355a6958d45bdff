"""A session of `fix` in this process: where its records put the edit, and what it leaves behind."""

import runpy
import threading

import pytest
import torch

from dtype_autofix.fix import plan, splicing
from dtype_autofix.fix.records import TensorSample
from dtype_autofix.fix.runs import RecordedRun
from dtype_autofix.fix.trace import tracer
from dtype_autofix.recording.sinks import Records

START = "import numpy as np, torch, dtype_autofix\nhead = torch.nn.Linear(2, 1)\n"


@pytest.fixture
def traced(tmp_path):
    def run(code):
        (path := tmp_path / "train.py").write_text(START + code)
        session = tracer.start((records := []).append)
        try:
            runpy.run_path(str(path))
        finally:
            session.close()
        return RecordedRun(Records(records))

    return run


@pytest.fixture
def fixed(traced):
    def run(code):
        edits = {edit for choice in plan.choose(traced(code), {}, lambda edit: True).values() for edit in choice.edits}
        return splicing.apply((START + code).encode(), edits).text.decode().removeprefix(START)

    return run


def test_a_session_can_be_repeated_and_leaves_nothing_behind(fixed):
    def state():
        return torch.frombuffer, torch.nn.Module.__call__, threading.Thread._bootstrap_inner, torch.ones(1).shape

    before = state(), torch.overrides._get_current_function_mode()
    for _ in range(2):
        assert fixed("x = torch.from_numpy(np.ones(2))\nhead(x)") == "x = torch.from_numpy(np.ones(2)).float()\nhead(x)"
        assert (state(), torch.overrides._get_current_function_mode()) == before


@pytest.mark.parametrize("offset, edited", [(0, "from_numpy(table).float()"), (1e4, "(x - offsets).float()")])
def test_a_column_of_large_numbers_does_not_hide_the_ruin_of_another(fixed, offset, edited):
    code = f"""table = np.random.default_rng(0).normal(size=(32, 2)) * [1e6, 1] + [0, {offset}]
x = torch.from_numpy(table)
offsets = torch.tensor([0, {offset}])
head(x - offsets)
"""
    assert edited in fixed(code)


def test_a_sample_of_a_table_is_recorded_by_column(traced):
    samples = traced("(torch.zeros(1000, 3) + torch.arange(3)).sum()").records.of_type(TensorSample)
    (columns,) = [each.columns for each in samples if each.call.function == "sum"]
    assert list(map(set, columns)) == [{0}, {1}, {2}]


def test_a_diagnose_block_in_the_program_hides_nothing(fixed):
    code = """with dtype_autofix.diagnose() as report:
    x = torch.from_numpy(np.ones(2))
    head(x)
assert [each.kind for each in report.findings] == ["dtype_origin"]
"""
    assert fixed(code) == code.replace("(2))", "(2)).float()")
