"""Every wrapper is put in place through wrapt as its library's import ends, and no function changes after that."""

import json

import pytest

from helpers import needs, passes, run_code

pytestmark = pytest.mark.slow
REPAIR = "assert torch.nn.Linear(2, 2)(torch.ones(2).double()).dtype is torch.float32"


def test_every_wrapper_is_applied_through_wrapt():
    code = """
        import wrapt
        applied, apply_patch = set(), wrapt.apply_patch
        wrapt.apply_patch = lambda *given: (applied.add((id(given[0]), given[1])), apply_patch(*given))
        import torch
        from dtype_autofix.intercept import targets
        places = [place for target in targets.by_wrapper.values() for place in target.places]
        assert len(places) > 300 and (id(torch), "matmul") in applied
        assert all((id(owner), name) in applied for owner, name in places if type(owner) is not dict)
    """
    passes(run_code(code, DTYPE_AUTOFIX="all"))


def test_a_healthy_program_reads_no_source():
    code = """
        import json, sys, torch
        logits = torch.nn.Linear(4, 4)(torch.ones(2, 4)) @ torch.eye(4)
        torch.nn.functional.cross_entropy(logits, torch.tensor([0, 1])).backward()
        print(json.dumps(list(sys.modules)))
    """
    assert "executing" not in json.loads(passes(run_code(code)).stdout)


@needs("torch", ">=2.3")
@pytest.mark.parametrize("disabled", ["", "torch_matmul torch_layer_input"])
def test_no_repair_puts_a_wrapper_in_place(disabled):
    code = """
        import os, traceback, torch, torch._dynamo
        from transformers import LlamaConfig
        from dtype_autofix.intercept import targets
        wrappers = set(targets.by_wrapper)
        torch.nn.Embedding(4, 2)(torch.tensor([1], dtype=torch.uint16))
        LlamaConfig.from_dict({"dtype": "float32"})
        torch.manual_seed(0)
        for dtype in torch.float32, torch.bfloat16, torch.float16:
            layer = torch.nn.Linear(2, 2).to(dtype)
            optimizer = torch.optim.Adam(layer.parameters(), lr=0.1)  # A smaller step may leave no cast stale.
            with torch.autocast("cpu", torch.bfloat16):
                for _ in range(2):
                    (layer(torch.ones(2, dtype=dtype)).sum() * 1e-4).backward(), optimizer.step()
        if not os.fork():
            os._exit(set(targets.by_wrapper) != wrappers)
        assert os.wait()[1] == 0 and set(targets.by_wrapper) == wrappers
    """
    said = passes(
        run_code(code, DTYPE_AUTOFIX_ENABLE="torch_bf16_master_weights", DTYPE_AUTOFIX_DISABLE=disabled)
    ).stderr
    for patch in "narrow_ids", "autocast_cache", "bf16_master_weights", "fp16_master_weights":
        assert f"torch_{patch} at" in said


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
def test_a_refusal_at_a_hard_moment_is_silent_and_repairs_go_on(moment):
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
