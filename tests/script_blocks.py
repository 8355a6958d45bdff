"""Runs blocks that train, compile and script, and checks that every function, hook and mode is then as it was."""

import copy
import os
import sys
import threading

import torch
import torch._dynamo
from torch import nn

import dtype_autofix

IS_ON = os.environ["DTYPE_AUTOFIX"] == "on"


def everything():
    modules = [module for name, module in sys.modules.items() if name.split(".")[0] in ("torch", "threading")]
    owners = [*modules, torch.Tensor, nn.Module, torch.optim.Optimizer, torch.amp.GradScaler, threading.Thread]
    owners += [torch._dynamo.eval_frame.OptimizeContext, torch._dynamo.eval_frame.OptimizedModule]
    functions = {
        (getattr(owner, "__name__", ""), name): id(value)
        for owner in owners
        for name, value in list(vars(owner).items())
        if isinstance(value, (type(len), type(everything), property)) or name in ("types", "inspect")
    }
    hooks = nn.modules.module._global_forward_hooks, sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
    modes = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    return {**functions, "others": (*map(len, hooks), modes, sys.meta_path[:], dict(copy._deepcopy_dispatch))}


def scaled(x):
    return x * torch.tensor(2.0)


def program():
    model = nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    graphs = []
    torch._dynamo.reset()
    torch.compile(scaled, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(torch.ones(2))
    with torch.device("meta"):
        devices = torch.tensor([1.0]).device, torch.as_tensor([1]).device
    return [len(each.graph.nodes) for each in graphs], torch.jit.script(Scaled())(torch.ones(2)).tolist(), devices


class Scaled(nn.Module):
    def forward(self, x):
        return x * torch.tensor(2.0)


def is_repaired():
    return error_of(nn.Linear(2, 2), torch.ones(2).double()) is None


def error_of(function, *args):
    errors = []
    threading.excepthook = errors.append
    (thread := threading.Thread(target=function, args=args)).start()
    thread.join()
    threading.excepthook = threading.__excepthook__
    return errors[0].exc_value if errors else None


expected = program()
assert is_repaired() == IS_ON
before = everything()
for precision in False, True, True:
    with dtype_autofix.diagnose(precision=precision) as report:
        assert program() == expected and is_repaired() == IS_ON
        torch.tensor([1e5], dtype=torch.float16)
    assert report.findings[0].kind == "overflow" and len(report.repairs) == IS_ON, report
    after = everything()
    assert not (changed := [name for name in before if before[name] != after.get(name)]), changed
    assert not [name for name in after if name not in before and name[0] in ("Tensor", "OptimizeContext", "torch._VF")]
    assert program() == expected
