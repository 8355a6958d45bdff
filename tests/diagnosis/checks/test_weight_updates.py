"""The update of one of torch's optimizers is checked as a whole, and backward only for NaN. Neither hides a fault."""

import pytest
import torch

from helpers import compiled_graphs, needs, stands
from support.findings import diagnosed, found_in, gaps_in, marked_in


def weight_with(gradient, dtype=torch.float32):
    weight = torch.ones(4, dtype=dtype, requires_grad=True)
    weight.grad = torch.full_like(weight, gradient)
    return weight


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}])
def test_a_nan_from_the_update_is_found_once_at_the_step(options):
    def program():
        optimizer = torch.optim.Adam([weight := weight_with(0.0)], eps=0, **options)
        optimizer.step()  # nan
        (weight * weight).sum().item()

    report = diagnosed(program)
    assert (
        found_in(report) == marked_in(program)
        and report.findings[0].message == "the update of adam made NaN in float32 weights, from finite gradients."
    )


def test_a_nan_from_backward_is_blamed_on_its_own_line_and_not_on_the_step():
    def program():
        weight = torch.zeros(4, requires_grad=True)
        roots = weight.sqrt()  # nan from 2.1
        (roots * 0).sum().backward()  # nan before 2.1
        torch.optim.SGD([weight], 0.1).step()

    assert found_in(diagnosed(program)) == marked_in(program)


def test_a_nan_in_bfloat16_state_is_not_said_to_be_in_float32_too():
    def train(dtype):
        optimizer = torch.optim.RMSprop([weight := torch.ones(64, dtype=dtype)], centered=True, alpha=0.9)
        weight.grad = torch.linspace(1, 2, 64).to(dtype)
        for _ in range(80):
            optimizer.step()

    (finding,) = diagnosed(train, torch.bfloat16).findings
    assert finding.caused_by_dtype is None and "keep the weights in float32" in finding.fix_by_hand
    assert not diagnosed(train, torch.float32).findings


def test_a_nan_that_came_with_the_gradients_is_not_the_steps():
    assert not diagnosed(torch.optim.SGD([weight_with(torch.nan)], 0.1).step).findings


@needs("torch", ">=2.3")
def test_float16_weights_are_checked_at_each_operator():
    (finding,) = diagnosed(torch.optim.SGD([weight_with(6e4, torch.float16)], 2.0).step).findings
    assert (finding.kind, finding.operator) == ("overflow", "add")


def test_the_watch_goes_on_after_an_update_that_has_failed():
    def program():
        optimizer = torch.optim.SGD([weight := weight_with(1.0)], 0.1, momentum=0.9)
        optimizer.state[weight]["momentum_buffer"] = torch.ones(3)
        with stands(RuntimeError, "size"):
            optimizer.step()
        torch.full((4,), 300.0).half() * 300  # overflow

    assert found_in(diagnosed(program)) == marked_in(program)


def test_state_and_gradients_that_the_update_has_written_are_not_taken_for_stale_shadows():
    def program():
        (weight := torch.rand(64).bfloat16().requires_grad_()).square().sum().backward()
        optimizer = torch.optim.SGD([weight], 0.1, momentum=0.9, nesterov=True, foreach=True)
        optimizer.state[weight]["momentum_buffer"] = momentum = torch.rand(64).bfloat16()
        optimizer.step()
        weight.tolist(), weight.grad.tolist(), momentum.tolist()

    assert not gaps_in(diagnosed(program, precision=True))


@needs("torch", ">=2.4")
def test_a_compiled_step_has_the_graphs_that_it_has_outside_a_block():
    def graphs_of_a_step():
        optimizer = torch.optim.AdamW([weight_with(1.0)])
        found.append([len(each.graph.nodes) for each in compiled_graphs(lambda: optimizer.step(), fullgraph=False)[1]])

    found = []
    graphs_of_a_step(), diagnosed(graphs_of_a_step), graphs_of_a_step()
    assert found[0] and found == [found[0]] * 3
