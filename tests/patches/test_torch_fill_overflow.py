import numpy as np
import pytest
import torch
import torch.nn.functional as F

from helpers import refused, same

WIDE = torch.linspace(-1, 1, 9).view(3, 3)
MASK = WIDE > 0


class TestFill:
    @pytest.mark.parametrize("value", [-1e9, np.finfo(np.float32).min])
    def test_a_diagonal(self, value):
        same(torch.ones(2, 2).half().fill_diagonal_(value), torch.ones(2, 2).half().fill_diagonal_(-65504))

    FILLS = (
        lambda x, value: x.masked_fill(MASK, value),
        lambda x, value: x.masked_fill_(MASK.long(), value=value),
        lambda x, value: x.masked_fill(MASK, torch.tensor(value)),
        lambda x, value: torch.full_like(x, value),
        lambda x, value: torch.full((2,), value, dtype=x.dtype),
        lambda x, value: x.new_full((2,), value),
        lambda x, value: x.fill_(value),
        lambda x, value: x.clamp(min=value) + F.pad(x, (1, -1), value=value),
    )

    @pytest.mark.parametrize("fill", FILLS)
    @pytest.mark.parametrize(("dtype", "value"), [(torch.float16, -1e9), (torch.bfloat16, torch.finfo().min)])
    def test_the_minimum_is_written(self, fill, dtype, value, notices):
        same(fill(WIDE.to(dtype), value), fill(WIDE.to(dtype), torch.finfo(dtype).min))
        assert any("loses precision" in line for line in notices)

    def test_a_positive_value_keeps_its_error(self):
        with refused("overflow", "positive"):
            WIDE.half().masked_fill(MASK, 1e9)
        with refused("overflow", "positive"):
            F.pad(WIDE.half(), (1, 1), value=1e9)

    def test_a_line_that_was_repaired_keeps_a_later_value_that_fits(self):
        assert [WIDE.half().fill_(value)[0, 0] for value in (-1e9, -1e9, -3.0, -torch.inf)] == [
            -65504,
            -65504,
            -3,
            -torch.inf,
        ]
