"""A finding names the user's line, the library's line, and the layer's path in its model."""

import concurrent.futures

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from helpers import needs
from support.findings import diagnosed, found_in, marked_in

LIBRARY = "/site-packages/scaling/layers.py"


class Overflowing(nn.Module):
    def forward(self, x):
        return x * 300


def large():
    return torch.full((4,), 300.0).half()


def test_a_finding_has_the_innermost_line_outside_torch():
    library = {"__name__": "scaling"}
    exec(compile("def outer(x): return inner(x)\ndef inner(x): return x * 300", LIBRARY, "exec"), library)

    def program():
        library["outer"](large())  # overflow
        large() * 300  # overflow

    inside, own = (report := diagnosed(program)).findings
    assert found_in(report) == marked_in(program)
    assert (inside.library_file, inside.library_line) == (LIBRARY, 2) and f"{LIBRARY}:2" in inside.message
    assert (own.library_file, own.library_line) == (None, None)
    assert ".float()" in own.fix_by_hand and ".float()" not in inside.fix_by_hand


def test_a_layer_has_its_full_path_also_where_only_a_part_of_the_model_is_called():
    model = nn.ModuleDict({"encoder": nn.Sequential(nn.Identity(), Overflowing())})
    assert diagnosed(lambda: model["encoder"](large())).findings[0].layer == "encoder.1"


def test_a_path_has_its_models_name_only_where_two_models_share_it():
    actor, critic = nn.Sequential(Overflowing()), nn.Sequential(Overflowing())
    assert [each.layer for each in diagnosed(lambda: actor(large())).findings] == ["0"]
    report = diagnosed(lambda: (actor(large()), critic(large())))
    assert [each.layer for each in report.findings] == ["actor.0", "critic.0"]


def test_a_layer_without_a_hash_among_the_variables_costs_no_finding():
    odd = type("Odd", (nn.Module,), {"__hash__": None, "modules": []})()
    model = nn.Sequential(Overflowing(), odd)
    assert diagnosed(lambda: model[0](large())).findings[0].layer == "0"


@needs("torch", ">=2.3")
def test_under_autocast_the_advice_is_to_turn_it_off(device):
    def program():
        with torch.autocast(device, torch.float16):
            (x := torch.full((4, 4), 300.0, device=device)) @ x

    (finding,) = diagnosed(program).findings
    assert "enabled=False" in finding.fix_by_hand and ".float()" not in finding.fix_by_hand


@needs("torch", ">=2.3")
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoints_backward_keeps_its_line_on_another_thread(is_reentrant, device):
    """On a GPU that thread is autograd's. On the CPU one of our own stands in for it."""

    def block(x):
        return x * 1000 + 1  # overflow

    def program():
        x = torch.full((8,), 1e-3, dtype=torch.float16, device=device, requires_grad=True)
        for _ in range(20):
            x = x.relu()
        loss = (checkpoint(block, x, use_reentrant=is_reentrant).float() * 100).sum()
        if device != "cpu":
            return loss.backward()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.autograd.backward, loss).result()

    assert found_in(diagnosed(program)) == marked_in(block)
