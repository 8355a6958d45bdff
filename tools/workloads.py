"""A worker of benchmark.py. For each line on standard input it prints the time of one step."""

import resource
import statistics
import sys
import time
import tracemalloc

import torch
from transformers import LlamaConfig, LlamaForCausalLM

# Vocabulary, hidden size, intermediate size, layers, heads, key-value heads.
SIZES = {"toy": (256, 64, 128, 4, 4, 4), "135m": (49152, 576, 1536, 30, 9, 3), "1b": (128256, 2048, 8192, 16, 32, 8)}
FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"


def llama(size):
    torch.manual_seed(0)
    if size == "1b":
        torch.set_default_device("cuda")
    model = LlamaForCausalLM(LlamaConfig(tie_word_embeddings=True, **dict(zip(FIELDS.split(), SIZES[size]))))
    return (model.bfloat16() if size == "1b" else model).eval()


def decode(model):
    ids = torch.randint(256, (1, 33))
    with torch.no_grad():
        cache = model(ids[:, :32]).past_key_values

    @torch.no_grad()
    def step():
        model(ids[:, 32:], past_key_values=cache)
        cache.crop(-1)

    return step


def train(model):
    ids, optimizer = torch.randint(256, (1, 64)), torch.optim.AdamW(model.train().parameters(), fused=True)

    def step():
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def faulty(fault, model, way):
    """A forward of 16 tokens through a bfloat16 model: "as" written, "by" hand, or under "autocast"."""
    model, ids, by_hand = model.bfloat16().model, torch.randint(256, (1, 16)), way == "by"
    head, embeddings = torch.nn.Linear(model.config.hidden_size, 2), model.embed_tokens(ids).detach().float()
    mask = torch.ones(1, 1, 16, 16, dtype=torch.int64).tril()
    forwards = {
        "head": lambda: head(model(ids)[0].float() if by_hand else model(ids)[0]),
        "mask": lambda: model(ids, attention_mask=mask.bool() if by_hand else mask),
        # The worst case: float32 runs down the residual stream, and most layers cast.
        "embeddings": lambda: model(inputs_embeds=embeddings.bfloat16() if by_hand else embeddings),
    }
    return torch.no_grad()(torch.autocast("cpu", torch.bfloat16, enabled=way == "autocast")(forwards[fault]))


@torch.no_grad()
def memory():
    layer, x, done = torch.nn.Linear(2, 2), torch.ones(1, 2).bfloat16(), 0
    tracemalloc.start()
    for repairs in 1_000, 100_000, 1_000_000:
        for _ in range(repairs - done):
            layer(x)
        done, peak = repairs, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(f"after {repairs} repairs: Python heap +{tracemalloc.get_traced_memory()[0]} B, peak RSS {peak} KiB")


def serve(step, repeats):
    def timed():
        start = time.perf_counter()
        step()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    for _ in sys.stdin:
        print(statistics.median(timed() for _ in range(repeats)), flush=True)


if sys.argv[1] == "memory":
    memory()
else:
    work, size, *way = sys.argv[1:]
    step = faulty(work, llama(size), *way) if way else {"decode": decode, "train": train}[work](llama(size))
    serve(step, 15 if size == "toy" else 1 if work == "train" else 3)
