"""Correct programs that could notice a package which predicts faults, or which poses as torch's Python functions."""

import collections
import copy
import enum
import functools
import inspect
import os
import pickle
import threading
import typing
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from helpers import compiled_graphs, has, needs, passes, run_code, run_script, stands

HERE = Path(__file__).parent
attend = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def nothing_is_announced(notices):
    yield
    assert not notices


def passes_quietly(code, **variables):
    assert "dtype-autofix:" not in passes(run_code(code, **variables)).stderr


def test_torchs_python_functions_are_its_own():
    for function in nn.Linear.forward, nn.Conv2d.forward, nn.LayerNorm.forward, F.cross_entropy, F.layer_norm:
        assert inspect.getfile(function).startswith(os.path.dirname(torch.__file__))
        assert not hasattr(function, "__wrapped__")


def test_torchs_warning_names_the_users_line():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        F.mse_loss(torch.ones(3, 1), torch.ones(3))
        F.mse_loss(torch.ones(3, 1), torch.ones(3))
    assert [warning.filename for warning in caught] == [__file__] * 2


def test_a_users_wrapper_is_called_once(monkeypatch):
    monkeypatch.setattr(F, "cross_entropy", spy := mock.Mock(wraps=F.cross_entropy))
    nn.CrossEntropyLoss(torch.ones(3))(torch.randn(2, 3), torch.tensor([0, 1]))
    assert spy.call_count == 1


def test_a_weighted_loss_inside_backward_starts_no_thread(monkeypatch):
    """On a device, backward has a thread of its own, and waiting for another there is a deadlock."""
    monkeypatch.setattr(threading.Thread, "start", start := mock.Mock())
    x, target = torch.full((2,), 0.5, requires_grad=True), torch.ones(2)
    loss = torch.utils.checkpoint.checkpoint(F.binary_cross_entropy, x, target, target, use_reentrant=True)
    loss.backward()
    assert x.grad.tolist() == [-1, -1] and not start.called


@pytest.mark.slow
@needs("gevent")
def test_training_under_autocast_with_gevent():
    passes_quietly("""
        from gevent import monkey
        monkey.patch_all()
        import torch
        torch.manual_seed(0)
        layer, losses = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)), []
        for _ in range(4):
            with torch.autocast("cpu", torch.bfloat16):
                losses.append(layer(torch.ones(8)).float().square().mean())
            losses[-1].backward()
            torch.optim.SGD(layer.parameters(), lr=0.01).step()
        assert losses[3] < losses[2] < losses[1]
    """)


@pytest.mark.slow
@needs("dill")
def test_a_function_that_names_a_loss_has_a_stable_fingerprint():
    """datasets keys the cache of its `map` like this."""
    code = """
        import dill, hashlib
        from torch.nn.functional import cross_entropy, linear
        print(hashlib.sha1(dill.dumps(lambda x: cross_entropy(linear(x, x), x), recurse=True)).hexdigest())
    """
    first, second = (passes(run_code(code, PYTHONHASHSEED=0)).stdout for _ in range(2))
    assert first == second


@pytest.mark.slow
def test_the_standard_librarys_metadata_finder_stays():
    passes_quietly("""
        import importlib.metadata as metadata, sys, torch
        assert "importlib_metadata" not in sys.modules
        assert type(metadata.distribution("torch")) is metadata.PathDistribution
    """)


@needs("torch", ">=2.4")
def test_every_file_that_dynamo_inlines_exists():
    """vLLM and coverage open them."""
    files = set()

    def backend(graph, inputs):
        files.update(code.co_filename for code in getattr(torch._guards.TracingContext.get(), "traced_code", ()))
        files.update(
            frame.split('"')[1] for node in graph.graph.nodes for frame in (node.stack_trace or "").split("File ")[1:]
        )
        return graph.forward

    torch._dynamo.reset()
    model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4))
    torch.compile(lambda x: 1 - model(x), backend=backend, fullgraph=True)(torch.ones(2, 4))
    assert files and all(map(os.path.exists, files))


@pytest.mark.slow
@needs("torch", ">=2.13")
def test_the_precompile_cache_serializes_every_guard(tmp_path):
    code = """
        import torch
        layer = torch.nn.Linear(4, 4).requires_grad_(False)
        def step(x):
            return torch.nn.functional.scaled_dot_product_attention(layer(x), x, x)
        torch.compile(step, backend="eager")(torch.randn(1, 1, 2, 4))
    """
    passes_quietly(code, TORCH_CACHING_PRECOMPILE=1, TORCHINDUCTOR_CACHE_DIR=tmp_path)


