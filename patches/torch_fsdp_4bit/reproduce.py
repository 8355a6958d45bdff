"""Shard a 4-bit layer and a trainable one over two ranks, with the default storage dtype."""

import os
import sys
import tempfile

os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"

import torch
from bitsandbytes.nn import Linear4bit
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP


def train(by_hand: bool) -> list[float]:
    torch.manual_seed(0)
    storage = torch.float32 if by_hand else torch.uint8
    frozen = Linear4bit(64, 64, bias=False, quant_type="nf4", quant_storage=storage).to("cpu")
    head, cpu = torch.nn.Linear(64, 2), torch.device("cpu")
    model = FSDP(torch.nn.Sequential(frozen, FSDP(head, device_id=cpu) if by_hand else head), device_id=cpu)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    losses = []
    for x in torch.randn(3, 4, 64):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def work(rank: int, folder: str) -> None:
    torch.distributed.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=2)
    want = train(by_hand=True)
    assert train(by_hand=False) == want


with tempfile.TemporaryDirectory() as folder:
    torch.multiprocessing.start_processes(work, (folder,), nprocs=2, start_method="fork")
