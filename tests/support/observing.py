"""Turns what a program did into JSON that can be compared with the package off and on."""

import hashlib

import numpy as np
import torch
import torch._dynamo

# Dynamo flushes the CPU's caches to time each graph's guards for its log, which takes longer than compiling these.
torch._dynamo.guards.profile_guard_manager = lambda *arguments: 0.0


def digest(value):
    if isinstance(value, (tuple, list)):
        return [digest(item) for item in value]
    if isinstance(value, torch.Tensor) and value.layout is not torch.strided:
        return digest(value.to_dense())
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return f"{value.dtype} {hashlib.sha1(repr(value.tolist()).encode()).hexdigest()}"
    return hashlib.sha1(value).hexdigest() if isinstance(value, bytes) else value


def compiled(function, *arguments, **options):
    graphs = []

    def backend(graph, inputs):
        graphs.append([getattr(node.target, "__name__", node.op) for node in graph.graph.nodes if "call" in node.op])
        return graph.forward

    torch._dynamo.reset()
    function = torch.compile(function, backend=backend, **options)
    return [function(*arguments) for _ in range(2)], graphs
