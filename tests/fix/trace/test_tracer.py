"""A session of `fix` in this process: where its records put the edit, and what it leaves behind."""

import threading

import pytest
import torch

from dtype_autofix.fix.records import TensorSample
from dtype_autofix.fix.trace import trials
from dtype_autofix.intercept.calls import Call
from support import projects

START = "import numpy as np, torch, dtype_autofix\nhead = torch.nn.Linear(2, 1)\n"


@pytest.fixture
def samples_of(tmp_path):
    def run(code, function):
        (path := tmp_path / "train.py").write_text(START + code)
        samples = projects.traced(path).records.of_type(TensorSample)
        return [each.columns for each in samples if each.call.function == function]

    return run


@pytest.fixture
def fixed(tmp_path):
    return lambda code: projects.edited_in_process(tmp_path / "train.py", START + code).removeprefix(START)


def test_a_session_can_be_repeated_and_leaves_nothing_behind(fixed):
    def state():
        of_classes = vars(torch.nn.Parameter)["__new__"], vars(torch._C.ScriptFunction)["__call__"]
        return torch.frombuffer, torch.nn.Module.__call__, threading.Thread._bootstrap_inner, *of_classes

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


def test_a_sample_of_a_table_is_recorded_by_column(samples_of):
    (columns,) = samples_of("(torch.zeros(1000, 3) + torch.arange(3)).tolist()", "tolist")
    assert list(map(set, columns)) == [{0}, {1}, {2}]


@pytest.mark.parametrize("update", ["torch.optim.SGD([w], 1).step()", "w.data -= w.grad"])
def test_each_value_that_leaves_torch_is_sampled_up_to_the_first_update(samples_of, update):
    code = f"""w = torch.ones(1, requires_grad=True)
for step in range(5):
    (loss := w * step).item(), loss.backward()
    if step == 2:
        {update}
"""
    assert samples_of(code, "item") == [((0.0,),), ((1.0,),), ((2.0,),)]


def test_a_trial_leaves_the_generator_of_its_device_alone(device):
    generator = (
        torch.cuda.default_generators[torch.cuda.current_device()] if device == "cuda" else torch.default_generator
    )
    x, state = torch.ones(64, device=device), generator.get_state()
    assert trials.Trials().result_of(Call(torch.rand_like, (x,), {}), [x], torch.float64)
    assert torch.equal(generator.get_state(), state)


def test_a_transformer_keeps_its_fast_path_and_tensors_can_be_swapped(tmp_path):
    (path := tmp_path / "train.py").write_text(f"""{START}torch.manual_seed(0)
encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(4, 2, batch_first=True), 1).eval()
with torch.no_grad():
    states = encoder(torch.randn(1, 3, 4), src_key_padding_mask=torch.tensor([[False, False, True]]))
assert not states[0, 2:].any()
getattr(torch.utils, "swap_tensors", print)(torch.from_numpy(np.ones(2)), torch.ones(2))
""")
    assert not projects.traced(path).faults


def test_a_diagnose_block_in_the_program_hides_nothing(fixed):
    code = """with dtype_autofix.diagnose() as report:
    x = torch.from_numpy(np.ones(2))
    head(x)
assert [each.kind for each in report.findings] == ["dtype_origin"]
"""
    assert fixed(code) == code.replace("(2))", "(2)).float()")
