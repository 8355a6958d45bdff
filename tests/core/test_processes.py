"""The package in whole processes with the real torch: import orders, threads, workers and strict mode."""

import json

import pytest
import torch

from helpers import needs, passes, run, run_code

pytestmark = pytest.mark.slow
REPAIR = "import torch; assert torch.nn.Linear(2, 2)(torch.ones(2).double()).dtype is torch.float32"


def test_threads_importing_at_once():
    code = """
        import importlib, concurrent.futures, dtype_autofix
        names = ["torch", "asyncio", "transformers", "torch", "email.message", "logging.config"]
        list(concurrent.futures.ThreadPoolExecutor(6).map(importlib.import_module, names))
        print(dtype_autofix.status()["patches"]["torch_sdpa_mask"]["state"])
    """
    done = passes(run_code(code))
    assert done.stdout.split()[-1] == "applied" and "dtype-autofix:" not in done.stderr


def test_every_patch_applies_when_install_comes_last():
    code = """
        import contextlib, importlib, json, os, dtype_autofix
        from dtype_autofix.core import registry
        for target in sorted({name for patch in registry.patches().values() for name in patch.targets}):
            with contextlib.suppress(ImportError):
                importlib.import_module(target)
        os.environ["DTYPE_AUTOFIX"] = "all"
        dtype_autofix.install()
        print(json.dumps(dtype_autofix.status()))
    """
    status = json.loads(passes(run_code(code, DTYPE_AUTOFIX="off")).stdout.splitlines()[-1])
    assert status["patches"].pop("torch_bf16_master_weights")["state"] == "opt-in"
    states = {patch["state"] for patch in status["patches"].values()}
    assert "applied" in states and states <= {"applied", "absent", "unaffected"}, status


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_repair_and_log(method, tmp_path):
    (script := tmp_path / "job.py").write_text(
        f"import multiprocessing\n"
        f"def work():\n    for _ in range(3):\n        {REPAIR}\n"
        f"if __name__ == '__main__':\n"
        f"    work()\n"
        f"    worker = multiprocessing.get_context({method!r}).Process(target=work)\n"
        f"    worker.start(), worker.join()\n"
        f"    raise SystemExit(worker.exitcode)\n"
    )
    passes(run(script, DTYPE_AUTOFIX_LOG=tmp_path / "log"))
    (line,) = json.loads(run("-m", "dtype_autofix", "report", tmp_path / "log", "--json").stdout)["lines"]
    assert (line["file"], line["line"], line["count"], line["processes"]) == (str(script), 4, 6, 2)


@needs("torch", ">=2.4")
def test_strict_raises_at_loud_and_silent_faults_and_changes_nothing():
    code = """
        import re, torch, dtype_autofix
        from concurrent.futures import ThreadPoolExecutor
        def raises(*call):
            error = ThreadPoolExecutor().submit(*call).exception()  # A handler would get torch's own error.
            assert type(error) is dtype_autofix.StrictModeError and re.match("dtype-autofix: .*Fix by hand", str(error))
        raises(torch.nn.Linear(2, 2), torch.ones(2).double())
        q = torch.ones(1, 1, 32, 8).double()
        raises(torch.nn.functional.scaled_dot_product_attention, q, q, q, torch.randn(32, 32))
        weight = torch.nn.Parameter(torch.ones(2).half())
        optimizer, scaler = torch.optim.Adam([weight]), torch.amp.GradScaler("cpu")
        scaler.scale(weight.sum()).backward()
        raises(scaler.step, optimizer)
        weight.grad.zero_()  # Adam would divide this by an eps that is 0 in float16.
        raises(optimizer.step)
        assert weight.dtype is torch.float16 and weight.tolist() == [1, 1]
    """
    passes(run_code(code, DTYPE_AUTOFIX="strict"))


@needs("torch", ">=2.8")
def test_the_compile_cache_works_and_never_serves_a_graph_from_other_settings(tmp_path):
    code = """
        import torch, torch.nn.functional as F
        from torch._dynamo.utils import counters
        torch.manual_seed(0)
        q, mask = torch.randn(1, 1, 32, 8).double(), torch.randn(32, 32)
        got = torch.compile(lambda: F.scaled_dot_product_attention(q, q, q, mask))()
        right = torch.allclose(got, F.scaled_dot_product_attention(q, q, q, mask.double()))
        print(right, counters["aot_autograd"]["autograd_cache_hit"])
    """
    settings = [{"DTYPE_AUTOFIX": "off"}, {"DTYPE_AUTOFIX_DISABLE": "torch_sdpa_mask"}, {}, {}]
    runs = [run_code(code, TORCHINDUCTOR_CACHE_DIR=tmp_path, **variables) for variables in settings]
    assert [done.stdout.strip() for done in runs] == ["False 0", "False 0", "True 0", "True 1"]
    assert runs[3].stderr.count("dtype-autofix:") == 1


@pytest.fixture(autouse=True)
def default_dtype():
    """A load that raises leaves torch's default dtype changed."""
    yield
    torch.set_default_dtype(torch.float32)


@needs("transformers", ">=5")
def test_importing_transformers_does_not_import_torch():
    code = "import sys, transformers.utils.quantization_config; print('torch' in sys.modules)"
    assert passes(run_code(code)).stdout == run_code(code, DTYPE_AUTOFIX="off").stdout
