"""`fix --precision` gives the numbers of a float32 run, and leaves that run as it was."""

import json
import math
import sys

import pytest

from helpers import needs, passes, run
from support.projects import summary_of

pytestmark = [pytest.mark.slow, pytest.mark.current_stack]
START = """import sys
import torch
from torch import nn
dtype = getattr(torch, sys.argv[1])
torch.manual_seed(0)
"""
END = "\nprint('RESULT', result.flatten().tolist())\n"
PROGRAMS = {
    "an overflow": """def normalize(x):
    variance = x.pow(2).mean(-1, keepdim=True)
    return x * variance.rsqrt()
result = nn.Linear(8, 8).to(dtype)(normalize(torch.randn(4, 8).mul(900).to(dtype)))""",
    "under autocast": """x = torch.rand(4, 512) * 30
with torch.autocast("cpu", torch.float16, enabled=dtype == torch.float16):
    gram = x @ x.T
    result = gram / gram.sum(-1, keepdim=True)""",
    "a zero constant that hides a total": """def mean_length(rows):
    total = torch.zeros((), dtype=rows.dtype)
    norms = rows.norm(dim=1) + 1e-9
    lengths = rows.abs().sum(1) / norms
    for length in lengths:
        total += length
    return total / len(rows)
result = mean_length((torch.rand(8000, 2) * torch.arange(8000).clamp(max=1)[:, None]).to(dtype))""",
    "two faults in one function": """def direction(x):
    variance = x.pow(2).mean(-1, keepdim=True)
    normed = x * (variance + 1).rsqrt()
    kept = normed * torch.arange(len(x)).clamp(max=1)[:, None]
    return kept / (kept.norm(dim=-1, keepdim=True) + 1e-9)
result = direction(torch.randn(4, 8).mul(900).to(dtype))""",
    "a value that stays wide": """def score(terms):
    return terms.sum(1)
terms, head = torch.rand(32, 4000).to(dtype), nn.Linear(32, 32).to(dtype)
margin = score(terms) - score(terms[:, 1:])
result = head(margin)""",
    "a buffer": """class Waves(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("speeds", torch.rand(8))
    def forward(self, times):
        return (times[:, None] * self.speeds).sin()
result = Waves().to(dtype)(torch.arange(9000, 9032))""",
}


def fix(folder, *flags):
    command = ["-m", "dtype_autofix", "fix", "--precision", *flags, "--", sys.executable, "train.py", "float16"]
    return run(*command, cwd=folder)


def result_in(folder, dtype):
    return json.loads(passes(run("train.py", dtype, cwd=folder, DTYPE_AUTOFIX="off")).stdout.partition("RESULT")[2])


def assert_mended(folder, code):
    (path := folder / "train.py").write_text(START + code + END)
    exact = result_in(folder, "float32")
    done = passes(fix(folder, "--write"))
    assert math.dist(result_in(folder, "float16"), exact) < 0.02 * math.hypot(*exact)
    assert result_in(folder, "float32") == exact and "#" in path.read_text()
    return done


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_kind_of_fault_is_mended(tmp_path, name):
    assert "before and after" in summary_of(assert_mended(tmp_path, PROGRAMS[name]))


@needs("transformers")
def test_a_librarys_layers_are_kept_in_float32_and_a_second_command_changes_nothing(tmp_path):
    code = """from transformers import T5Config, T5EncoderModel
name = "mine"
model = T5EncoderModel(T5Config(vocab_size=32, d_model=16, d_ff=32, d_kv=4, num_heads=2, num_layers=2)).eval()
model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 5e4
model.to(dtype)
result = model(torch.arange(8)[None]).last_hidden_state.detach()
assert name == "mine"
"""
    assert "of the weights of T5EncoderModel have become float32" in summary_of(assert_mended(tmp_path, code))
    again = passes(fix(tmp_path, "--write"))
    assert again.stdout == "" and again.stderr.count("RESULT") == 1


def test_without_write_the_diff_is_verified_and_no_file_changes(tmp_path):
    (path := tmp_path / "train.py").write_text(code := START + PROGRAMS["an overflow"] + END)
    done = fix(tmp_path)
    assert done.returncode == 1 and "is verified" in summary_of(done) and "x.float()" in done.stdout
    assert path.read_text() == code


@pytest.mark.parametrize(
    "code, advice",
    [
        ("result = torch.zeros(2) / torch.zeros(2)", "nan at train.py:6"),
        (
            "net = nn.Linear(8, 8).to(dtype)\n(result := net(torch.rand(4, 8).to(dtype))).float().mean().mul(1e-9)"
            ".backward()\ntorch.optim.SGD(net.parameters(), 1).step()",
            "GradScaler",
        ),
    ],
)
def test_what_no_local_edit_mends_is_listed_with_its_advice(tmp_path, code, advice):
    (path := tmp_path / "train.py").write_text(code := START + code + END)
    done = fix(tmp_path, "--write")
    assert done.returncode == 1 and advice in summary_of(done) and path.read_text() == code


def test_callers_with_integers_numbers_and_mixed_floats_get_what_they_got(tmp_path):
    code = """def scaled(x, by):
    squares = (x * by).pow(2)
    return squares / squares.sum()
result = scaled(torch.rand(8).mul(30).to(dtype), torch.tensor(30).to(dtype))
for x, by in (torch.arange(4), 2), (torch.rand(4), 0.5), (torch.rand(4), torch.rand(4).double()):
    print("OTHER", scaled(x, by).dtype, scaled(x, by).tolist())"""
    done = assert_mended(tmp_path, code)
    others = [line for line in done.stderr.splitlines() if line.startswith("OTHER")]
    assert others[:3] == others[-3:] and len(others) > 3
