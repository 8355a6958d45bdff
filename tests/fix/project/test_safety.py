"""A cast moves to its origin, or has a fixed dtype, only where the source shows that nothing else depends on it."""

import json

import pytest

from support.projects import edited_in_process

SCRIPT = """import sys
import numpy as np
import torch
from torch import nn
flag = "--flag" in sys.argv
def load():
    return torch.from_numpy(np.ones((2, 2)))
head, other = nn.Linear(2, 2), nn.Linear(2, 2)
table = load()
{}
head(table), other(table)
"""
AT_THE_ORIGIN, AT_THE_CALL, RELATIVE = "(2, 2))).float()", "head(table.float())", "head(table.to(head.weight.dtype))"
GUARDED = "head(table.to(head.weight.dtype) if table.dtype == torch.float64 and type(head) is torch.nn.Linear"


@pytest.mark.parametrize(
    "code, edit",
    [
        ("", AT_THE_ORIGIN),
        ("if flag: print('nothing of it')", AT_THE_ORIGIN),
        ("device = 'cuda' if flag else 'cpu'\nhead = head.to(device)", AT_THE_ORIGIN),
        ("loss = head(table).sum()\nif flag:\n    print(loss)", AT_THE_ORIGIN),
        ("def unused(table):\n    return table.diff()", AT_THE_ORIGIN),
        ("if flag:\n    print(table.diff())", AT_THE_CALL),
        ("if flag:\n    print(load())", AT_THE_CALL),
        ("print(table.diff() if flag else 0)", AT_THE_CALL),
        ("parts = {'all': table[0]}\nif flag:\n    print(parts)", AT_THE_CALL),
        ("def report(rows):\n    if not flag:\n        return\n    print(rows.diff())\nreport(table)", AT_THE_CALL),
        ("def evaluate():\n    return load().diff()", AT_THE_CALL),
        ("print(table[0].diff())", AT_THE_CALL),
        ("torch.vmap(torch.diff)(table)", AT_THE_CALL),
        ("nn.Parameter(table)", AT_THE_CALL),
        ("nn.Linear(2, 2).weight.data = table", AT_THE_CALL),
        ("torch.jit.trace(torch.neg, torch.ones(2))(table)", AT_THE_CALL),
        ("if flag:\n    head.double()", RELATIVE),
        ("if not flag:\n    head.float()\nelse:\n    head.half()", RELATIVE),
        ("head.to({False: torch.float32, True: torch.float64}[flag])", RELATIVE),
        ("head.to(getattr(torch, 'float32'))", RELATIVE),
        ("if flag:\n    torch.set_default_tensor_type(torch.DoubleTensor)", RELATIVE),
        ("import argparse\nargparse.ArgumentParser().add_argument('--dtype')", RELATIVE),
        ("for _ in sys.argv[1:]:\n    print(table.sum())", AT_THE_CALL),
        ("if flag:\n    head = torch.load(sys.argv[1])", GUARDED),
        ("head = nn.Identity() if flag else head", GUARDED),
        ("if flag:\n    head = torch.tanh", GUARDED),
        ("if flag:\n    torch.ao.quantization.quantize_dynamic(head, inplace=True), head.half()", GUARDED),
    ],
)
def test_where_and_how_the_edit_is_written(tmp_path, code, edit):
    assert edit in edited_in_process(tmp_path / "train.py", SCRIPT.format(code))


@pytest.mark.parametrize(
    "name, text, edit",
    [
        ("evaluate.py", "from train import load as read\nprint(read())", AT_THE_CALL),
        ("plots.ipynb", json.dumps({"cells": [{"cell_type": "code", "source": ["load()"]}]}), AT_THE_CALL),
        ("check.py", "def check(model):\n    model.double()", RELATIVE),
        (".venv/check.py", "def check(model):\n    model.double()", AT_THE_ORIGIN),
        ("large.py", "# " + "x" * 2**21, "is_scripting()"),
    ],
    ids=lambda value: value[:20],
)
def test_other_files_of_the_project_count(tmp_path, name, text, edit):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    assert edit in edited_in_process(tmp_path / "train.py", SCRIPT.format(""))


def test_a_flag_that_was_given_is_still_a_flag(tmp_path):
    code = SCRIPT.format("if flag:\n    head.double(), other.double()").replace("(2, 2)))", "(2, 2), 'float32'))")
    assert RELATIVE in edited_in_process(tmp_path / "train.py", code, "--flag")


def test_a_line_that_has_also_worked_gets_no_fixed_dtype(tmp_path):
    code = "import torch\nfor name in 'int64', 'bfloat16':\n    torch.ones(1).to(vars(torch)[name]).numpy()\n"
    assert "== torch.bfloat16" in edited_in_process(tmp_path / "train.py", code)
