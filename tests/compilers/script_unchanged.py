"""Does to patched layers, losses and operators what programs do, and prints what it saw as JSON.

Some of it fails on some releases of torch. That has to be the same with and without the package, too.
"""

import copy
import inspect
import io
import json
import pickle
import warnings

import torch
import torch.nn.functional as F
from observing import compiled, digest
from torch import nn
from torch.nn.utils import parametrizations
from transformers.pytorch_utils import Conv1D


class Child(nn.Linear):
    def forward(self, x):
        return super().forward(x) + 1


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.up = nn.Conv1d(4, 4, 1), nn.ConvTranspose1d(4, 4, 1)
        self.norms = nn.Sequential(nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.LayerNorm(8))
        self.linear, self.gpt2, self.loss = nn.Linear(8, 8), Conv1D(8, 8), nn.CrossEntropyLoss()

    def forward(self, x, labels):
        x = self.gpt2(self.linear(self.norms(self.up(self.conv(x)))))
        x = F.scaled_dot_product_attention(x, x, x, attn_mask=x[0, :, :4] > -9)
        x = torch.einsum("bij,bjk->bik", torch.matmul(x, x.transpose(1, 2)), x) @ x.transpose(1, 2)
        x = torch.where(x > 9, torch.full_like(x, 0.5), 1 - x).masked_fill(x < -9, -1e4)
        return self.loss(x[:, 0], labels) + F.mse_loss(x, x.detach() * 2) + torch.tensordot(x, x, 3)


class Holder(nn.Module):
    attend, multiply = F.scaled_dot_product_attention, torch.matmul

    def forward(self, x):
        return self.multiply(self.attend(x, x, x), x.mT)


