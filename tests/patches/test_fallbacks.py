"""A statement that expects a refusal gets it. One that only guards against other trouble is repaired."""

import contextlib
import textwrap
import unittest

import pytest
import torch

from helpers import needs, passes, run_code

NARROW, WIDE = torch.eye(2).bfloat16(), torch.eye(2)
PRELUDE = "import contextlib, logging, numpy, pytest, sys, torch, unittest\ndef attempt(a, b):\n"
OWN_FALLBACKS = [
    "try:\n  return a @ b\nexcept RuntimeError:\n  pass",
    "try:\n  return a @ b\nexcept (KeyError, Exception):\n  return None",
    "try:\n  return [torch.einsum('ij,jk', a, b) for _ in 'a']\nexcept:\n  pass",
    "try:\n  return numpy.asarray(a)\nexcept TypeError:\n  pass",
    "try:\n  return torch.nn.functional.linear(a, b)\nexcept RuntimeError:\n  pass",
    "try:\n  return torch.cdist(a, a)\nexcept RuntimeError as e:\n  if 'BFloat16' not in str(e):\n    raise",
    "try:\n  return a @ b\nexcept RuntimeError:\n  for _ in 'ab':\n    return None\n  raise",
    "try:\n  return a @ b\nexcept RuntimeError:\n  if 'cpu' not in str(a.device):\n    raise",
    "with contextlib.suppress(TypeError):\n  return a.numpy()",
    "with pytest.raises(RuntimeError):\n  return a @ b",
    "with unittest.TestCase().assertRaisesRegex(RuntimeError, 'a'):\n  return a @ b",
]
NO_FALLBACKS = [
    "import queue\ntry:\n  return a @ b\nexcept queue.Empty:\n  pass",
    "try:\n  return a @ b\nexcept RuntimeError as e:\n  text = str(e)\n  if 'cudnn' not in text:\n    raise",
    "try:\n  return a @ b\nexcept KeyError:\n  pass",
    "try:\n  return a @ b\nfinally:\n  pass",
    "try:\n  return a @ b\nexcept torch.cuda.OutOfMemoryError:\n  pass",
    "try:\n  return a @ b\nexcept RuntimeError as e:\n  if 'out of memory' not in str(e):\n    raise",
    "try:\n  return a @ b\nexcept Exception:\n  logging.exception('failed')\n  raise",
    "try:\n  return a @ b\nexcept Exception:\n  sys.exit(1)",
    "try:\n  pass\nexcept RuntimeError:\n  pass\nelse:\n  return a @ b",
    "step = lambda: a @ b\ntry:\n  return step()\nexcept Exception:\n  pass",
    "try:\n  return torch.nn.Linear(2, 2)(a)\nexcept RuntimeError:\n  pass",
    "with contextlib.suppress(KeyError), torch.no_grad():\n  return a @ b",
]


def define(body, path):
    path.write_text(source := PRELUDE + textwrap.indent(body, "  ") + "\n")
    exec(compile(source, str(path), "exec"), namespace := {"__name__": "program"})
    return namespace["attempt"]


@pytest.mark.parametrize("body", OWN_FALLBACKS)
def test_a_fallback_is_kept(body, tmp_path, notices):
    attempt = define(body, tmp_path / "program.py")
    assert attempt(NARROW, WIDE) is attempt(NARROW, WIDE) is None and not notices


@pytest.mark.parametrize("body", NO_FALLBACKS)
def test_any_other_statement_is_repaired(body, tmp_path, notices):
    assert define(body, tmp_path / "program.py")(NARROW, WIDE).dtype is torch.float32 and len(notices) == 1


def test_a_function_that_is_handed_to_assert_raises(notices):
    unittest.TestCase().assertRaises(RuntimeError, torch.mm, NARROW, WIDE)
    pytest.raises(RuntimeError, torch.mm, NARROW, WIDE)  # noqa: RUF061
    assert not notices


@needs("torch", ">=2.13")  # Older releases compile the handler away, without the package too.
def test_a_compiled_statement_with_a_fallback_is_not_repaired(tmp_path, notices):
    torch._dynamo.reset()
    attempt = define("try:\n  return a[None].bmm(b[None])\nexcept RuntimeError:\n  return a", tmp_path / "program.py")
    with contextlib.suppress(torch._dynamo.exc.TorchRuntimeError):  # Without the package too, dynamo may raise this.
        assert torch.compile(attempt, backend="aot_eager")(NARROW, WIDE) is NARROW
    assert not notices


@pytest.mark.parametrize(("enabled", "answer"), [("", "refused"), ("torch_mask_arithmetic", "tensor([1, 2])")])
def test_naming_a_patch_repairs_there_too(enabled, answer):
    """`python -c` has no source, so this also shows that a handler is found without it."""
    code = (
        "import torch\ntry:\n  print(torch.where(torch.tensor([1, 0]), 1, 2))\nexcept RuntimeError:\n  print('refused')"
    )
    done = passes(run_code(code, DTYPE_AUTOFIX_ENABLE=enabled))
    assert done.stdout.strip() == answer and "no patch is called" not in done.stderr
