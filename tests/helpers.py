"""What the tests share. Importing it needs no torch."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from dtype_autofix.cli import verify
from dtype_autofix.core import gates

ROOT = Path(__file__).parents[1]
SUPPORT = ROOT / "tests/support"


def run(*arguments, python=sys.executable, stdin=None, cwd=None, **variables):
    """Run Python with none of the package's variables set but those given."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("DTYPE_AUTOFIX")}
    environment = {**inherited, **{name: str(value) for name, value in variables.items()}}
    command = [str(python), *map(str, arguments)]
    return subprocess.run(command, env=environment, input=stdin, cwd=cwd, capture_output=True, text=True, timeout=400)


def run_code(code, **options):
    return run("-c", textwrap.dedent(code), **options)


def passes(done):
    assert done.returncode == 0, done.stderr[-2500:]
    return done


def run_script(path, *arguments, **variables):
    """Run a script that has to succeed. It can import from tests/support."""
    return passes(run(path, *arguments, PYTHONPATH=SUPPORT, **variables))


def run_in_forks(scripts, imports=(), **variables):
    """Importing torch takes longer than most scripts do. So they share one import of it, and of `imports`."""
    results = json.loads(run_script(SUPPORT / "each_in_a_fork.py", " ".join(imports), *scripts, **variables).stdout)
    return [verify.Run(status == 0, stderr) for status, stderr in results.values()]


def has(library, releases=""):
    version = gates.installed_version(library)
    return version is not None and gates.release(version) in SpecifierSet(releases)


def shows_its_fault(patch_id):
    """Old torch has too few float16 kernels to show some faults on a CPU."""
    return has("torch", ">=2.3") or not ("fp16" in patch_id or patch_id == "torch_grad_scaler")


def needs(library, releases=""):
    return pytest.mark.skipif(not has(library, releases), reason=f"needs {library}{releases}")


def same(got, want):
    import torch

    torch.testing.assert_close(got, want, rtol=0, atol=0)


class stands:
    """The error stands although nothing expects it. Under `pytest.raises` every error would, so that shows nothing."""

    def __init__(self, kind=Exception, match=""):
        self._kind, self._match = kind, match

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        assert error is not None, "the call was repaired"
        self.type, self.value, self.tb, self.notes = kind, error, traceback, " ".join(getattr(error, "__notes__", ()))
        assert "expects this error" not in self.notes
        return isinstance(error, self._kind) and bool(re.search(self._match, str(error)))


class refused(stands):
    """torch's own error stands, and carries the reason as a note."""

    def __init__(self, message, reason):
        super().__init__(RuntimeError, message)
        self._reason = reason

    def __exit__(self, kind, error, traceback):
        is_torchs = super().__exit__(kind, error, traceback) and kind is RuntimeError
        assert self._reason in self.notes and "dtype-autofix" not in str(error)
        return is_torchs


def toy_llama(**options):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**{"vocab_size": 64, **sizes, **options}))


def compiled_graphs(function, *arguments, fullgraph=True):
    """The compiled function's result, and the graphs that it took."""
    import torch._dynamo

    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch._dynamo.reset()
    return torch.compile(function, backend=backend, fullgraph=fullgraph)(*arguments), graphs