class Keeper(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend, self.multiply = F.scaled_dot_product_attention, torch.matmul

    def forward(self, x):
        return self.multiply(self.attend(x, x, x), x.mT)


class Recorded(torch.Tensor):
    seen = ()

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        known = (F.linear, F.cross_entropy, F.scaled_dot_product_attention, torch.matmul, torch.einsum)
        cls.seen += ((func.__name__, any(func is each for each in known)),)
        return super().__torch_function__(func, types, args, kwargs)


def under_autocast(function):
    def run(*arguments):
        with torch.autocast("cpu", torch.bfloat16):
            return function(*arguments)

    return run


def partly_compiled(model, *arguments):
    skipped = torch.compiler.disable(lambda *inputs: model(*inputs) + F.mse_loss(inputs[0], inputs[0]), recursive=False)
    return compiled(lambda *inputs: skipped(*inputs) * 2, *arguments)


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return len(buffer.getvalue())


def with_subclass(model, x, labels):
    model(x.as_subclass(Recorded), labels)
    return Recorded.seen


def on_meta():
    with torch.device("meta"):
        return str(torch.full((1,), 1.0).device), str(nn.Linear(2, 2)(torch.ones(2)).device)


def compiled_optimizer(model, x, labels):
    model(x, labels).backward()
    optimizer = torch.optim.AdamW(model.parameters())
    return len(compiled(lambda: optimizer.step())[1]), list(model.parameters())


def exported(model, arguments, strict):
    program = torch.export.export(model, arguments, strict=strict)
    return [str(node.target) for node in program.graph.nodes], program.module()(*arguments)


def traced_names(model, *arguments):
    """The tracing exporter for ONNX names a model's inputs by these."""
    graph, _ = torch.jit._get_trace_graph(model, arguments)
    return [value.debugName() for node in graph.nodes() for value in node.inputs()]


def on_a_default_device(function, *arguments):
    with torch.device("cpu"):
        return function(*arguments)


def fx(model, *arguments):
    traced = torch.fx.symbolic_trace(model)
    return traced.code, traced(*arguments)


def per_sample_gradients(layer, x):
    return torch.func.vmap(torch.func.grad(lambda row: F.mse_loss(layer(row), row)))(x)


def shared_weights(layer, x):
    with torch.autocast("cpu", torch.bfloat16):
        return torch.autograd.grad(layer(layer(layer(x))).float().square().sum(), layer.weight)


def compiled_with_wrapper_subclass(x):
    from torch.testing._internal.two_tensor import TwoTensor

    layer = Child(8, 8)
    layer.weight = nn.Parameter(TwoTensor(layer.weight.data, layer.weight.data.clone()))

    def step(x):
        x = layer(layer(x))
        return F.mse_loss(F.scaled_dot_product_attention(x, x, x), x)

    (result, _), graphs = compiled(step, x, fullgraph=True)
    return result.a, graphs


FUNCTIONS = [F.scaled_dot_product_attention, F.cross_entropy, nn.Linear.forward, torch.einsum]
USES = {
    "shared weights under autocast": lambda m, x, y: shared_weights(m.linear, x),
    "eager": lambda m, x, y: (m(x, y), torch.autograd.grad(m(x, y), list(m.parameters()))),
    "autocast": lambda m, x, y: under_autocast(m)(x, y),
    "script": lambda m, x, y: torch.jit.script(m)(x, y),
    "script kept functions": lambda m, x, y: torch.jit.script(Keeper())(x),
    "script's code": lambda m, x, y: torch.jit.script(m.linear).code + torch.jit.script(F.cross_entropy).code,
    "script transformer": lambda m, x, y: torch.jit.script(nn.TransformerEncoderLayer(8, 2, 8, 0.0))(x),
    "trace": lambda m, x, y: torch.jit.trace(m.eval(), (x, y))(x, y),
    "traced names": lambda m, x, y: (traced_names(m.eval(), x, y), on_a_default_device(traced_names, m, x, y)),
    "fx": lambda m, x, y: fx(m, x, y),
    "fx of a layer": lambda m, x, y: (fx(m.linear, x), fx(m.conv, x), fx(nn.Sequential(Child(8, 8)), x)),
    "export": lambda m, x, y: exported(m, (x, y), False),
    "strict export": lambda m, x, y: exported(m, (x, y), True),
    "export of a layer": lambda m, x, y: (exported(m.linear, (x,), True), exported(m.linear, (x,), False)),
    "compile": lambda m, x, y: compiled(m, x, y, fullgraph=True),
    "compile dynamic": lambda m, x, y: compiled(m, x, y, dynamic=True),
    "compile autocast": lambda m, x, y: compiled(under_autocast(m), x, y, fullgraph=True),
    "compile a layer": lambda m, x, y: [compiled(layer, x) for layer in (m.linear, m.gpt2, m.conv, Child(8, 8))],
    "compile a loss": lambda m, x, y: (compiled(m.loss, x[:, 0], y), compiled(F.cross_entropy, x[:, 0], y)),
    "compile a mix": lambda m, x, y: compiled(nn.Sequential(nn.LayerNorm(8)), x.bfloat16(), fullgraph=True),
    "compile parametrized": lambda m, x, y: compiled(parametrizations.weight_norm(m.linear), x),
    "compile holder": lambda m, x, y: compiled(Holder(), x, fullgraph=True)[0],
    "compile subclass": lambda m, x, y: compiled_with_wrapper_subclass(x),
    "compile optimizer": compiled_optimizer,
    "partly compiled": partly_compiled,
    "partly compiled autocast": under_autocast(partly_compiled),
    "pickle": lambda m, x, y: (pickle.loads(pickle.dumps(m))(x, y), pickle.dumps(FUNCTIONS), saved(m)),
    "pickle operators": lambda m, x, y: pickle.loads(pickle.dumps([torch.matmul, torch.Tensor.masked_fill]))[0](
        x, x.mT
    ),
    "deepcopy": lambda m, x, y: copy.deepcopy(m)(x, y),
    "signatures": lambda m, x, y: [str(inspect.signature(f)) for f in (m.linear.forward, F.cross_entropy)],
    "class attribute": lambda m, x, y: Holder()(x),
    "subclass": with_subclass,
    "meta": lambda m, x, y: on_meta(),
    "spectral norm": lambda m, x, y: under_autocast(parametrizations.spectral_norm(m.linear))(x.bfloat16()),
    "lazy": lambda m, x, y: nn.LazyLinear(2).to(torch.float32)(x),
    "bags": lambda m, x, y: (compiled(bag := nn.EmbeddingBag(4, 2), y[None]), torch.jit.script(bag)(y[None])),
    "recurrent": lambda m, x, y: (compiled(lstm := nn.LSTM(8, 2), x), torch.jit.script(nn.Sequential(lstm))(x)),
    "multi-label": lambda m, x, y: (
        compiled(loss := nn.MultiLabelSoftMarginLoss(), x, x),
        torch.jit.script(loss)(x, x),
    ),
    "saved loss": lambda m, x, y: saved(F.huber_loss(m.linear(x), x.double())),
    "running statistics": lambda m, x, y: compiled(nn.InstanceNorm1d(4, track_running_stats=True), x.bfloat16()),
    "vmap": lambda m, x, y: per_sample_gradients(m.linear, x),
    "nested": lambda m, x, y: m.linear(torch.nested.nested_tensor(list(x))).unbind(),
    "quantized": lambda m, x, y: torch.ao.quantization.quantize_dynamic(nn.Sequential(m.linear))(x),
    "not a tensor": lambda m, x, y: m.linear([1.0]),
}

results = {}
for name, use in USES.items():
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            result = digest((use(Model(), torch.randn(2, 4, 8), torch.tensor([0, 3])), torch.rand(1)))
        except Exception as error:
            result = "raises" if name.startswith("compile") else f"raises {type(error).__name__}"
    results[name] = result
    results[f"{name}: warnings"] = sum(warning.category is UserWarning for warning in caught)
print(json.dumps(results))
