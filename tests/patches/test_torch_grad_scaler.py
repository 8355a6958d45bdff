import copy
import gc
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

from helpers import needs, run_script, stands, toy_llama

pytestmark = needs("torch", ">=2.3")
HERE = Path(__file__).parent
X = torch.linspace(-1, 1, 32).view(8, 4)


def build(dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1)).half().to(dtype)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-5, eps=1e-6)


def train(model, optimizer, steps, scaler=None):
    scaler = scaler or torch.amp.GradScaler("cpu", init_scale=64.0)
    for _ in range(steps):
        for half_batch in X.chunk(2):
            with torch.autocast("cpu", torch.float16):
                scaler.scale(model(half_batch).float().square().mean()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model[3].weight.detach()


def test_clipping_accumulation_and_batch_norm(notices):
    start = build(torch.float32)[0][3].weight.detach()
    got, want = (train(*build(dtype), steps=4) - start for dtype in (torch.float16, torch.float32))
    torch.testing.assert_close(got, want, rtol=0.01, atol=1e-7)
    assert want.abs().min() > 1e-5 and len(notices) == 1 and "KiB more" in notices[0]


def test_frozen_weights_stay_half():
    model, optimizer = build(torch.float16)
    model[0].requires_grad_(False)
    assert train(model, optimizer, 1).dtype is torch.float32 and model[0].weight.dtype is torch.float16


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("loads_in", [torch.float16, torch.float32])
def test_a_resume_goes_on_from_float32_weights_or_not_at_all(kind, loads_in):
    def job(dtype, saved=(), steps=2):
        model = build(dtype)[0]
        parts = model, kind(model.parameters(), lr=1e-5), torch.amp.GradScaler("cpu", init_scale=64.0)
        for part, state in zip(parts, saved):
            part.load_state_dict(state)
        parts[1].load_state_dict(parts[1].state_dict())  # As accelerate's `prepare` does.
        train(model, parts[1], steps, parts[2])
        return copy.deepcopy([part.state_dict() for part in parts])

    saved = job(torch.float16)
    if loads_in is torch.float32:
        torch.testing.assert_close(job(loads_in, saved)[0], job(torch.float16, steps=4)[0], rtol=0, atol=0)
    else:
        with stands(ValueError, "unscale FP16") as caught:
            job(loads_in, saved)
        assert "call model.float() before you load" in caught.notes


def test_a_float16_checkpoint_is_still_repaired():
    model, optimizer = build(torch.float16)
    optimizer.add_param_group({"params": [scalar := torch.ones((), dtype=torch.float16, requires_grad=True)]})
    (model(X.half()).float().sum() + scalar).backward()
    optimizer.step(), optimizer.zero_grad()
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert scalar.dtype is torch.float16 and train(model, optimizer, 1).dtype is torch.float32


def unscale(model):
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", init_scale=1.0)
    scaler.scale(sum(weight.float().sum() for weight in model.parameters())).backward()
    scaler.unscale_(optimizer)


def test_tensors_that_share_memory_go_on_sharing_it():
    model = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 4), nn.Linear(4, 1)).half()
    model[1].weight.data = model[0].weight.data.t()
    model[2].weight = nn.Parameter(model[0].weight.data[1:], requires_grad=False)
    alias, array, before = model.state_dict()["0.weight"], model[0].weight.detach().numpy(), model[0].weight.tolist()
    unscale(model)
    assert model[0].weight.tolist() == before and array.tolist() == before
    model[0].weight.data.add_(1e-6)
    for view in model[1].weight.t(), torch.cat([alias[:1], model[2].weight]), alias:
        assert view.dtype is torch.float32 and torch.equal(view, model[0].weight)


def test_a_view_that_cannot_follow_keeps_the_error_and_nothing_changes(notices):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).half()
    model[1].transposed = model[1].weight.t()
    with stands(ValueError, match="unscale FP16") as caught:
        unscale(model)
    assert "Linear.transposed" in caught.value.__notes__[0] and not notices
    assert {each.dtype for weight in model.parameters() for each in (weight, weight.grad)} == {torch.float16}


