import gc
import logging
import os
import sys
import tempfile
from pathlib import Path

import pytest

from dtype_autofix.core import gates, registry
from dtype_autofix.output.notices import forget
from helpers import has
from support.sandbox import Sandbox

# A warm compile cache would keep an old rule.
_compile_cache = tempfile.TemporaryDirectory()
os.environ["TORCHINDUCTOR_CACHE_DIR"] = _compile_cache.name
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_ignore_collect(collection_path):
    """Without torch, most files cannot even be imported to see their markers."""
    if collection_path.match("test_*.py") and not has("torch") and b"mark.no_torch" not in collection_path.read_bytes():
        return True
    return None


def pytest_runtest_setup(item):
    for mark in item.iter_markers("patch"):
        gate = gates.gate(registry.patches()[mark.args[0]], registry.current_settings())
        if not gate.is_open:
            pytest.skip(gate.reason)
    if item.get_closest_marker("cuda") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_terminal_summary(terminalreporter):
    """Record what ran and what was skipped, for `nox -s skipped`."""
    if folder := os.environ.get("OUTCOMES_DIR"):
        words = {"passed": "ran", "failed": "ran", "skipped": "skipped"}
        reports = [(word, report) for key, word in words.items() for report in terminalreporter.stats.get(key, ())]
        lines = [
            f"{word} {report.nodeid}\n"
            for word, report in reports
            if word == "ran" or "cuda" not in getattr(report, "keywords", ())
        ]
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, str(os.getpid())).write_text("".join(lines))


@pytest.fixture(autouse=True)
def seeded():
    """Whether a fault shows can depend on a layer's first weights. Code that runs in a child needs its own seed."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture(autouse=True)
def small_heap():
    """A repair that retypes weights looks at every live object, which takes a second among those of all the tests."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def optimizers_have_their_hooks():
    """On old torch, the first torch.compile takes the hooks off every optimizer, and so out of all later tests."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.__version__.startswith("2.0."):
        return
    hook = torch.optim.Optimizer.profile_hook_step
    for kind in torch.optim.Optimizer.__subclasses__():
        if getattr(kind.step, "hooked", False) and kind.step.__code__ is not hook(kind.step).__code__:
            kind.step = hook(kind.step)
            kind.step.hooked = True


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Runs the test on the CPU, and on a GPU if there is one."""
    return request.param


@pytest.fixture
def short_folder():
    """For sockets, whose paths are limited to about 100 characters."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path / "site")


@pytest.fixture
def notices():
    """The notices of this test, as if it ran in a process of its own."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    forget()
    logging.getLogger("dtype_autofix").addHandler(handler)
    yield lines
    logging.getLogger("dtype_autofix").removeHandler(handler)