@needs("torch", ">=2.4")
def test_modes_and_tracers_see_only_the_programs_calls():
    from torch.fx.experimental.proxy_tensor import make_fx

    x, bias, layer, seen = torch.randn(1, 2, 8, 16).bfloat16(), torch.randn(8, 8), nn.Linear(16, 16).bfloat16(), []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    def operators(function, *arguments):
        seen.clear()
        with Operators():
            function(*arguments)
        return [*seen, *(node.target for node in make_fx(lambda *a: function(*a))(*arguments).graph.nodes)]

    with Functions():
        attend(layer(x), x, x, bias)
    assert seen == [F.linear, attend]
    short = x.double()[:, :, :2]  # Too few keys for the float32 mask to be misread.
    for arguments in (x, x, x, bias), (short, short, short, bias[:2, :2]):
        assert operators(attend, *arguments) == operators(inspect.unwrap(attend), *arguments)


@needs("torch", ">=2.4")
def test_vmap_over_attention():
    x, bias, keep = torch.randn(3, 1, 2, 64, 8), torch.randn(64, 64), torch.ones(64, 64, dtype=torch.bool).tril()

    def results(function):
        batched = torch.func.vmap(lambda q: function(q, q, q, bias))(x.bfloat16())
        return batched, torch.func.vmap(torch.func.grad(lambda q: function(q, q, q, attn_mask=keep).sum()))(x)

    torch.testing.assert_close(results(attend), results(inspect.unwrap(attend)), rtol=0, atol=0)


@pytest.mark.slow
@needs("torch", ">=2.4")
def test_a_kernel_that_a_library_registers_for_attention_gets_the_callers_mask():
    passes_quietly("""
        import torch
        library, masks = torch.library.Library("aten", "IMPL"), []
        def kernel(query, key, value, attn_mask=None, *args, **kwargs):
            masks.append(attn_mask.dtype)
            return query.clone()
        for key in "CPU", "AutogradCPU":
            library.impl("scaled_dot_product_attention", kernel, key)
        x = torch.ones(1, 1, 32, 8).double()
        torch.nn.functional.scaled_dot_product_attention(x, x, x, torch.zeros(32, 32))
        assert masks == [torch.float32]
    """)


@pytest.mark.slow
@needs("torch", ">=2.4")
def test_a_private_name_that_has_gone_costs_one_warning():
    code = """
        import torch
        del torch._C._dispatch_has_kernel_for_dispatch_key
        x, mask = torch.ones(1, 1, 32, 8).double(), torch.zeros(32, 32)
        for _ in range(2):
            got = torch.nn.functional.scaled_dot_product_attention(x, x, x, mask)
            assert torch.equal(got, torch.ops.aten.scaled_dot_product_attention(x, x, x, mask))
    """
    assert passes(run_code(code)).stderr.count("dtype-autofix:") == 1


@pytest.mark.slow
def test_no_call_keeps_the_programs_memory_alive(tmp_path):
    assert "failed" not in run_script(HERE / "script_unnoticed.py", DTYPE_AUTOFIX_LOG=tmp_path).stderr


@pytest.mark.slow
@needs("torch", ">=2.4")
def test_attention_on_fake_tensors_of_a_gpu_that_may_not_be_there():
    passes_quietly("""
        import torch
        with torch._subclasses.FakeTensorMode():
            query = torch.empty(1, 2, 8, 16, device="cuda", dtype=torch.bfloat16)
            bias = torch.empty(8, 8, device="cuda")
            assert torch.nn.functional.scaled_dot_product_attention(query, query, query, bias).shape == query.shape
    """)


@pytest.mark.parametrize("base", [object, torch.Tensor])
def test_a_tensor_like_that_has_a_builtin_as_an_attribute(base):
    class Labelled(base):
        product, linear = torch.matmul, F.linear

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func, len(args)

    instance, x = Labelled(), torch.ones(2, 2)
    assert torch.matmul(instance, x) == instance.product(x, instance) == (torch.matmul, 2)
    assert F.linear(instance, x, None) == instance.linear(x, instance, None) == (F.linear, 3)
    assert torch.equal(instance.product(x, x), instance.linear(x, x, None))


class Pooling(enum.Enum):
    MEAN, SUM, LINEAR = torch.mean, torch.sum, F.linear


def test_an_enum_of_torchs_functions_keeps_its_members():
    assert [each.name for each in Pooling] == ["MEAN", "SUM", "LINEAR"] and Pooling(torch.mean) is Pooling.MEAN
    assert pickle.loads(pickle.dumps(Pooling.MEAN)) is Pooling.MEAN and Pooling.MEAN.value(torch.ones(2)) == 1
    assert inspect.isbuiltin(torch.mean) and repr(torch.mean).startswith("<built-in method mean")


def test_yaml_writes_a_function_of_torch_as_its_name():
    yaml = pytest.importorskip("yaml")
    assert yaml.dump([torch.mean]) == "- !!python/name:torch.mean ''\n"
    assert yaml.full_load(yaml.dump([torch.mean, F.linear])) == [torch.mean, F.linear]


def test_a_function_of_torch_has_no_type_hints():
    assert typing.get_type_hints(torch.mean) == typing.get_type_hints(functools.wraps(torch.mean)(lambda: 0)) == {}


