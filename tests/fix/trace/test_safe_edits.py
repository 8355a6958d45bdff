"""An edit of a function gives the same bits as before for all operands that torch accepted."""

import contextlib
import itertools
import random
import runpy
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import dtype_autofix
from helpers import has, same
from support.projects import edited_in_process

START = "import torch\nimport torch.nn.functional as F\nfrom typing import Optional\n"
DTYPES = [
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.int64,
    torch.int32,
    torch.uint8,
    torch.bool,
]
# Each is a function's body, and the dtypes of `a` and `b` with which it meets a fault.
FAULTS = [
    ("return a @ b", "bfloat16", "float32"),
    ("return torch.bmm(a[None], b.t()[None])", "float32", "float64"),
    ("return torch.einsum('ij,jk->ik', a * 2, b)", "float32", "bfloat16"),
    ("return F.linear(a, b)", "float64", "float32"),
    ("return F.conv1d(a[None], b[:, :, None])", "float64", "float32"),
    ("c = a.clone(); c[c == c] = b.flatten(); return c", "bfloat16", "float32"),
    ("return a.index_add(0, torch.arange(4), b)", "float32", "bfloat16"),
    ("return F.scaled_dot_product_attention(a[None], b[None], b[None])", "float64", "float32"),
    ("return F.scaled_dot_product_attention(a[None], a[None], a[None], b)", "float32", "int64"),
    ("return F.scaled_dot_product_attention(a[None], a[None], a[None], attn_mask=b * -9)", "float32", "float64"),
    ("return F.layer_norm(a, [4], b[0])", "float64", "float32"),
    ("return F.binary_cross_entropy(a / 2, b)", "float32", "float64"),
    ("return F.binary_cross_entropy_with_logits(a, b)", "float32", "int64"),
    ("return F.cross_entropy(a, b[0])", "float32", "int32"),
    ("return torch.fft.rfft(a)", "bfloat16", "float32"),
    ("return torch.fft.rfft(a @ a)", "bfloat16", "float32"),
    ("return torch.fft.rfft(sum([a]))", "bfloat16", "float32"),
    ("return F.grid_sample(a[None, None], b.view(1, 2, 4, 2), align_corners=True)", "float32", "float64"),
    ("return torch.linalg.det(a[:, :])", "bfloat16", "float32"),
    ("return F.avg_pool3d(a[None, None], 1)", "bfloat16", "float32"),
    ("return a.mean()", "int64", "float32"),
    ("return a.detach().numpy()", "bfloat16", "float32"),
    ("return a.masked_fill(b == 0, -1e9)", "float16", "float32"),
    ("lowest = -1e9 if b.dtype == torch.float32 else -1.0; return a.masked_fill(b == 0, lowest)", "float16", "float32"),
    ("return torch.where(b, a, a * 2)", "float32", "int64"),
]


def repairs_so_far():
    return sum(each["fired"] for each in dtype_autofix.status()["patches"].values())


