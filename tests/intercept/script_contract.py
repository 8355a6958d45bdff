"""Does to each wrapped builtin what programs do to functions, and prints what it saw as JSON.

With `collect FILE` it finds one healthy call of each builtin among torch's own samples. With `use FILE` it makes those
calls, and has to print the same with the package off and on.
"""

import contextlib
import copy
import importlib
import json
import operator
import pickle
import sys
import warnings
from pathlib import Path

import torch
import torch._dynamo
from more_samples import make_calls_that_torchs_samples_lack
from observing import compiled, digest
from torch.utils._pytree import tree_flatten, tree_map


def run_torchs_samples():
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    for info in op_db:
        variants = filter(None, (info.op, info.method_variant, info.inplace_variant))
        with contextlib.suppress(Exception):
            for variant, sample in ((each, next(iter(info.sample_inputs("cpu", torch.float32)))) for each in variants):
                with contextlib.suppress(Exception):
                    variant(sample.input, *sample.args, **sample.kwargs)
    for info in module_db:
        with contextlib.suppress(Exception):
            sample = info.module_inputs_func(info, "cpu", torch.float32, False, False)[0]
            layer = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).float()
            layer(*sample.forward_input.args, **sample.forward_input.kwargs)


def collect(file):
    from dtype_autofix.intercept import calls, targets

    samples = {}

    def watch(target):
        home, name = target.places[0]
        path = f"Tensor.{name}" if home is torch.Tensor else f"{home.__name__}.{name}".removeprefix("torch.")
        samples[path] = None

        def keep(call):
            samples[path] = samples[path] or tree_map(detached, (call.args, call.kwargs))

        target.set_rules([*target.rules, calls.Rule(calls.AFTER, keep, patch="the collector")])

    for target in list(targets.by_wrapper.values()):
        if target.is_a_builtin:
            watch(target)
    make_calls_that_torchs_samples_lack()
    run_torchs_samples()
    for path in [path for path, sample in samples.items() if not sample]:
        for arguments in [sample for other, sample in samples.items() if sample and stem(other) == stem(path)]:
            with contextlib.suppress(Exception):  # Another spelling of the operator may take the same arguments.
                args, kwargs = copy.deepcopy(arguments)
                operator.attrgetter(path)(torch)(*args, **kwargs)
    assert all(samples.values()), f"no sample calls {[path for path, sample in samples.items() if not sample]}"
    file.write_bytes(pickle.dumps(samples))


def stem(path):
    return path.rpartition(".")[2].removeprefix("linalg_").strip("_")


def detached(value):
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


class Name(str):
    __repr__ = str.__str__


def as_source(number, path, sample):
    """A function that takes the sample's tensors and makes its call, as TorchScript needs it."""
    names = []

    def named(value):
        if isinstance(value, torch.Tensor):
            names.append(Name(f"x{len(names)}"))
            return names[-1]
        return value

    args, kwargs = tree_map(named, sample)
    callee = f"{args[0]}.{path.partition('.')[2]}" if path.startswith("Tensor.") else f"torch.{path}"
    arguments = [*map(repr, args[path.startswith("Tensor.") :]), *(f"{key}={value!r}" for key, value in kwargs.items())]
    cleared = ".zero_()" if "empty" in path else ""
    return f"def call_{number}({', '.join(names)}):\n    return {callee}({', '.join(arguments)}){cleared}\n"


def seen_by_a_mode(function, call, tensors):
    seen = []

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append((func.__name__, func is function, len(types), len(args), sorted(kwargs or {})))
            return func(*args, **(kwargs or {}))

    with Mode():
        return call(*tensors), seen


def seen_by_a_subclass(function, call, tensors):
    seen = []

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append((func.__name__, func is function, len(types)))
            return super().__torch_function__(func, types, args, kwargs)

    result = call(*tensors[:-1], *(tensor.as_subclass(Subclass) for tensor in tensors[-1:]))
    return list(seen), type(result).__name__, result


def seen_by_the_dispatcher(function, call, tensors):
    from torch.utils._python_dispatch import TorchDispatchMode

    seen = []

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    with Mode():
        return call(*tensors), seen


class Bare(torch.Tensor):
    pass


def compiled_on_a_subclass(function, call, tensors):
    results, graphs = compiled(call, *(tensor.as_subclass(Bare) for tensor in tensors))
    return type(results[0]).__name__, results, graphs


USES = {
    "eager": lambda function, call, tensors: call(*tensors),
    "copy": lambda function, call, tensors: (copy.copy(function) is function, copy.deepcopy(function) is function),
    "pickle": lambda function, call, tensors: pickle.loads(pickle.dumps(function)) is function,
    "script": lambda function, call, tensors: (torch.jit.script(call).code, torch.jit.script(call)(*tensors)),
    "compile": lambda function, call, tensors: compiled(call, *tensors, fullgraph=True),
    "compile itself": lambda function, call, tensors: compiled(function, *call.sample[0], **call.sample[1]),
    "compile unbound": lambda function, call, tensors: compiled(lambda: function(*call.sample[0], **call.sample[1])),
    "compile subclass": compiled_on_a_subclass,
    "mode": seen_by_a_mode,
    "subclass": seen_by_a_subclass,
    "dispatch mode": seen_by_the_dispatcher,
}


def use(file):
    samples, results = pickle.loads(file.read_bytes()), {}
    sources = [as_source(number, *entry) for number, entry in enumerate(samples.items())]
    file.with_name("sample_calls.py").write_text(
        "\n".join(
            [
                "import torch",
                "from torch import device",
                "from math import inf",
                "from numpy import array, float32",
                *sources,
            ]
        )
    )
    sys.path.insert(0, str(file.parent))
    module = importlib.import_module("sample_calls")
    for number, (path, sample) in enumerate(samples.items()):
        function, call = operator.attrgetter(path)(torch), getattr(module, f"call_{number}")
        for name, each_use in USES.items():
            # These are slow, and alike for all wrappers of one kind.
            if name.startswith("compile ") and (number % 16 or "empty" in path):
                continue
            torch.manual_seed(0)
            call.sample = pickle.loads(pickle.dumps(sample))  # A CSR tensor cannot be deep-copied.
            tensors = [leaf for leaf in tree_flatten(call.sample)[0] if isinstance(leaf, torch.Tensor)]
            try:
                results[f"{path}: {name}"] = digest((each_use(function, call, tensors), tensors))
            except Exception:
                results[f"{path}: {name}"] = "raises"
    print(json.dumps(results, default=str))


warnings.simplefilter("ignore")
{"collect": collect, "use": use}[sys.argv[1]](Path(sys.argv[2]))
