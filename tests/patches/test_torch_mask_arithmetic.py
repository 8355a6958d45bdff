import pytest

from helpers import passes, run_code


@pytest.mark.slow
def test_one_minus_a_mask():
    code = """
        import pytest, torch
        def same(got, want): torch.testing.assert_close(got, want, rtol=0, atol=0)
        mask = torch.tensor([True, False])
        same(1 - mask, ~mask)
        same((1.0 - mask) * -9, (1.0 - mask.float()) * -9)
        same(1 - mask.long(), (~mask).long())
        with pytest.raises(RuntimeError, match="Subtraction"):
            2 - mask
    """
    passes(run_code(code, DTYPE_AUTOFIX="all"))
