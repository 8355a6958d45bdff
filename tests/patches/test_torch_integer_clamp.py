import numpy as np
import pytest
import torch

from helpers import refused


class TestClamp:
    def test_a_bound_from_numpy(self):
        assert torch.arange(4).clamp_(0, np.float32(2)).tolist() == [0, 1, 2, 2]

    @pytest.mark.parametrize("bound", [19.0, torch.tensor(19.0), torch.tensor([19.0, 19, 19]).bfloat16()])
    def test_a_whole_number(self, bound):
        cells = torch.tensor([3, 20, -1])
        assert cells.clamp_(max=bound) is cells and cells.clamp_(0.0, torch.inf).tolist() == [3, 19, 0]

    @pytest.mark.parametrize("bound", [18.5, torch.tensor(18.5), torch.nan, -1.0, torch.tensor(300.0)])
    def test_any_other_bound_keeps_its_error(self, bound):
        cells = torch.tensor([3, 20], dtype=torch.uint8)
        with refused("can't be cast", "whole number"):
            cells.clamp_(max=bound)
        assert cells.tolist() == [3, 20]
