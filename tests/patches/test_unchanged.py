"""The second law: healthy programs do the same with the package off, on, and with every opt-in patch."""

import json

import pytest

from helpers import run_program


@pytest.fixture(scope="module")
def stock():
    return json.loads(run_program("healthy", DTYPE_AUTOFIX="off").stdout)


@pytest.mark.parametrize("mode", ["strict", "all"])
def test_healthy_programs_see_no_difference(stock, mode):
    done = run_program("healthy", DTYPE_AUTOFIX=mode)
    assert json.loads(done.stdout) == stock
    assert "dtype-autofix:" not in done.stderr
    assert sum(str(result).startswith("raises") for result in stock.values()) < len(stock) / 4
