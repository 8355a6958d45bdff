"""Puts a stand-in for one of CUDA's compiled kernels in the place of the CPU's, and compares with the cast by hand.

Each takes its steps in the order of CUDA's source.
"""

import sys
import warnings

import torch
import torch.nn.functional as F

warnings.simplefilter("ignore")
library = torch.library.Library("aten", "IMPL")


def batch_norm():
    def kernel(input, weight, bias, running_mean, running_var, training, momentum, eps):
        mean, variance = input.mean(0), input.var(0, unbiased=False)
        running_mean.lerp_(mean.view(torch.float32)[: len(mean)], momentum)
        if input.dtype is not weight.dtype:
            raise RuntimeError("expected scalar type Double but found Float")
        return (input - mean) * (variance + eps).rsqrt() * weight + bias, mean, variance

    def run(dtype):
        norm = torch.nn.BatchNorm1d(2)
        return [norm((torch.randn(8, 2) + 3).to(dtype)) for _ in range(3)], norm.state_dict()

    library.impl("native_batch_norm", kernel, "CPU")
    return lambda: run(torch.float64), lambda: run(torch.float32)


def nll_loss():
    def kernel(input, target, weight, reduction, ignore_index):
        loss = -input.float().gather(1, target[:, None]).mean()
        return loss.to(input.dtype), torch.tensor(float(len(target))).to(input.dtype)

    def run(dtype):
        logits = torch.randn(70_000, 3).half().requires_grad_()
        return torch.autograd.grad(F.cross_entropy(logits.to(dtype), torch.randint(3, (70_000,))), logits)

    library.impl("nll_loss_forward", kernel, "CPU")
    return lambda: run(torch.float16), lambda: run(torch.float32)


def unscale():
    def kernel(gradients, found_inf, inverse_scale):
        if gradients[0].dtype is torch.bfloat16:
            raise RuntimeError("\"_amp_foreach_non_finite_check_and_unscale_cuda\" not implemented for 'BFloat16'")
        for gradient in gradients:
            gradient.mul_(inverse_scale)

    def run(dtype):
        weights = [torch.ones(2, dtype=each, requires_grad=True) for each in (torch.float32, dtype)]
        optimizer, scaler = torch.optim.SGD(weights, lr=0.01, fused=True), torch.amp.GradScaler("cpu", 8.0)
        scaler.scale(sum(weight.float().sum() for weight in weights)).backward()
        scaler.step(optimizer)
        return weights

    library.impl("_amp_foreach_non_finite_check_and_unscale_", kernel, "CPU")
    return lambda: run(torch.bfloat16), lambda: run(torch.float32)


def binomial():
    def kernel(count, prob, generator=None):
        noise = torch.rand(count.shape)
        if count.dtype is torch.bfloat16:
            raise RuntimeError("\"binomial_cuda\" not implemented for 'BFloat16'")
        return (noise * count).round()

    def run(dtype):
        return [torch.binomial(*torch.tensor([[64.0] * 9, [0.5] * 9], dtype=dtype)) for _ in range(3)]

    library.impl("binomial", kernel, "CPU")
    return lambda: run(torch.bfloat16), lambda: run(torch.float32)


results = []
for program in globals()[sys.argv[1]]():
    torch.manual_seed(0)
    results.append((program(), torch.rand(1)))
torch.testing.assert_close(*results, rtol=0, atol=0)
