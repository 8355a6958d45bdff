"""A ZeRO run with one bad batch ends as a run without it. It has one rank, on the device that DeepSpeed picks."""

import itertools
import math
import os
import tempfile

os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1")
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")

import deepspeed
import torch

getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False  # Spares a C++ build.


def train(factors, stage, offload):
    torch.manual_seed(0)
    model, x = torch.nn.Linear(8, 8), torch.randn(4, 8).bfloat16()
    zero = {"stage": stage, "reduce_bucket_size": 1000, **({"offload_optimizer": {"device": "cpu"}} if offload else {})}
    config = {"train_batch_size": 4, "bf16": {"enabled": True}, "zero_optimization": zero}
    config.update(zero_force_ds_cpu_optimizer=False, gradient_clipping=1.0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    for factor in factors:
        engine.backward(engine(x.to(engine.device)).float().square().mean() * factor)
        engine.step()
    return engine(x.to(engine.device))


with tempfile.TemporaryDirectory() as folder:
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    torch.distributed.init_process_group(backend, f"file://{folder}/meeting", rank=0, world_size=1)
    for setup in itertools.product((2, 3), (False, True)):
        assert torch.equal(train([1, math.nan, 1], *setup), train([1, 1], *setup)), setup
    torch.distributed.destroy_process_group()