def test_a_deep_copy_of_a_tensors_method_stays_bound_to_it():
    state, layer = torch.ones(2), nn.Linear(2, 2)
    reset, forward = copy.deepcopy([state.fill_, layer.forward])
    reset(0)
    assert state.tolist() == [0, 0] and forward.__self__ is not layer


def test_a_subclass_in_a_named_tuple_is_told_of_the_wrapper():
    class Telling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func

    pair = collections.namedtuple("Pair", "first second")(*[torch.ones(1).as_subclass(Telling)] * 2)
    assert torch.cat(pair) is torch.cat and torch.stack(pair, 0) is torch.stack


def test_a_float32_optimizer_is_handed_its_own_closure():
    class Keeping(torch.optim.SGD):
        def step(self, closure):
            return closure

    assert Keeping([torch.ones(1, requires_grad=True)], lr=1).step(print) is print


@needs("torch", ">=2.4")
def test_a_float16_step_on_fake_tensors():
    with torch._subclasses.FakeTensorMode():
        weight = torch.ones(2, dtype=torch.float16, requires_grad=True)
        weight.grad = torch.ones_like(weight)
        torch.optim.RMSprop([weight]).step()
    assert weight.dtype is torch.float16


def test_a_list_that_has_a_builtin_as_an_attribute():
    class Rows(list):
        join = torch.cat

    rows = Rows([torch.ones(1), torch.ones(2)])
    assert len(torch.cat(rows)) == len(rows.join(rows)) == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_an_optimizer_that_cannot_be_hashed(dtype):
    class Comparable(torch.optim.Adagrad):
        __hash__ = None

    weight = torch.ones(2, dtype=dtype, requires_grad=True)
    weight.grad, optimizer = torch.ones_like(weight), Comparable([weight], lr=0.5)
    if dtype is not torch.float16 or has("torch", ">=2.3"):
        optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert weight.dtype is dtype


@needs("torch", ">=2.3")
@pytest.mark.parametrize("through_hooks", [False, True])
def test_an_optimizer_that_swaps_in_master_weights_of_its_own(through_hooks):
    weight, master = torch.ones(2, dtype=torch.float16, requires_grad=True), torch.ones(2)

    def swap_in(*_):
        gradient, weight.grad, weight.data = weight.grad, None, master
        weight.grad = gradient.float()

    def swap_out(*_):
        weight.grad, weight.data = None, master.half()

    class WithMasters(torch.optim.AdamW):
        def step(self):
            swap_in(), super().step(), swap_out()

    optimizer = (torch.optim.AdamW if through_hooks else WithMasters)([weight], lr=0.1)
    if through_hooks:
        optimizer.register_step_pre_hook(swap_in), optimizer.register_step_post_hook(swap_out)
    weight.grad = torch.full_like(weight, 1e-4)
    optimizer.step()
    assert weight.dtype is torch.float16 and torch.allclose(master, torch.tensor(0.899), atol=1e-4)


class TestProgramsThatCastForThemselves:
    X = torch.linspace(-1, 1, 16).view(2, 8)

    def test_a_mode(self):
        class Widen(TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                return func(*([arg.float() for arg in args] if func is F.linear else args), **(kwargs or {}))

        layer = nn.Linear(8, 8).bfloat16()
        with Widen():
            got = layer(self.X)
        assert torch.equal(got, layer.float()(self.X))

    def test_a_replaced_function(self, monkeypatch):
        stock = F.layer_norm
        monkeypatch.setattr(F, "layer_norm", lambda x, shape, *rest: stock(x, shape))
        assert torch.equal(nn.LayerNorm(8).bfloat16()(self.X), stock(self.X, (8,)))

    def test_a_weight_that_is_cast_as_it_is_read(self):
        class Narrow(nn.Linear):
            def __getattr__(self, name):
                value = super().__getattr__(name)
                return value.bfloat16() if name == "weight" else value

        assert Narrow(8, 8, bias=False)(self.X.bfloat16()).dtype is torch.bfloat16

    @pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=needs("torch", ">=2.4"))])
    def test_an_overridden_layer(self, is_compiled):
        class Widening(nn.Conv1d):
            def _conv_forward(self, input, weight, bias):
                return super()._conv_forward(input, weight.to(input.dtype), bias.to(input.dtype))

        layer = Widening(2, 2, 1).bfloat16()
        got = compiled_graphs(layer, self.X)[0] if is_compiled else layer(self.X)
        assert torch.equal(got, layer.float()(self.X))


def test_a_wrong_shape_is_not_called_repaired():
    with stands(RuntimeError) as caught:
        nn.Linear(3, 3)(torch.ones(2, 5).double())
    assert "shapes cannot be multiplied" in str(caught.value) + "".join(getattr(caught.value, "__notes__", ()))


def test_a_validation_loss_on_float64_targets_keeps_its_dtype():
    loss = F.mse_loss(nn.Linear(2, 1)(torch.ones(3, 2)), torch.rand(3, 1, dtype=torch.float64))
    assert loss.dtype is torch.float64
