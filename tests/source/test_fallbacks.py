"""A program that expects a refusal gets it. One that only guards against other trouble is repaired."""

import contextlib
import sys
import textwrap
import unittest

import pytest
import torch
import torch.nn.functional as F

from helpers import needs, passes, run_code

NARROW, WIDE = torch.eye(2).bfloat16(), torch.eye(2)
PRELUDE = """
import asyncio, contextlib, gc, logging, numpy, pytest, sys, torch, unittest
ERRORS, RETRY = (KeyError, RuntimeError), ("CUDNN_STATUS", "NCCL")
def product(a, b): return a @ b
def batched(a, b): return a[None].bmm(b[None])
def layer(a): return torch.nn.Linear(2, 2)(a)
def translated(a, b):
  try: return a @ b
  except RuntimeError as error: raise KeyError from error
@contextlib.contextmanager
def ignoring():
  try: yield
  except RuntimeError: pass
@contextlib.contextmanager
def timed():
  try: yield
  finally: pass
def attempt(a, b):
"""
STAR = ["try: product(a, b)\nexcept* RuntimeError: pass"] if sys.version_info >= (3, 11) else []
FALLBACKS = [
    *STAR,
    # Around the operator's own statement, any handler that takes the error.
    "try: return a @ b\nexcept (KeyError, Exception): logging.exception('failed')",
    "try: return [torch.einsum('ij,jk', a, b) for _ in 'a']\nexcept: print('failed')",
    "try: return numpy.asarray(a)\nexcept TypeError as e: print(e)",
    "try: return torch.nn.functional.linear(a, b)\nexcept RuntimeError as e: print(e)",
    "try: return torch.cdist(a, a)\nexcept RuntimeError as e:\n  if 'BFloat16' not in str(e): raise",
    "try: return a @ b\nexcept RuntimeError:\n  for _ in 'ab': return None\n  raise",
    "try: return a @ b\nexcept RuntimeError:\n  if 'cpu' not in str(a.device): raise",
    # Further up, one that names the class.
    "try: return layer(a)\nexcept RuntimeError: pass",
    "try: return product(a, b)\nexcept ERRORS: pass",
    "for _ in 'a':\n  try: return product(a, b)\n  except RuntimeError: continue",
    "step = lambda: a @ b\ntry: return step()\nexcept RuntimeError: return None",
    "try: return torch.nn.functional.cross_entropy(b, b[0].int())\nexcept RuntimeError: pass",
    "try: return torch.nn.functional.scaled_dot_product_attention(a, b, b)\nexcept RuntimeError: pass",
    "try: return torch.nn.BatchNorm1d(2)(b.double())\nexcept RuntimeError: pass",
    "try: return translated(a, b)\nexcept KeyError: pass",
    "try: return layer(a)\nexcept RuntimeError as e: print(e); works = False",
    "try: return layer(a)\nexcept RuntimeError as e: print(e)\na = b",
    "try: c = layer(a); works = True\nexcept RuntimeError as e: print(e)\nelse: return c",
    "try: return layer(a)\nexcept RuntimeError: torch.cuda.empty_cache(); layer(a.float())",
    "try: c = layer(a)\nexcept RuntimeError: print('as expected')\nelse: raise AssertionError",
    "try: return torch.nn.LSTM(2, 2)(b.double())\nexcept (RuntimeError, ValueError): pass",
    "async def work(): return layer(a)\ntry: return asyncio.run(work())\nexcept RuntimeError: pass",
    # A catch-all that is silent, or that is about this fault.
    "try: return layer(a)\nexcept Exception: pass",
    "try: return layer(a)\nexcept: return None",
    "try: return layer(a)\nexcept Exception as e: print(e); layer(a.float())",
    "try: return layer(a)\nexcept Exception as e:\n  if 'same dtype' in str(e): print(e)\n  else: raise",
    # Contexts.
    "with contextlib.suppress(TypeError): return a.numpy()",
    "with contextlib.suppress(RuntimeError): return layer(a)",
    "with ignoring(): return layer(a)",
    "with pytest.raises(RuntimeError): return layer(a)",
    "kind = RuntimeError\nwith pytest.raises(kind): return layer(a)",
    "expectation = pytest.raises(RuntimeError)\nwith expectation: return layer(a)",
    "with pytest.raises(RuntimeError) if a.numel() else contextlib.nullcontext(): return layer(a)",
    "with pytest.raises(KeyError):\n  try: return layer(a)\n  except Exception as e: print(e)\n  raise KeyError",
    "with pytest.raises(KeyError): return translated(a, b)",
    "with pytest.raises(SystemExit):\n  try: return layer(a)\n  except RuntimeError: sys.exit(1)",
    "with unittest.TestCase().assertRaisesRegex(RuntimeError, 'a'): return layer(a)",
    "unittest.TestCase().assertRaises(RuntimeError, layer, a)",
    "pytest.raises(RuntimeError, product, a, b)",
]
NO_FALLBACKS = [
    "import queue\ntry: return a @ b\nexcept queue.Empty: pass",
    "try: return a @ b\nexcept RuntimeError as e:\n  text = str(e)\n  if 'cudnn' not in text: raise",
    "try: return a @ b\nexcept KeyError: pass",
    "try: return a @ b\nfinally: pass",
    "try: return a @ b\nexcept torch.cuda.OutOfMemoryError: pass",
    "try: return a @ b\nexcept RuntimeError as e:\n  if 'out of memory' not in str(e): raise",
    "try: return a @ b\nexcept Exception: logging.exception('failed'); raise",
    "try: return a @ b\nexcept Exception: sys.exit(1)",
    "try: return a @ b\nexcept RuntimeError: raise\nexcept Exception: pass",
    "try: pass\nexcept RuntimeError: pass\nelse: return a @ b",
    "try: step = lambda: a @ b\nexcept RuntimeError: pass\nreturn step()",
    "try: return translated(a, b)\nexcept RuntimeError: pass",
    "errors = ()\ntry: return layer(a)\nexcept errors: pass",
    # These only report, clean up, or try again with less memory.
    "try: return layer(a)\nexcept RuntimeError as e: print(e)",
    "for skipped in [0]:\n  try: return layer(a)\n  except RuntimeError: logging.error('no'); skipped += 1; continue",
    "try: return layer(a)\nexcept RuntimeError: del a; gc.collect()",
    "try: return layer(a)\nexcept RuntimeError: torch.cuda.empty_cache(); return layer(a[:1])",
    "try: return layer(a)\nexcept RuntimeError as e:\n  if 'out of memory' in str(e): return layer(a[:1])",
    "try: return layer(a)\nexcept Exception: torch.cuda.empty_cache()",
    "try: return layer(a)\nexcept RuntimeError: print('OOM, halving'); return layer(a[: 2 // 2])",
    "try: return layer(a)\nexcept RuntimeError as e:\n  if any(text in str(e) for text in RETRY): return 0\n  raise",
    "try: return layer(a)\nexcept RuntimeError as e:\n  if str(e).startswith('CUDA'): return 0\n  raise",
    "for _ in 'ab':\n  try: return layer(a)\n  except RuntimeError as e: myLogger.warning(e); last = e\nraise last",
    "try: return layer(a)\nexcept RuntimeError as e: sys.stdout.write('no'); shutil.rmtree(a)",
    "try: return layer(a)\nexcept Exception: text = f'failed on {a.dtype}'; print(text)",
    "try: return layer(a)\nexcept Exception: logging.exception('failed'); return 500",
    "try: return layer(a)\nexcept Exception as e: return {'error': str(e)}",
    "try:\n  try: return layer(a)\n  except Exception as e: print(e); return 500\nexcept RuntimeError: pass",
    "with contextlib.suppress(KeyError), torch.no_grad(), timed(): return a @ b",
    "expectation = contextlib.nullcontext()\nwith expectation: return layer(a)",
]


