import pytest

from helpers import needs, passes, run


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], pytest.param(["-n", "1"], marks=needs("pytest-xdist"))])
def test_pytest_lists_repairs_and_adds_advice(options, tmp_path):
    (tmp_path / "test_it.py").write_text("""import torch
def head(): torch.nn.Linear(2, 2)(torch.ones(2).double())
def test_first(): head()
def test_second(): head()
def test_healthy(): pass
def test_ids(): torch.nn.Embedding(2, 2)(torch.ones(2))
""")
    (tmp_path / "pytest.ini").touch()  # The project's own settings turn the plugin off.
    output = run("-m", "pytest", "-q", *options, cwd=tmp_path).stdout
    failures, _, summary = output.partition("relied on")
    assert "explain float_token_ids" in failures and summary.count("torch_layer_input") == 2
    assert "test_first" in summary and "test_second" in summary and "test_healthy" not in summary


def test_pytest_says_nothing_of_a_healthy_suite_and_imports_no_torch(tmp_path):
    (tmp_path / "test_it.py").write_text("import sys\ndef test_it(): assert 'torch' not in sys.modules")
    (tmp_path / "pytest.ini").touch()
    assert "autofix" not in passes(run("-m", "pytest", "-q", "-W", "error", cwd=tmp_path)).stdout
