"""Prints what modes and subclasses get to see of calls whose operands are empty, or are no operands to torch."""

import contextlib
import warnings

import torch


class Subclass(torch.Tensor):
    pass


class Recorder(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        print(func.__name__, func is getattr(torch, func.__name__, None), types)
        return func(*args, **(kwargs or {}))


warnings.simplefilter("ignore")
two = torch.tensor(2).as_subclass(Subclass)
CALLS = [
    lambda: torch.tensor([]),
    lambda: torch.tensor(data=()),
    lambda: torch.as_tensor([]),
    lambda: torch.zeros(()),
    lambda: torch.full([], 1.0),
    lambda: torch.cat([]),
    lambda: torch.meshgrid([]),
    lambda: torch.frombuffer(bytearray(4), dtype=torch.float16),
    lambda: torch.tensor([two], dtype=torch.float16),
    lambda: torch.as_tensor([two], dtype=torch.float16),
    lambda: torch.full((2,), two),
    lambda: torch.zeros([two]),
    lambda: torch.gather(torch.ones(1, 1, 1), two, torch.zeros(1, 1, 1).long()),
]
for context in contextlib.nullcontext, Recorder, lambda: torch.device("meta"):
    for call in CALLS:
        try:
            with context():
                result = call()
            print(type(result).__name__, result.device)
        except Exception as error:
            print(repr(error))