def define(source, path, name="program"):
    path.parent.mkdir(exist_ok=True)
    path.write_text(source + "\n")
    exec(compile(source, str(path), "exec"), namespace := {"__name__": name})
    return namespace["attempt"]


def attempt_of(body, tmp_path):
    return define(PRELUDE + textwrap.indent(body, "  "), tmp_path / "program.py")


@pytest.mark.parametrize("body", FALLBACKS)
def test_a_fallback_is_kept(body, tmp_path, notices):
    attempt = attempt_of(body, tmp_path)
    assert attempt(NARROW, WIDE) is attempt(NARROW, WIDE) is None and not notices


@pytest.mark.parametrize("body", NO_FALLBACKS)
def test_any_other_statement_is_repaired(body, tmp_path, notices):
    assert attempt_of(body, tmp_path)(NARROW, WIDE).dtype is torch.float32 and len(notices) == 1


@pytest.mark.parametrize(("kind", "is_repaired"), [("Exception", True), ("RuntimeError", False)])
def test_a_librarys_catch_all_is_no_fallback(kind, is_repaired, tmp_path):
    source = f"def attempt(work):\n  try: return work()\n  except {kind}: return None"
    host = define(source, tmp_path / "site-packages/host.py", "host")
    assert (host(lambda: NARROW @ WIDE) is not None) == is_repaired


