import torch

from helpers import needs, refused, same

WIDE = torch.linspace(-1, 1, 9).view(3, 3)
MASK = WIDE > 0


class TestMasks:
    @needs("torch", ">=2.4")
    def test_integer_masks(self, notices):
        same(WIDE.masked_fill(MASK.long(), 5), WIDE.masked_fill(MASK, 5))
        assert "the positions that hold 1" in notices[0]
        same(torch.where(MASK.int(), WIDE, 0), torch.where(MASK, WIDE, 0))
        with refused("boolean masks", "other than 0 and 1"):
            WIDE.masked_fill(~MASK.long(), 5)