@pytest.mark.parametrize("normalize", [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_buffers_that_are_computed_with_the_weights_follow(normalize):
    def trained(dtype):
        model, _ = build(torch.float32)
        normalize(model[0])
        train(model.half().to(dtype), torch.optim.SGD(model.parameters(), lr=1e-2), 3)
        return model.state_dict()

    torch.testing.assert_close(trained(torch.float16), trained(torch.float32), rtol=0, atol=2e-3)


def test_a_freeze_survives_and_hides_no_module():
    model, _ = build(torch.float16)
    gc.freeze()
    try:
        unscale(model)
        assert not any(each is model for each in gc.get_objects()) and model[1].running_mean.dtype is torch.float32
    finally:
        gc.unfreeze()


def test_the_replaced_tensors_are_freed():
    from torch.multiprocessing.reductions import StorageWeakRef

    model, _ = build(torch.float16)
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in (model[0].weight, model[1].running_mean)]
    unscale(model)
    assert all(storage.expired() for storage in storages)


@pytest.mark.parametrize(
    "take_copy",
    [
        copy.deepcopy,
        torch.optim.swa_utils.AveragedModel,
        lambda model: [weight.detach().clone() for weight in model.parameters()],
        lambda model: {name: weight.data * 0.99 for name, weight in model.named_parameters()},
    ],
)
def test_an_earlier_copy_becomes_float32_too_and_another_model_does_not(take_copy, notices):
    model, other = (nn.Sequential(nn.Linear(13, 11), nn.LayerNorm(11)).half() for _ in range(2))
    earlier = take_copy(model)
    unscale(model)
    tensors = earlier.parameters() if isinstance(earlier, nn.Module) else getattr(earlier, "values", earlier.copy)()
    assert {each.dtype for each in tensors} == {torch.float32} and "such as an EMA" in notices[0]
    assert {each.dtype for each in other.parameters()} == {torch.float16}


def test_a_compiled_model_does_not_go_on_with_its_float16_graph():
    model, optimizer = build(torch.float16)
    graphs = []
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    compiled(X.half())
    train(model, optimizer, 1)
    compiled(X.half())
    assert len(graphs) == 2


def test_too_little_memory_comes_out_as_that_error_and_changes_nothing(monkeypatch):
    model, _ = build(torch.float16)
    widen = torch.Tensor.float

    def stand_in(tensor):
        """For a GPU that has room for all but the last layer's gradient."""
        if tensor is model[3].weight.grad:
            raise torch.cuda.OutOfMemoryError
        return widen(tensor)

    monkeypatch.setattr(torch.Tensor, "float", stand_in)
    with stands(torch.cuda.OutOfMemoryError) as caught:
        unscale(model)
    assert "Train fewer" in caught.value.__notes__[0] and {w.dtype for w in model.parameters()} == {torch.float16}


def test_loaded_moments_are_not_kept():
    model, optimizer = build(torch.float32)
    train(model, optimizer, 1)
    state, weights = copy.deepcopy(optimizer.state_dict()), build(torch.float16)[0].parameters()
    moment, optimizer = weakref.ref(state["state"][0]["exp_avg"]), torch.optim.AdamW(weights)
    optimizer.load_state_dict(state)
    del state
    assert moment() is None


def test_flattened_weights_keep_the_error():
    model, optimizer = build(torch.float16)
    model[0].weight._fsdp_flattened = True
    with stands(ValueError, match="unscale FP16") as caught:
        train(model, optimizer, 1)
    assert "flattened" in caught.value.__notes__[0] and model[3].weight.dtype is torch.float16


def test_bfloat16_on_the_cpu_and_a_disabled_scaler_are_untouched(notices):
    for dtype, enabled in (torch.bfloat16, True), (torch.float16, False):
        model, optimizer = build(dtype)
        scaler = torch.amp.GradScaler("cpu", enabled=enabled)
        scaler.scale(model(X.to(dtype)).float().mean()).backward()
        scaler.unscale_(optimizer)
        assert model[0].weight.dtype is dtype
    assert not notices


def test_trainer(tmp_path):
    """Trainer builds no scaler on a CPU, so it is given one."""
    from transformers import Trainer, TrainingArguments

    def trained(dtype):
        model = toy_llama().half().to(dtype)
        start = model.lm_head.weight.detach().float().clone()
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (8, 8))]
        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "report_to": []}
        args = TrainingArguments(tmp_path, max_steps=3, learning_rate=1e-5, use_cpu=True, save_strategy="no", **options)
        trainer = Trainer(model, args, train_dataset=rows)
        accelerator = trainer.accelerator
        accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu", init_scale=64.0), True
        accelerator.state._mixed_precision = "fp16"
        try:
            trainer.train()
        finally:
            accelerator.state._reset_state(True)
        return model.lm_head.weight.detach() - start

    got, want = trained(torch.float16), trained(torch.float32)
    assert got.dtype is torch.float32 and (got - want).norm() < 0.05 * want.norm()


@pytest.mark.slow
def test_two_ddp_ranks_stay_in_step():
    assert "on rank 1" in run_script(HERE / "script_torch_grad_scaler.py").stderr
