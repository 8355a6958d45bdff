"""Rules load when they are first needed. Each program has a process of its own, since only the first use counts."""

import importlib
import json

import pytest
import torch

from dtype_autofix.intercept import late, targets
from helpers import passes, run_code

REPAIR = "assert torch.nn.Linear(2, 2)(torch.ones(2).double()).dtype is torch.float32"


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
    names = {each.args for each in functions if getattr(each, "func", None) is late._ask}
    assert len(names) > 20 and all(callable(getattr(importlib.import_module(module), name)) for module, name in names)


def test_a_fork_waits_for_a_rule_that_another_thread_is_loading():
    code = f"""
        import faulthandler, os, sys, threading, time, torch
        is_loading = threading.Event()
        def hold_up(event, arguments):
            if event == "exec" and "torch_layer_input/fix" in getattr(arguments[0], "co_filename", ""):
                is_loading.set(), time.sleep(1)
        def repair(): {REPAIR}
        sys.addaudithook(hold_up)
        threading.Thread(target=repair).start()
        assert is_loading.wait(30)
        if not os.fork():
            faulthandler.dump_traceback_later(20, exit=True)
            repair(), os._exit(0)
        assert os.wait()[1] == 0
    """
    passes(run_code(code))


HARD_MOMENTS = {
    "a mocked torch": """
with unittest.mock.patch("torch.Tensor", type("Fake", (), {})):
    refuse()
""",
    "the end of the process": """
class Last:
    def __del__(self, refuse=refuse): refuse()
last = Last()
""",
    "a deep stack": """
def descend(depth): return descend(depth - 1) if depth else refuse()
descend(sys.getrecursionlimit() - 20)
""",
}


@pytest.mark.parametrize("moment", HARD_MOMENTS)
def test_a_rule_that_cannot_be_loaded_yet_is_silent_and_works_later(moment):
    code = f"""
import os, sys, unittest.mock
sys.modules["dill"] = None  # It would keep this module until torch itself has been torn down.
import torch
def refuse(mm=torch.mm, x=torch.ones(2, 3), write=os.write):
    try: mm(x, x)
    except RuntimeError: write(1, b"refused")
{HARD_MOMENTS[moment]}
{REPAIR}
"""
    done = passes(run_code(code))
    assert done.stdout == "refused" and done.stderr.count("dtype-autofix:") == done.stderr.count("repaired") == 1


def test_optimizers_are_watched_from_the_import_of_torch():
    """Later, a program's own hook would come first, and a reference that it has kept would bypass the wrapper."""
    code = """
        import torch
        from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
        assert len(_global_optimizer_pre_hooks) == len(_global_optimizer_post_hooks) == 1
        for method in torch.optim.Optimizer.load_state_dict, torch.cuda.amp.GradScaler.unscale_:
            assert "dtype_autofix" in method.__code__.co_filename
    """
    passes(run_code(code))
