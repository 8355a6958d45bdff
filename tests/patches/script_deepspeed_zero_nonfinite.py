import itertools
import math
from unittest import mock

import pytest
from ranks import notices, on_two_ranks

# isort: split
import deepspeed
import torch

getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False  # Spares a C++ build.


def train(factors, stage=2, offload=False, bf16=True, accumulation=1, clipping=1.0, accumulate_in=None, **bf16_options):
    """One step for each factor, which scales one group's gradient in the step's first batch."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2))
    optimizer = torch.optim.AdamW([{"params": layer.parameters()} for layer in (model[0], model[2])], lr=1e-2)
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    zero["stage3_param_persistence_threshold"] = 0  # Over gloo, DeepSpeed races as it gathers persistent weights.
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": clipping,
        "bf16": {"enabled": bf16, **bf16_options},
        "data_types": {"grad_accum_dtype": accumulate_in},
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {**zero, "offload_optimizer": {"device": "cpu"}} if offload else zero,
    }
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    with torch.set_grad_enabled(accumulate_in is None):  # That optimizer cannot start over gloo otherwise.
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=schedule, config=config)
    torch.manual_seed(torch.distributed.get_rank())
    x, scale = torch.randn(4, 8).to(model[0].weight.dtype), [1.0]
    model[1].register_full_backward_hook(lambda _, gradients, __: (gradients[0] * scale[0],))
    for factor in factors:
        for batch in range(accumulation):
            scale[0] = factor if batch == 0 else 1.0
            engine.backward(engine(x).float().square().mean())
            engine.step()
    masters = [weight for group in optimizer.param_groups for weight in group["params"]]
    state = [list(moments.values()) for moments in optimizer.state.values()]
    return (masters, state, schedule.get_last_lr(), engine(x).detach()), engine.skipped_steps


class Branching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.optional = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)

    def forward(self, x, uses_optional=True):
        return (self.optional(self.trunk(x)) if uses_optional else self.trunk(x)).float().square().mean()


def engine_for_branching(zero, **config):
    torch.manual_seed(0)
    model = Branching()
    zero = {**zero, "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 0}
    zero["stage3_prefetch_bucket_size"] = 0  # Old releases fail on a layer that they fetched and that was not used.
    config.update(train_micro_batch_size_per_gpu=4, zero_force_ds_cpu_optimizer=False, zero_optimization=zero)
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]


def check_a_layer_that_the_next_batch_does_not_use(stage, offload, accumulation):
    zero = {"stage": stage, "offload_optimizer": {"device": "cpu"}} if offload else {"stage": stage}
    engine, x = engine_for_branching(zero, gradient_accumulation_steps=accumulation), torch.randn(4, 8)
    for factor, first_batch_uses_optional in (math.nan, True), (1.0, False), (1.0, True):
        for batch in range(accumulation):
            engine.backward(engine(x, first_batch_uses_optional or batch > 0) * factor)
            engine.step()
    assert engine(x).isfinite() and engine.skipped_steps == 1, (stage, offload, accumulation)


def check_deepspeeds_own_scaler(stage):
    """Its first scale overflows on purpose, and it has to see that to back off."""
    engine = engine_for_branching({"stage": stage}, torch_autocast={"enabled": True, "dtype": "float16"})
    x, scaler = 30 * torch.randn(4, 8), engine.optimizer.torch_autocast_gradscaler
    notices.clear()
    for _ in range(3):
        engine.backward(engine(x))
        engine.step()
    assert scaler.get_scale() == 2**13 and not notices


def collectives(*args, **options):
    with mock.patch.object(torch.distributed, "all_reduce", wraps=torch.distributed.all_reduce) as counter:
        train(*args, **options)
    return counter.call_count


def work(rank):
    def on_one_rank(value):
        return value if rank == 1 else 1.0

    for setup in [
        *itertools.product((1, 2, 3), (False, True), (False, True), (1, 2)),
        (1, False, True, 2, 1.0, "fp32"),
    ]:
        want, _ = train([1.0, 1.0, 1.0], *setup)
        got, skipped = train([on_one_rank(math.nan), 1.0, on_one_rank(math.inf), math.nan, 1.0, 1.0], *setup)
        torch.testing.assert_close(got, want, rtol=0, atol=0, msg=lambda text, setup=setup: f"{setup}: {text}")
        assert skipped == 3, setup

    for setup in itertools.product((2, 3), (False, True), (1, 2)):
        check_a_layer_that_the_next_batch_does_not_use(*setup)

    notices.clear()
    train([math.nan, 1.0, math.nan], bf16=False)
    assert len(notices) == 2
    assert collectives([on_one_rank(math.inf)], bf16=False) <= collectives([1.0], bf16=False)

    (masters, *_), skipped = train([1e25], clipping=0.0, bf16=False)
    assert skipped == 0 and masters[0].isfinite().all(), "huge finite gradients train without the patch"
    (masters, *_), skipped = train([math.nan], check_grad_overflow=False)
    assert skipped == 0 and masters[0].isnan().any()

    assert train([1.0] * 30 + [math.nan] * 24, bf16=False)[1] == 24
    assert train([1.0, 1.0, math.nan] * 20, bf16=False)[1] == 20
    for factors, words in (
        ([1.0] * 60 + [math.nan] * 25, "25 of the last 49"),
        ([1.0, *[math.nan] * 2] * 5, "10 of the"),
    ):
        with pytest.raises(RuntimeError, match=rf"{words} .*learning rate"):
            train(factors, bf16=False)

    # Last, since DeepSpeed keeps this setting in a global, and gives every later engine a scaler too.
    for stage in (2, 3) if (deepspeed.__version_minor__, deepspeed.__version_patch__) >= (17, 2) else ():
        check_deepspeeds_own_scaler(stage)


on_two_ranks(work)
