import torch
from ranks import on_two_ranks
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel


def train(rank, dtype, **options):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)).half().to(dtype)
    layers[1].float()  # As with LoRA beside a half-precision head: this one keeps the first reducer's hooks.
    model, hooked = DistributedDataParallel(layers, **options), []

    def hook(state, bucket):
        hooked.append(bucket)
        return allreduce_hook(state, bucket)

    model.register_comm_hook(None, hook)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu", init_scale=64.0)
    torch.manual_seed(rank + 1)
    for x in torch.randn(5, 8, 4):
        with torch.autocast("cpu", torch.float16):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert len(hooked) >= 5
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def work(rank):
    for option in "broadcast_buffers", "gradient_as_bucket_view", "find_unused_parameters", "static_graph":
        got = train(rank, torch.float16, **{option: True})
        both = [torch.empty_like(got) for _ in range(2)]
        torch.distributed.all_gather(both, got)
        assert torch.equal(*both), option
        torch.testing.assert_close(got, train(rank, torch.float32, **{option: True}), atol=1e-3, rtol=1e-3)


on_two_ranks(work)