def outcome(function, *arguments, autocast=False):
    """The result, or None unless torch has accepted the call as it is."""
    before = repairs_so_far()
    with (
        contextlib.suppress(Exception),
        torch.autocast("cpu", torch.bfloat16, enabled=autocast),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        result = function(*arguments)
        result = torch.from_numpy(result) if isinstance(result, np.ndarray) else result
        return result if repairs_so_far() == before else None


def before_and_after(tmp_path, function, call, is_a_library):
    """The function `f` as it was, and as `fix` edits it after that one call."""
    if is_a_library:
        (tmp_path / "setup.py").touch(), (tmp_path / "__init__.py").touch()
    code = f"{START}{function}\nif __name__ == '__main__':\n    {call}\n"
    (edited := tmp_path / "edited.txt").write_text(edited_in_process(tmp_path / "train.py", code))
    return [runpy.run_path(str(path))["f"] for path in (tmp_path / "train.py", edited)], edited.read_text() != code


@pytest.mark.parametrize("is_a_library", [False, True])
@pytest.mark.parametrize("body, first, second", FAULTS)
def test_operands_that_torch_accepted_give_the_same_bits(tmp_path, body, first, second, is_a_library):
    faulty = [torch.ones(4, 4).tril().to(getattr(torch, name)) for name in (first, second)]
    # Printing the operands keeps the edit from moving up to them.
    call = f"xs = [torch.ones(4, 4).tril().to(each) for each in (torch.{first}, torch.{second})]; print(xs), f(*xs)"
    (old, new), is_edited = before_and_after(
        tmp_path, "def f(a, b):\n    " + body.replace("; ", "\n    "), call, is_a_library
    )
    # Only `:=` can name the sum, and TorchScript does not have it.
    assert is_edited != (is_a_library and "sum([" in body)
    assert outcome(old, *faulty) is None and (outcome(new, *faulty) is not None) == is_edited
    rng, accepted = random.Random(0), 0
    for dtypes in ((a, b) for a in DTYPES for b in (*DTYPES, None)):
        values = [
            torch.rand(4, 4) * rng.choice([1, 2]) if each and each.is_floating_point else torch.randint(2, (4, 4))
            for each in dtypes
        ]
        operands = [dtype and value.to(dtype) for value, dtype in zip(values, dtypes)]
        # Autocast rounds a float16 operand once more, and may accept the very dtypes that were refused.
        for autocast in {False, torch.float16 not in dtypes and torch.bfloat16 not in [each.dtype for each in faulty]}:
            if (want := outcome(old, *operands, autocast=autocast)) is not None:
                torch.testing.assert_close(
                    outcome(new, *operands, autocast=autocast), want, rtol=0, atol=0, equal_nan=True, msg=str(dtypes)
                )
                accepted += 1
    assert accepted
    if is_a_library and is_edited and "numpy" not in body:
        source = (tmp_path / "edited.txt").read_text().partition("if __name__")[0].removeprefix(START)
        torch.jit.CompilationUnit(
            source.replace("F.", "torch.nn.functional.")
        ) if "F." not in body else torch.jit.script(new)


class CastsItsWeight(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight.to(x.dtype))


def other_layers():
    yield from (nn.Identity(), torch.tanh, CastsItsWeight(4, 4), nn.Linear(4, 4).double(), nn.Sequential(nn.Tanh()))
    # Their `weight` is stale until they run.
    yield from (nn.utils.weight_norm(nn.Linear(4, 4)).to(dtype) for dtype in (torch.bfloat16, torch.float64))
    yield from (nn.Sequential(nn.LayerNorm(4, elementwise_affine=False)),)
    if has("bitsandbytes") and has("torch", ">=2.4"):
        import bitsandbytes

        yield bitsandbytes.nn.Linear4bit(4, 64, quant_type="nf4", compute_dtype=torch.float32).to("cpu")


@pytest.mark.parametrize("is_a_library", [False, True])
@pytest.mark.parametrize("operand", ["x", "x.exp()"])
@pytest.mark.parametrize("layer", ["torch.nn.Linear(4, 4)", "torch.nn.Sequential(torch.nn.Linear(4, 4))"])
def test_other_layers_get_what_they_got(tmp_path, layer, operand, is_a_library):
    call = f"f({layer}.bfloat16(), torch.FloatTensor([1, 2, 3, 4]))"
    (old, new), _ = before_and_after(tmp_path, f"def f(layer, x):\n    return layer({operand})", call, is_a_library)
    assert outcome(new, eval(layer).bfloat16(), torch.ones(4)) is not None
    pairs = [(each, torch.rand(2, 4).to(dtype)) for each in other_layers() for dtype in DTYPES[:4]]
    accepted = [(pair, want) for pair in pairs if (want := outcome(old, *pair)) is not None]
    assert len(accepted) > 10
    for pair, want in accepted:
        same(outcome(new, *pair), want)


def test_a_module_of_a_library_still_scripts(tmp_path):
    module = """class f(torch.nn.Module):
    def __init__(self, head):
        super().__init__()
        self.head = head
    def forward(self, x):
        return self.head(x.exp())"""
    (old, new), is_edited = before_and_after(tmp_path, module, "f(torch.nn.Linear(2, 2))(torch.ones(2).double())", True)
    for head in nn.Identity(), nn.Linear(2, 2):
        same(torch.fx.symbolic_trace(new(head))(torch.ones(2)), old(head)(torch.ones(2)))
        same(torch.jit.script(new(head))(torch.ones(2)), old(head)(torch.ones(2)))
    assert is_edited


def test_a_line_that_needs_two_different_casts_gets_none(tmp_path):
    """One mask has 1 to attend, and the other is additive."""
    function = "def f(x, mask):\n    return F.scaled_dot_product_attention(x, x, x, mask)"
    call = "[f(torch.ones(1, 2, 2), torch.LongTensor([[1, 0], [1, 1]]) * factor) for factor in (1, -10000)]"
    assert not before_and_after(tmp_path, function, call, is_a_library=True)[1]


@pytest.mark.parametrize("first", ["BFloat16", "Double"])
def test_a_product_with_integers_is_not_truncated_and_arrays_still_work(tmp_path, first):
    call = f"f(torch.{first}Tensor([1]), torch.FloatTensor([1]))"
    (_, new), is_edited = before_and_after(tmp_path, "def f(a, b):\n    return a @ b", call, is_a_library=True)
    assert is_edited and new(np.ones(2), np.ones(2)) == 2
    for operands in itertools.permutations([torch.tensor([0.5]), torch.tensor([1])]):
        assert outcome(new, *operands) in (None, 0.5)
