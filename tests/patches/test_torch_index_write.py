import pytest
import torch

from helpers import refused, same

WIDE = torch.linspace(-1, 1, 9).view(3, 3)
NARROW, INDEX, MASK = WIDE.bfloat16(), torch.tensor([2, 0, 1]), WIDE > 0


class TestIndexWrite:
    WRITES = (
        lambda x, source: x.__setitem__(INDEX, source) or x,
        lambda x, source: x.index_put((INDEX,), source, accumulate=True),
        lambda x, source: x.masked_scatter(MASK, source),
        lambda x, source: x.masked_scatter_(MASK.long(), source),
        lambda x, source: x.index_add_(0, INDEX, source=source),
        lambda x, source: torch.index_copy(x, 0, INDEX, source),
        lambda x, source: x.scatter_add_(0, INDEX.expand(3, 3), source),
    )

    @pytest.mark.parametrize("write", WRITES)
    def test_the_write_happens_once(self, write):
        same(write(NARROW.clone(), WIDE * 3), write(NARROW.clone(), (WIDE * 3).bfloat16()))

    def test_errors_that_stand_write_nothing(self, notices):
        ids, half = torch.zeros(3, 3, dtype=torch.int64), torch.zeros(3, 3).half()
        with refused("dtypes match", "fractions"):
            ids[INDEX] = WIDE
        with refused("dtypes match", "inf"):
            half[INDEX] = WIDE * 1e6
        assert not ids.any() and not half.any() and not notices


@pytest.mark.patch("torch_index_write")
class TestIntegerWrites:
    INDEX = torch.tensor([2, 0])
    WRITES = (
        lambda into, source, index=INDEX: into.index_put((index,), source),
        lambda into, source, index=INDEX: into.index_add(0, index, source),
        lambda into, source, index=INDEX: into.scatter(0, index, source),
        lambda into, source: into.masked_scatter(torch.tensor([True, False, True]), source),
    )

    @pytest.mark.parametrize("write", WRITES)
    @pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32])
    def test_a_narrower_source_is_widened(self, write, dtype, notices):
        into, source = torch.full((3,), -100), torch.tensor([200, 0]).to(dtype)
        same(write(into, source), write(into, source.long()))
        assert "(exact)" in notices[0] and "fraction" not in notices[0]

    @pytest.mark.parametrize(("into", "source"), [(torch.int32, torch.int64), (torch.uint8, torch.int8)])
    def test_a_source_that_might_wrap_keeps_its_error(self, into, source):
        with refused("dtypes match", "wrap"):
            self.WRITES[0](torch.zeros(3, dtype=into), torch.ones(2, dtype=source))
