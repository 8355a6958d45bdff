"""Healthy programs in half precision that could fool a shadow. Each returns its results."""

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import dtype_autofix

BF16 = torch.bfloat16
MIXED = torch.float16 if torch.__version__ >= "2.3" else BF16


class Run:
    device = "cpu"


def randn(*shape):
    return torch.randn(*shape).to(Run.device)


def network(*middle):
    return nn.Sequential(nn.Linear(16, 32), *middle, nn.Linear(32, 4)).to(Run.device)


def state_dropout_and_skipped_steps():
    model = network(nn.BatchNorm1d(32), nn.ReLU(inplace=True), nn.Dropout(0.2))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    scaler = (
        torch.amp.GradScaler(Run.device, 2.0**22)
        if MIXED is torch.float16
        else torch.cuda.amp.GradScaler(enabled=False)
    )
    for x in randn(12, 32, 16):
        with torch.autocast(Run.device, MIXED):
            loss = functional.cross_entropy(checkpoint(model, x, use_reentrant=False).float(), x[:, :4].argmax(1))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        scaler.step(optimizer)
        scaler.update()
    return [each.tolist() for each in model.state_dict().values()], scaler.get_scale()


def values_that_are_truly_zero():
    scores, results = (randn(64, 50) + 1).bfloat16(), []
    for each in scores, scores.float(), scores[:2, :4]:
        centred = (each - each.mean()) / each.std()
        results += [centred.mean().item(), (100 * centred.mean(0).mean().abs()).item()]
        results += [(each.softmax(-1).sum(-1) - 1).tolist(), each.softmax(-1).sum(-1).log().tolist()]
    squares = scores.square().sum(1)
    results.append((squares[:, None] + squares - 2 * scores @ scores.T).diagonal().tolist())
    exact = randn(64)
    return results, (exact.bfloat16().float() - exact).abs().max().item()


def one_value_that_is_small_by_chance():
    results = (exact := randn(64, 64)).bfloat16()
    for weights in randn(8, 64, 64) / 8:
        exact, results = exact @ weights, results @ weights.bfloat16()
    position = (((results - exact) / exact).abs() - 0.15).abs().argmin()
    return results.flatten()[int(position)].item()


def masks_and_unwritten_memory():
    scores, results = randn(4, 16, 16).bfloat16(), []
    hidden = torch.ones(16, 16, dtype=torch.bool, device=Run.device).triu()  # The first row is all masked.
    for low in -1e4, -1e9, torch.finfo(BF16).min:
        masked = scores + (hidden * low).bfloat16()
        results += [masked.tolist(), masked.softmax(-1).tolist()]
    cache = torch.empty(8, 16, 16, dtype=BF16, device=Run.device)
    cache[:4] = scores * 3
    cache.tolist()
    return results, cache[:4].tolist()


def choices():
    model, state, tokens = network(nn.Tanh()).bfloat16(), randn(8, 16).bfloat16(), []
    table = randn(4, 16).bfloat16()
    for _ in range(20):
        logits = model(state)
        tokens.append(torch.multinomial(logits.float().softmax(-1), 1)[:, 0])
        state = table[tokens[-1]] + torch.randn_like(state) * logits.topk(2).values.mean() + (state * 40).sign()
        (state * 20).round().remainder(2).tolist()
    return torch.stack(tokens).tolist(), torch.native_dropout(state * 3, 0.5, True)[0].tolist()


def updates_by_hand():
    results, x = [], randn(32, 16).bfloat16()
    for style in "in place", "through data", "with momentum":
        model = network(nn.Tanh()).bfloat16()
        momenta = [torch.zeros_like(each) for each in model.parameters()]
        for _ in range(25):
            model.zero_grad()
            (loss := (model(x).float() - x[:, :4]).square().mean()).backward()
            for weight, momentum in zip(model.parameters(), momenta):
                if style == "in place":
                    weight.detach().sub_(weight.grad, alpha=0.1)
                elif style == "through data":
                    weight.data = weight.data - 0.1 * weight.grad
                else:
                    weight.data.sub_(momentum.mul_(0.5).add_(weight.grad), alpha=0.05)
            results.append(loss.item())
    return results


def writes_that_no_operator_makes():
    features = randn(8, 300).bfloat16().float() * 3
    features = features.cpu()
    features.numpy()[:] *= -1
    return (features + 1).tolist()


def odd_operators():
    x, out = randn(4, 6).bfloat16(), torch.empty(0, dtype=BF16, device=Run.device)
    torch.mul(x, x, out=out)
    torch.add(out, x, out=out)
    parts = torch._foreach_mul([out, x.t()], 3)
    torch._foreach_add_(parts, [x, out.t()])
    bits = x.clone()
    bits.view(torch.int16).bitwise_and_(0x7FFF)
    recurrent = nn.LSTM(6, 4).to(Run.device, BF16)(x)[0] if torch.__version__ >= "2.13" else x
    parts = [*parts, nn.LazyLinear(3).to(Run.device, BF16)(x)]
    spectrum = torch.fft.rfft(x.float())
    results = [*parts, bits, recurrent, x.to_sparse().to_dense(), spectrum * spectrum.conj(), torch.vmap(torch.sin)(x)]
    return [each.tolist() for each in results]


def traces_and_transforms():
    model, x = network(nn.Tanh()).bfloat16(), randn(3, 16).bfloat16()
    traced = torch.jit.trace(model, x)
    return traced(x).tolist(), len(list(traced.inlined_graph.nodes())), torch.func.jacrev(model)(x[0]).tolist()


def a_tensor_is_freed_at_once():
    operand = randn(8).bfloat16()
    result = operand * 3
    references = [StorageWeakRef(each.untyped_storage()) for each in (operand, result)]
    del operand, result
    return [each.expired() for each in references]


@pytest.mark.parametrize(
    "program",
    [
        state_dropout_and_skipped_steps,
        values_that_are_truly_zero,
        one_value_that_is_small_by_chance,
        masks_and_unwritten_memory,
        choices,
        updates_by_hand,
        writes_that_no_operator_makes,
        odd_operators,
        traces_and_transforms,
        a_tensor_is_freed_at_once,
    ],
)
def test_there_is_no_finding_and_no_bit_changes(program, device, monkeypatch):
    monkeypatch.setattr(Run, "device", device)
    plain = repr((program(), randn(1).item()))
    torch.manual_seed(0)
    with dtype_autofix.diagnose(precision=True) as report:
        watched = repr((program(), randn(1).item()))
    assert watched == plain and not report.findings and "failed" not in str(report)
