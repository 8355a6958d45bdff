import pytest
import torch

from dtype_autofix.recording.samples import SIZE, sample_of


@pytest.mark.parametrize("rows", [100, 257, 768, 4096])
@pytest.mark.parametrize("columns", [2, 3, 5, 8, 17])
def test_a_sample_has_values_of_every_column(rows, columns):
    table = torch.arange(columns).expand(rows, columns)
    assert SIZE / 8 < len(sample := sample_of(table)) <= SIZE and len(sample.unique()) == columns
    assert sample_of(table.contiguous()).equal(sample)
