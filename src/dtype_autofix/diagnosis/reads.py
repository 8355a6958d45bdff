"""Reads all the numbers that the checks of one operator need, with one wait for the device.

A check that needs numbers is a generator. It yields a list of small tensors, and gets their values back:

    [total] = yield [output.sum()]

The tensors are floats or bools. One without dimensions comes back as a number, and a flat one as a list.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch import Tensor

Reader = Generator[list[Tensor], list[Any], None]
_to_python = Tensor.__base__.tolist
"""Without the hook that `--precision` has on that method."""


def run_together(readers: list[Reader], on_error: Callable[[Exception], None]) -> None:
    """Run each reader up to its `yield`, read what they all ask for, and go on. One that fails stops no other."""
    if len(readers) == 1:
        return _finish(readers[0], None, on_error)
    answered: list[tuple[Reader, Any]] = [(reader, None) for reader in readers]
    while answered:
        asked = []
        for reader, answer in answered:
            try:
                asked.append((reader, reader.send(answer)))
            except StopIteration:
                pass
            except Exception as error:
                on_error(error)
        try:
            values = iter(read([tensor for _, tensors in asked for tensor in tensors]))
        except Exception:
            for reader, tensors in asked:
                _finish(reader, tensors, on_error)
            break
        answered = [(reader, list(itertools.islice(values, len(tensors)))) for reader, tensors in asked]
    return None


def _finish(reader: Reader, asked: list[Tensor] | None, on_error: Callable[[Exception], None]) -> None:
    """Run one reader to its end, from its start or from what it has asked for."""
    try:
        asked = next(reader) if asked is None else asked
        while True:
            asked = reader.send(read(asked))
    except StopIteration:
        pass
    except Exception as error:
        on_error(error)


def read(tensors: list[Tensor]) -> list[Any]:
    if len(tensors) == 1:
        return [_to_python(tensors[0])]
    if all(map(is_on_the_host, tensors)):
        return list(map(_to_python, tensors))
    by_device = defaultdict(list)
    for tensor in tensors:
        by_device[tensor.device].append(tensor if tensor.dim() else tensor[None])
    values = {device: iter(_to_python(torch.cat(parts))) for device, parts in by_device.items()}
    return [
        list(itertools.islice(values[each.device], len(each))) if each.dim() else next(values[each.device])
        for each in tensors
    ]


def is_on_the_host(tensor: Tensor) -> bool:
    return tensor.is_cpu
