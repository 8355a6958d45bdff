import numpy as np
import pytest
import torch

from helpers import passes, run_code, same

BF16, SINGLE = torch.bfloat16, torch.float32


@pytest.mark.patch("torch_ml_dtypes")
class TestArraysFromJax:
    @pytest.fixture
    def array(self):
        import ml_dtypes

        return np.linspace(-3, 3, 12).reshape(3, 4).astype(ml_dtypes.bfloat16).T

    @pytest.mark.parametrize("convert", ["from_numpy", "as_tensor", "asarray", "tensor"])
    def test_it_has_the_same_bits_and_shares_memory_as_float32_does(self, convert, array, notices):
        wide = array.astype(np.float32)
        got, want = getattr(torch, convert)(array), getattr(torch, convert)(wide)
        same(got, want.to(BF16))
        got[0, 0] = want[0, 0] = 7
        assert float(array[0, 0]) == wide[0, 0] and len(notices) == 1

    def test_options_and_a_default_device(self, array):
        with torch.device("cpu"):
            got = torch.tensor(array, dtype=SINGLE, requires_grad=True)
            assert got.is_leaf and got.requires_grad and got.tolist() == torch.from_numpy(array).tolist()

    def test_a_loader_collates_rows(self, array):
        rows = next(iter(torch.utils.data.DataLoader(list(array), batch_size=4)))
        same(rows, torch.from_numpy(array.astype(np.float32)).to(BF16))
        same(torch.tensor(list(array[:, 0])), rows[:, 0])


@pytest.mark.slow
def test_nothing_is_wrapped_without_ml_dtypes():
    code = """
        from dtype_autofix.core import gates
        version_of = gates.installed_version
        gates.installed_version = lambda library: None if library == "ml_dtypes" else version_of(library)
        import torch, types
        assert type(torch.from_numpy) is types.BuiltinFunctionType is not type(torch.matmul)
    """
    passes(run_code(code))
