"""The everyday lines on which a script ends: means, joined ids, indexed writes, sparse products and constructors."""

import statistics

import numpy as np
import pytest
import torch

from helpers import compiled_graphs, needs, passes, refused, run_code, stands


def same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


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


@needs("torch", ">=2.3")
@pytest.mark.parametrize("join", ["cat", "stack"])
def test_unsigned_ids_are_joined_as_a_programs_first_fault(join):
    code = f"""
        import torch
        for dtype in torch.uint16, torch.uint32:
            print(torch.{join}([torch.tensor([50256]).to(dtype), torch.tensor([-100])]).flatten())
    """
    assert passes(run_code(code)).stdout == "tensor([50256,  -100])\n" * 2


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


@pytest.mark.patch("torch_half_kernels")
class TestSparseProducts:
    DENSE = torch.tensor([[0, 1.5, 0], [2.25, 0, 3]])

    @pytest.mark.parametrize("product", [torch.sparse.mm, torch.mm, torch.spmm, lambda a, b: a @ b])
    def test_halves_come_back_as_halves(self, product, notices):
        states = torch.linspace(0, 1, 6).view(3, 2).bfloat16().requires_grad_()
        got = product(self.DENSE.bfloat16().to_sparse_csr(), states)
        same(got, (self.DENSE @ states.float()).bfloat16())
        same(torch.autograd.grad(got.sum(), states)[0], self.DENSE.sum(0)[:, None].expand(3, 2).bfloat16())
        assert "sparse product" in notices[0]

    @pytest.mark.parametrize("product", [torch.sparse.mm, torch.mm])
    def test_under_autocast_the_fix_turns_it_off(self, product, notices):
        states = torch.linspace(0, 1, 6).view(3, 2)
        with torch.autocast("cpu", torch.bfloat16):
            got = product(self.DENSE.to_sparse_csr(), states)
            assert torch.mm(states.T, states).dtype is torch.bfloat16
        same(got, product(self.DENSE.to_sparse_csr(), states))
        assert "torch.autocast('cpu', enabled=False)" in notices[0]


@needs("torch", "<2.1")
@pytest.mark.patch("torch_half_kernels")
class TestConstructors:
    def test_the_result_is_rounded_from_float32(self, notices):
        same(torch.eye(2, 3, dtype=torch.bfloat16), torch.eye(2, 3).bfloat16())
        same(torch.hann_window(8, dtype=torch.float16), torch.hann_window(8).half())
        same(torch.logspace(0, 2, 5, dtype=torch.float16), torch.logspace(0, 2, 5).half())
        assert torch.eye(2, dtype=torch.bfloat16, requires_grad=True).is_leaf
        assert "dtype=torch.float32" in notices[0]

    def test_a_default_device_still_applies(self):
        with torch.device("meta"):
            assert torch.eye(2).is_meta and torch.hann_window(4).is_meta

    def test_a_weight_is_initialized_in_place(self):
        weight = torch.nn.init.eye_(torch.nn.Linear(3, 2).bfloat16().weight)
        assert weight.requires_grad and np.array_equal(weight.detach().float(), np.eye(2, 3))
