"""Train with ZeRO-2 offload on two ranks, one of which meets a batch that is all padding."""

import importlib.metadata
import os
import sys
import tempfile
from typing import Any

from packaging.version import Version

# Older releases run on the CPU only with Intel's extensions, so their CUDA accelerator is pointed at the CPU.
has_cpu_accelerator = Version(importlib.metadata.version("deepspeed")) >= Version("0.14")
os.environ["DS_ACCELERATOR"] = "cpu" if has_cpu_accelerator else "cuda"
os.environ.update(CUDA_VISIBLE_DEVICES="", LOCAL_SIZE="2", WORLD_SIZE="2")
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"

import deepspeed
import torch

# Spares a C++ build.
getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False
if not has_cpu_accelerator:
    device: Any = type(deepspeed.accelerator.get_accelerator())
    answers = dict.fromkeys(["set_device", "synchronize", "range_push", "range_pop", "Stream", "current_stream"])
    answers |= dict.fromkeys(["reset_peak_memory_stats", "empty_cache"])
    answers |= dict.fromkeys(["device_name", "current_device", "current_device_name"], "cpu")
    answers |= {"is_available": True, "is_synchronized_device": True, "communication_backend_name": "gloo"}
    for name, answer in answers.items():
        setattr(device, name, lambda *_, answer=answer: answer)
    device.FloatTensor, device.ByteTensor = torch.FloatTensor, torch.ByteTensor
    device.pin_memory = lambda _, tensor, **options: tensor


def train(rows_kept: list[int]) -> torch.Tensor:
    torch.manual_seed(0)
    model, x = torch.nn.Linear(8, 4), torch.randn(4, 8)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    zero = {"stage": 2, "reduce_bucket_size": 1000, "offload_optimizer": {"device": "cpu"}}
    config = {"train_batch_size": 8, "zero_force_ds_cpu_optimizer": False, "zero_optimization": zero}
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=schedule, config=config)
    for rows in rows_kept:
        keep = (torch.arange(4) < rows)[:, None]
        engine.backward((engine(x).square() * keep).sum() / keep.sum())
        with torch.no_grad():  # Over gloo, a new torch needs this to gather the weights.
            engine.step()
    return model.weight.detach()


def work(rank: int, folder: str) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    torch.distributed.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=2)
    got = train([4, 0 if rank == 1 else 4, 3])
    assert got.isfinite().all(), "NaN was written into the weights"
    assert torch.equal(got, train([4, 3]))


with tempfile.TemporaryDirectory() as folder:
    torch.multiprocessing.start_processes(work, (folder,), nprocs=2, start_method="fork")
