"""The second law: healthy programs do the same with the package off, on, and with every opt-in patch."""

import json
from pathlib import Path

import pytest

from helpers import has, run_script

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
# Every other program has to work without the package, or comparing it would show nothing.
MAY_RAISE = {"not a tensor"}
if has("torch", "<2.5"):
    MAY_RAISE |= {"compile a loss", "compile holder"}
if has("torch", "<2.4"):
    MAY_RAISE |= {"export", "strict export", "export of a layer", "partly compiled", "partly compiled autocast"}
    MAY_RAISE |= {"compile dynamic", "compile parametrized", "compile subclass"}
if has("torch", ">=2.16"):  # It has no TorchScript.
    MAY_RAISE |= {"script", "script kept functions", "script's code", "script transformer", "trace", "traced names"}
    MAY_RAISE |= {"bags", "recurrent", "multi-label"}


@pytest.fixture(scope="module")
def stock():
    return json.loads(run_script(HERE / "script_unchanged.py", DTYPE_AUTOFIX="off").stdout)


def test_only_the_named_programs_raise(stock):
    assert {name for name, result in stock.items() if str(result).startswith("raises")} <= MAY_RAISE


@pytest.mark.parametrize("mode", ["strict", "all"])
def test_healthy_programs_see_no_difference(stock, mode):
    done = run_script(HERE / "script_unchanged.py", DTYPE_AUTOFIX=mode)
    ours = json.loads(done.stdout)
    if stock["compile a loss"] == "raises":  # Some releases cannot compile this builtin, and can compile its wrapper.
        ours["compile a loss"] = "raises"
    assert ours == stock
    assert "dtype-autofix:" not in done.stderr
