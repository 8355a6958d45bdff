"""Step float16 weights with plain AdamW. It ruins them, and must not do so in silence."""

import logging.handlers

import torch

heard = logging.handlers.BufferingHandler(capacity=10)
logging.basicConfig(handlers=[heard, logging.StreamHandler()], format="%(message)s")
weight = torch.nn.Parameter(torch.ones(8, dtype=torch.float16))
weight.grad = torch.full_like(weight, 1e-4)

torch.optim.AdamW([weight]).step()

assert weight.isfinite().all() or heard.buffer, "the weights were ruined without a warning"
