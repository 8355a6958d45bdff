"""Runs a function on two ranks over gloo on loopback."""

import gc
import logging
import os
import socket

os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

import torch

notices = []
# DeepSpeed calls this with gradients on, which a new torch's gloo refuses.
torch.distributed.all_gather_into_tensor = torch.no_grad()(torch.distributed.all_gather_into_tensor)


def _start(rank, work, port, arguments):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE="2", LOCAL_SIZE="2", LOCAL_WORLD_SIZE="2")
    logging.getLogger("dtype_autofix").addFilter(lambda record: notices.append(record.getMessage()) or True)
    torch.distributed.init_process_group("gloo")
    work(rank, *arguments)
    torch.distributed.barrier()


def on_two_ranks(work, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    gc.freeze()  # DeepSpeed collects garbage several times for each engine, which is slow among all of torch's objects.
    torch.multiprocessing.start_processes(_start, (work, port, arguments), nprocs=2, start_method="fork")