def test_a_test_keeps_the_error_through_a_handler_that_logs():
    seen = []

    def step():
        try:
            return torch.nn.Linear(2, 2)(NARROW)
        except Exception as error:
            seen.append(error)
        raise RuntimeError

    with pytest.raises(RuntimeError):
        step()
    assert "same dtype" in str(seen[0])


def test_the_note_names_the_handler_unless_a_test_matches_the_text():
    try:
        torch.nn.Linear(2, 2)(NARROW)
    except RuntimeError as error:
        kept, line = error, error.__traceback__.tb_lineno + 1
    assert kept.__notes__[0].endswith(f"`except RuntimeError` at {__file__}:{line} expects this error.")
    for x in NARROW, WIDE.double() * 1e300:  # The second is declined, which has a note of its own.
        with pytest.raises(RuntimeError, match=r"\A[^\n]*same dtype[^\n]*\Z"):
            torch.nn.Linear(2, 2)(x)


@torch.no_grad()
def test_one_line_is_repaired_for_ordinary_code_and_refused_for_a_probe():
    def product():
        return NARROW @ WIDE

    for _ in range(3):
        assert product().dtype is torch.float32
        with pytest.raises(RuntimeError):
            product()


def test_a_fallback_that_meets_the_same_fault_gets_the_error_too():
    def metric(scores, weights=1):
        return (scores.numpy() * weights).sum()

    def evaluate():
        try:
            return metric(NARROW, weights=3)
        except TypeError:
            return metric(NARROW)

    def served():
        try:
            return evaluate()
        except Exception as error:
            return str(error.__notes__)

    assert metric(NARROW) == 2 and "the same statement again" in served()


@needs("torch", "<2.16")
def test_an_error_of_backward_is_kept(notices):
    loss = F.huber_loss(WIDE.clone().requires_grad_(), WIDE.double())
    with pytest.raises(RuntimeError, match="Found dtype"):
        loss.backward()
    assert not notices


@needs("torch", ">=2.3")
def test_a_scalers_error_is_kept(notices):
    weight, scaler = torch.ones(2).half().requires_grad_(), torch.amp.GradScaler("cpu")
    scaler.scale(weight.float().sum()).backward()
    unittest.TestCase().assertRaises(ValueError, scaler.unscale_, torch.optim.SGD([weight], lr=1))
    assert weight.dtype is torch.float16 and not notices


@needs("transformers", "<4.56")
def test_code_for_several_releases_of_transformers_takes_its_own_way(tmp_path, notices):
    from transformers import GPT2Config, GPT2Model

    GPT2Model(GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=4)).save_pretrained(tmp_path)
    try:
        model = GPT2Model.from_pretrained(tmp_path, dtype=torch.bfloat16)
    except TypeError:
        model = GPT2Model.from_pretrained(tmp_path, torch_dtype=torch.bfloat16)
    assert model.dtype is torch.bfloat16 and not notices


@needs("torch", ">=2.13")  # Older releases compile the handler away, without the package too.
@pytest.mark.parametrize("call", ["a[None].bmm(b[None])", "batched(a, b)"])
def test_a_compiled_statement_with_a_fallback_is_not_repaired(call, tmp_path, notices):
    torch._dynamo.reset()
    attempt = attempt_of(f"try: return {call}\nexcept RuntimeError: return a", tmp_path)
    with contextlib.suppress(torch._dynamo.exc.TorchRuntimeError):  # Without the package too, dynamo may raise this.
        assert torch.compile(attempt, backend="aot_eager")(NARROW, WIDE) is NARROW
    assert not notices


@pytest.mark.slow
@pytest.mark.parametrize(("enabled", "answer"), [("", "refused"), ("torch_matmul", "tensor(2.)")])
def test_naming_a_patch_repairs_under_any_handler(enabled, answer):
    """`python -c` has no source, so this also shows that a handler is found without it."""
    code = """
        import torch
        def product(): return torch.ones(2).bfloat16() @ torch.ones(2)
        try: print(product())
        except RuntimeError: print("refused")
    """
    assert passes(run_code(code, DTYPE_AUTOFIX_ENABLE=enabled)).stdout.strip() == answer


@pytest.mark.slow
def test_all_repairs_a_statement_that_has_a_fallback():
    code = """
        import contextlib, torch
        with contextlib.suppress(RuntimeError):
            product = torch.ones(2).bfloat16() @ torch.ones(2)
        assert product == 2
    """
    passes(run_code(code, DTYPE_AUTOFIX="all"))
