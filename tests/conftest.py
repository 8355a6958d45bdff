import logging
import os
import tempfile

import pytest

from dtype_autofix import gates, notices, registry

# A warm compile cache would keep an old rule.
_compile_cache = tempfile.TemporaryDirectory()
os.environ["TORCHINDUCTOR_CACHE_DIR"] = _compile_cache.name
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("patch"):
        gate = gates.gate(registry.patches()[mark.args[0]], registry.current_settings())
        if not gate.is_open:
            pytest.skip(gate.reason)


@pytest.fixture
def heard():
    """The notices of this test, as if it ran in a process of its own."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    notices._start_afresh()
    logging.getLogger("dtype_autofix").addHandler(handler)
    yield lines
    logging.getLogger("dtype_autofix").removeHandler(handler)
