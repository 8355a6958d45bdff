"""Step float16 weights that FSDP has flattened, and that therefore cannot be made float32, with plain AdamW."""

import logging.handlers

import torch

notices = logging.handlers.BufferingHandler(capacity=10)
logging.basicConfig(handlers=[notices, logging.StreamHandler()], format="%(message)s")
weight = torch.nn.Parameter(torch.ones(8, dtype=torch.float16))
weight._fsdp_flattened = True  # FSDP marks its flat parameters in this way.
weight.grad = torch.full_like(weight, 1e-4)

torch.optim.AdamW([weight]).step()

assert weight.isfinite().all() or notices.buffer, "the weights were ruined without a warning"
