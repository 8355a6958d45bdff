"""`.numpy()` and `view_as_complex` give a float32 copy only where the program cannot tell it from a view."""

import textwrap

import pytest
import torch

from helpers import run_code, stands

PRELUDE = """
import io, numpy as np, torch
def as_array(tensor): return tensor.detach().cpu().numpy()
def bump(tensor): tensor.add_(1)
class Meter:
  def __init__(self, x): self.total = x; self.view = self.total.numpy()
  def add(self): self.total += 1
  def read(self): return self.view.sum()
def attempt(x):
"""
NOTICED = [
    ("as bytes", "a = x.numpy()\nreturn a.tobytes()"),
    ("as bytes", "a = x.numpy()\nb = np.ascontiguousarray(a.T)\nif len(b): io.BytesIO().write(b)"),
    ("as bytes", "return as_array(x).ravel().view(np.uint16)"),
    ("as bytes", "arrays = {name: x.numpy() for name in 'ab'}\nreturn [a.tobytes() for _, a in arrays.items()]"),
    ("as bytes", "parts = []\nfor row in x: parts.append(as_array(row))\nreturn np.stack(parts).tobytes()"),
    ("as bytes", "a, size = np.array(x), 2\nreturn memoryview(a)"),
    ("written to", "torch.from_numpy(x.numpy()).zero_()"),
    ("written to", "a = x.numpy()\nt = torch.from_numpy(a)\nt[0] = 1"),
    ("written to", "torch.view_as_complex(x).mul_(1j)"),
    ("written to", "pairs = torch.view_as_complex(x)\npairs *= 1j"),
    ("written to", "pairs = torch.view_as_complex(x)\ntorch.mul(pairs, 1j, out=pairs)"),
    ("written to", "pairs = torch.view_as_complex(x)\ntorch.view_as_real(pairs)[0] = 1"),
    ("old values", "a = x.numpy()\nx[0] = 1\nreturn a"),
    ("old values", "a = x[0].numpy()\nfor _ in 'ab':\n  print(a)\n  x.data += 1"),
    ("old values", "a = as_array(x)\nrow = x[0]\ntorch.nn.init.zeros_(row)\nreturn a.sum()"),
    ("old values", "a = x.numpy()\nbump(x)\nreturn a"),
    ("old values", "o = torch.optim.SGD([x], lr=1)\na = x.detach().numpy()\no.step()\nreturn a"),
    ("old values", "last = None\nfor _ in 'ab':\n  x.add_(1)\n  print(last)\n  last = x.numpy()"),
    ("old values", "return Meter(x)"),
    ("old values", "pairs = torch.view_as_complex(x)\nx.zero_()\nreturn pairs.abs()"),
]
UNNOTICED = [
    "return as_array(x)",
    "a = x.numpy()\nreturn {'mean': a.mean(), 'a': a.astype(np.float16).tobytes()}",
    "a = x.numpy()\na = a.astype(np.float64)\nreturn a.tobytes()",
    "out = np.zeros((2, 2), np.float16)\nout[:] = x.numpy()\nreturn out.tobytes()",
    "a = x.numpy()\nnp.save(io.BytesIO(), a)\nx.zero_()\nreturn 1",
    "a, y = x.numpy(), x.clone()\ny.zero_()\nreturn a",
    "a = x.numpy()\nx = x + 1\nx.zero_()\nreturn a",
    "a = x.numpy().copy()\nx.zero_()\nreturn a",
    "for _ in 'ab':\n  x.add_(1)\n  a = x.numpy()\n  print(a)\nreturn a",
    "history = []\nfor _ in 'ab':\n  x.add_(1)\n  history.append(x.numpy())\nreturn history",
    "o = torch.optim.SGD([x.clone()], lr=1)\na = x.numpy()\no.step()\nreturn a",
    "pairs = torch.view_as_complex(x)\nrotated = pairs * 1j\nrotated *= 2\nreturn torch.view_as_real(rotated).view(-1)",
]


def attempt_of(body, tmp_path):
    (path := tmp_path / "program.py").write_text(source := PRELUDE + textwrap.indent(body, "  ") + "\n")
    exec(compile(source, str(path), "exec"), namespace := {"__name__": "program"})
    return namespace["attempt"]


@pytest.mark.parametrize(("reason", "body"), NOTICED)
def test_the_error_stands_where_a_copy_would_show(reason, body, tmp_path, notices):
    with stands((TypeError, RuntimeError), "BFloat16") as caught:
        attempt_of(body, tmp_path)(torch.ones(2, 2).bfloat16())
    assert reason in caught.notes and not notices


@pytest.mark.parametrize("body", UNNOTICED)
def test_a_copy_that_does_as_well_is_given(body, tmp_path, notices):
    assert attempt_of(body, tmp_path)(torch.ones(2, 2).bfloat16()) is not None
    assert len(notices) == 1 and "repaired" in notices[0]


def test_each_caller_of_a_helper_is_judged_for_itself(tmp_path):
    attempt = attempt_of("for _ in 'ab': as_array(x).sum()\nreturn as_array(x).tobytes()", tmp_path)
    with stands(TypeError) as caught, torch.no_grad():
        attempt(torch.ones(2).bfloat16())
    assert "as bytes" in caught.notes


@pytest.mark.slow
@pytest.mark.parametrize(("rest", "is_repaired"), [("print(a)", True), ("a.tobytes()", False), ("x.zero_()", False)])
def test_without_source_the_names_in_the_code_decide(rest, is_repaired):
    done = run_code(f"import torch; x = torch.ones(2).bfloat16(); a = x.numpy(); {rest}")
    assert (done.returncode == 0) == is_repaired and ("no source" in done.stderr) != is_repaired
