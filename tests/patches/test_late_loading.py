"""Rules load when they are first needed. Each program has a process of its own, since only the first use counts."""

import importlib
import json

import pytest
import torch

from dtype_autofix.intercept import rules, targets
from helpers import passes, run_code, run_in_forks

LOST_UPDATES = """
for _ in range(10):
    optimizer.param_groups[0]["params"][0].grad = torch.ones(64).bfloat16()
    optimizer.step()
"""
NEW_OPTIMIZER = "torch.optim.Adam([torch.ones(64).bfloat16().requires_grad_()], lr=1e-5)"


def test_a_healthy_program_loads_no_rule():
    code = """
        import json, sys, torch
        logits = torch.nn.Linear(4, 4)(torch.ones(2, 4)) @ torch.eye(4)
        torch.nn.functional.cross_entropy(logits, torch.tensor([0, 1])).backward()
        print(json.dumps(list(sys.modules)))
    """
    loaded = json.loads(passes(run_code(code)).stdout)
    assert "dtype_autofix.intercept.builtins" in loaded and not {"wrapt", "packaging.specifiers"} & set(loaded)
    rule_modules = {name for name in loaded if name.startswith("dtype_autofix.patches.torch") and name.endswith(".fix")}
    # Before torch 2.2, one of these rules has to see healthy calls of dropout.
    assert rule_modules <= {"dtype_autofix.patches.torch_half_kernels.fix"}
    assert bool(rule_modules) == (torch.__version__ < "2.2")


def test_every_deferred_function_exists():
    functions = [each for target in targets.by_wrapper.values() for rule in target.rules for each in rule[3:6]]
    names = {each.args for each in functions if getattr(each, "func", None) is rules._ask}
    assert len(names) > 20 and all(callable(getattr(importlib.import_module(module), name)) for module, name in names)


def test_the_first_optimizer_is_watched_wherever_it_comes_from(tmp_path):
    passes(run_code(f"import torch, pickle; pickle.dump({NEW_OPTIMIZER}, open('saved', 'wb'))", cwd=tmp_path))
    sources = {
        "made": f"optimizer = {NEW_OPTIMIZER}",
        "unpickled": f"optimizer = pickle.load(open({str(tmp_path / 'saved')!r}, 'rb'))",
        "threads": f"optimizer, *_ = futures.ThreadPoolExecutor(4).map(lambda _: {NEW_OPTIMIZER}, range(4))",
    }
    for name, source in sources.items():
        (tmp_path / name).write_text(f"import pickle, torch\nfrom concurrent import futures\n{source}{LOST_UPDATES}")
    for name, done in zip(sources, run_in_forks([tmp_path / name for name in sources])):
        assert done.stderr.count("dtype-autofix:") == done.stderr.count("torch_bf16_lost_updates at") == 1, name


def test_an_optimizer_that_is_older_than_the_hook_is_watched():
    code = f"import os, torch, dtype_autofix\noptimizer = {NEW_OPTIMIZER}\n"
    code += f"del os.environ['DTYPE_AUTOFIX']; dtype_autofix.install(){LOST_UPDATES}"
    assert "torch_bf16_lost_updates at" in passes(run_code(code, DTYPE_AUTOFIX="off")).stderr


@pytest.mark.parametrize(("disabled", "state"), [("", "applied"), ("torch_grad_scaler", "off")])
def test_the_wait_for_an_optimizer_shows_in_no_status_and_leaves_nothing(disabled, state):
    code = f"""
        import torch, dtype_autofix
        assert dtype_autofix.status()["patches"]["torch_grad_scaler"]["state"] == {state!r}
        {NEW_OPTIMIZER}
        assert dtype_autofix.status()["patches"]["torch_grad_scaler"]["state"] == {state!r}
        assert not hasattr(torch.optim.Optimizer._patch_step_function, "__wrapped__")
    """
    passes(run_code(code, DTYPE_AUTOFIX_DISABLE=disabled))
