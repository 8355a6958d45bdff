import statistics

import pytest
import torch

from helpers import compiled_graphs, needs, refused, same, stands


@pytest.mark.patch("torch_integer_mean")
class TestMeans:
    CALLS = (
        lambda x: x.mean(),
        lambda x: torch.mean(input=x, dim=1, keepdim=True),
        lambda x: x.nanmean(0),
        lambda x: x.std(),
        lambda x: x.std(False),
        lambda x: x.var(axis=1),
        lambda x: x.var((0, 1), correction=0),
        lambda x: torch.std_mean(x, 0),
        lambda x: torch.var_mean(x, dim=-1, keepdim=True),
    )

    @pytest.mark.parametrize("call", CALLS)
    @pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.int64])
    def test_the_result_is_the_rounded_true_one(self, call, dtype, notices):
        whole = torch.tensor([[0, 3, 200], [7, 0, 0]]).to(dtype)
        want = call(whole.double())
        same(call(whole), tuple(each.float() for each in want) if isinstance(want, tuple) else want.float())
        assert ".float()" in notices[0]

    def test_large_integers_keep_their_spread(self, notices):
        rows = [[2**62 + 1, 2**62 + 2, 2**62 + 6], [-5, 1, 3], [-(2**63), 0, 2**63 - 1]]
        same(torch.tensor(rows).std(1), torch.tensor([statistics.stdev(row) for row in rows]))
        assert "x - x.min()" in notices[0]

    @pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
    @pytest.mark.parametrize("mean_of", [torch.mean, torch.nanmean, lambda x: torch.var_mean(x)[1]])
    def test_the_mean_of_unix_times_is_float64(self, mean_of, dtype, notices):
        times = (1_700_000_020 + torch.arange(0, 41, 10)).to(dtype)
        assert (times - mean_of(times)).tolist() == [-20, -10, 0, 10, 20]
        assert "-> float64" in notices[0] and ".float()" not in notices[0]

    def test_a_mean_that_float64_would_round_keeps_its_error(self):
        with refused("floating point", "too large"):
            (1_700_000_000 * 10**9 + torch.arange(3)).mean()

    @needs("torch", ">=2.4")
    def test_a_graph_raises_for_a_mean_that_float32_would_round(self):
        torch._dynamo.reset()
        mean_of = torch.compile(lambda x: x.mean(), backend="aot_eager", fullgraph=True)
        assert mean_of(torch.arange(4)) == 1.5
        with stands(RuntimeError, "too large"):
            mean_of(1_700_000_000 + torch.arange(4))

    def test_a_float64_default_is_followed(self):
        torch.set_default_dtype(torch.float64)
        try:
            same(torch.tensor([0, 0, 1]).mean(), torch.tensor(1 / 3))
        finally:
            torch.set_default_dtype(torch.float32)

    def test_a_dtype_that_is_asked_for_keeps_its_error(self):
        with stands(RuntimeError, match="floating point"):
            (lambda: torch.tensor([1, 2]).mean(dtype=torch.int64))()

    @needs("torch", ">=2.4")
    def test_it_is_repaired_in_a_graph(self):
        result, graphs = compiled_graphs(lambda x: (x > 0).mean(), torch.tensor([0, 1, 2, 3]))
        assert result.item() == 0.75 and len(graphs) == 1
