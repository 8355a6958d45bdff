"""The programs that the benchmarks time. Each function returns one step, ready to be called again and again."""

import torch
from transformers import Cache, LlamaConfig, LlamaForCausalLM

# Vocabulary, hidden size, intermediate size, layers, heads, key-value heads.
SIZES = {"toy": (256, 64, 128, 4, 4, 4), "135m": (49152, 576, 1536, 30, 9, 3), "1b": (128256, 2048, 8192, 16, 32, 8)}
FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"


def llama(size, device="cpu"):
    torch.manual_seed(0)
    with torch.device(device):
        return LlamaForCausalLM(LlamaConfig(tie_word_embeddings=True, **dict(zip(FIELDS.split(), SIZES[size])))).eval()


def decode(model):
    ids = torch.randint(256, (1, 33), device=model.device)
    with torch.no_grad():
        # Its name depends on the release of transformers.
        name, cache = next(field for field in model(ids[:, :32]).items() if isinstance(field[1], Cache))

    @torch.no_grad()
    def step():
        model(ids[:, 32:], **{name: cache})
        cache.crop(-1)

    return step


def train(model, is_mixed=True, tokens=32):
    ids, optimizer = torch.randint(256, (1, tokens), device=model.device), torch.optim.AdamW(model.train().parameters())

    def step():
        with torch.autocast(model.device.type, torch.bfloat16, enabled=is_mixed):
            loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def faults(model):
    """Forwards of 16 tokens through a bfloat16 model, each as it was written and as it is corrected by hand."""
    model, ids = model.bfloat16().model.requires_grad_(False), torch.randint(256, (1, 16), device=model.device)
    head, embeddings = torch.nn.Linear(model.config.hidden_size, 2).to(ids.device), model.embed_tokens(ids).float()
    mask = torch.ones(1, 1, 16, 16, dtype=torch.int64, device=ids.device).tril()
    return {
        "a float32 head": (lambda: head(model(ids)[0]), lambda: head(model(ids)[0].float())),
        "an integer mask": (
            lambda: model(ids, attention_mask=mask.clone()),
            lambda: model(ids, attention_mask=mask.bool()),
        ),
        # The worst case: float32 runs down the residual stream, and most layers cast.
        "float32 embeddings": (
            lambda: model(inputs_embeds=embeddings),
            lambda: model(inputs_embeds=embeddings.bfloat16()),
        ),
    }
