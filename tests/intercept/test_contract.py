"""What every wrapped target keeps, whichever patch wraps it. A new row in a patch's table is covered at once."""

import contextlib
import copy
import importlib
import inspect
import json
import os
import pickle
import re
from pathlib import Path

import pytest

from dtype_autofix.core import events, registry
from dtype_autofix.intercept import calls, rules, targets
from helpers import has, passes, run_code, run_script

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def wrapped():
    for name in sorted({name for patch in registry.patches().values() for name in patch.targets}):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    assert len(targets.by_wrapper) > 30
    return list(targets.by_wrapper.values())


@pytest.mark.slow
def test_builtins_are_pickled_scripted_compiled_and_overridden_as_without_the_package(tmp_path):
    run_script(HERE / "script_contract.py", "collect", samples := tmp_path / "samples", DTYPE_AUTOFIX="all")
    off, on = (run_script(HERE / "script_contract.py", "use", samples, DTYPE_AUTOFIX=mode) for mode in ("off", "all"))
    stock, ours = json.loads(off.stdout), json.loads(on.stdout)
    # Some of torch's builtins cannot be pickled or compiled, and their wrappers may be.
    worked = {use: result for use, result in stock.items() if result != "raises"}
    if has("torch", "<2.1"):  # A stated limit: there, torch.Tensor.mm(a, b) in place of a.mm(b) breaks the graph.
        worked = {use: result for use, result in worked.items() if not re.match(r"Tensor.*compile unbound", use)}
    # Dynamo makes no graph of some private builtins, and does of their wrappers. The values still have to agree.
    for use in filter(re.compile(r"_VF\..*: compile (itself|unbound|subclass)").match, worked):
        if not worked[use][0][-1]:
            ours[use][0][-1] = []
    assert {use: (result, ours[use]) for use, result in worked.items() if ours[use] != result} == {}
    assert all(use in worked for use in stock if use.endswith(("eager", "copy", ": mode")))
    assert "dtype-autofix:" not in on.stderr


def test_no_row_of_a_table_is_misspelt(wrapped):
    """At run time a row that the release lacks is passed over, so each such row has to be known here."""
    lacking_on = {"rms_norm": "<2.4"}
    assert rules.absent_targets == {path for path, releases in lacking_on.items() if has("torch", releases)}


@pytest.mark.parametrize("row", ["lrep", "linalg.sovle"])
def test_a_misspelt_row_is_noticed(row, monkeypatch):
    import torch

    monkeypatch.setattr(rules, "absent_targets", set())
    rules.on_refusal(torch, rules.spellings(torch, f"lerp {row}"), print)
    assert rules.absent_targets == {row}


def test_a_wrapper_has_its_targets_name_and_a_file_that_exists(wrapped):
    for target in wrapped:
        assert target.wrapper.__name__ == target.original.__name__
        function = target.wrapper.__call__ if inspect.isbuiltin(target.wrapper) else target.wrapper
        assert os.path.exists(inspect.getfile(function))
        assert copy.deepcopy(target.wrapper) is target.wrapper and target.original not in targets.by_wrapper


@pytest.mark.slow
def test_no_table_of_torchs_has_a_builtin_without_its_wrapper():
    code = """
        import sys, torch
        from dtype_autofix.intercept import targets
        wrappers = {id(target.original): target.wrapper for target in targets.by_wrapper.values()}
        for name, module in list(sys.modules.items()):
            members = list(vars(module).values()) if name.startswith("torch.") and "jit" not in name else []
            members += [value for each in members if issubclass(type(each), type) for value in vars(each).values()]
            for table in (list(map(id, each)) for each in members if type(each) in (list, tuple, set, frozenset, dict)):
                print(*(name for key in table if key in wrappers and id(wrappers[key]) not in table))
    """
    assert passes(run_code(code, DTYPE_AUTOFIX="all")).stdout.split() == []


def test_every_name_of_a_builtin_has_its_wrapper(wrapped):
    import torch

    originals = {id(target.original) for target in wrapped if inspect.isbuiltin(target.original)}
    public = torch, torch.functional, torch.nn.functional, torch.linalg, torch.fft, torch.special
    for module in *public, torch._C, *filter(inspect.ismodule, vars(torch._C).values()):
        assert [name for name, value in vars(module).items() if id(value) in originals] == [], module


def test_a_wrapped_function_is_pickled_by_its_name(wrapped):
    methods = [target for target in wrapped if inspect.isclass(target.places[0][0])]
    # DeepSpeed decorates some of its methods in a way that loses their names.
    functions = [getattr(*target.places[0]) for target in methods if "<locals>" not in target.original.__qualname__]
    for function in functions:
        assert pickle.loads(pickle.dumps(function)) == function
    assert functions


@pytest.mark.parametrize("stage", [calls.BEFORE, calls.ON_REFUSAL])
def test_a_rule_that_raises_leaves_the_calls_own_error_and_warns_once(wrapped, stage, notices, monkeypatch):
    monkeypatch.setattr(events, "_warnings_given", set())
    asked = set()
    for target in wrapped:
        own_rules, arguments = target.rules, {"no such argument": 1}
        try:
            target.original(**arguments)
        except Exception as error:
            stock = error
        else:  # It takes anything.
            continue
        target.set_rules([calls.Rule(stage, lambda call: asked.add(call.function) / 0, patch="the broken patch")])
        try:
            with pytest.raises(type(stock)) as ours:
                target.wrapper(**arguments)
        finally:
            target.set_rules(own_rules)
        assert target.original in asked
        assert str(ours.value) == str(stock) and ours.value.__context__ is None
    assert len(asked) > 30 and len(notices) == 1 and "the broken patch failed" in notices[0]
