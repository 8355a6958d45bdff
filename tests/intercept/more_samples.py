"""Healthy calls of the wrapped builtins that torch's own samples do not reach, for script_contract.py."""

import torch
import torch.nn.functional as F
from torch import nn


def make_calls_that_torchs_samples_lack():
    torch.manual_seed(0)
    x, index = torch.eye(2) + 0.5, torch.tensor([1, 0])
    image, volume = torch.rand(1, 1, 4, 4), torch.rand(1, 1, 2, 2, 2)
    x.numpy(), x @ x, x.clone().fill_(2), x.new_tensor([1]), x.where(x > 1, x), x.clone().clip_(0, 1)
    x.clone()[index] = x
    torch.from_numpy(x.numpy()), torch.asarray([1])
    if hasattr(torch, "_grouped_mm"):
        torch._grouped_mm(image[0], image[0])
    torch.tensor([1]), torch.as_tensor([1]), torch.rand(1), torch.rand_like(x)
    torch.set_default_dtype(torch.float32), nn.Linear(2, 2).to(torch.float32)
    torch.conv3d(volume, volume), torch.convolution(image, image, None, [1], [0], [1], False, [0], 1)
    torch.conv_tbc(x[None], x[None], x[0]), torch.native_group_norm(image, None, None, 1, 1, 16, 1, 1e-5)
    torch.chain_matmul(x, x), torch.nuclear_norm(x), torch.orgqr(x, x[0]), torch.linalg.eig(x), torch.inverse(x)
    torch._foreach_lerp([x], [x], 0.5), torch._foreach_lerp_([x.clone()], [x], 0.5)
    torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -9, 9)
    torch.fake_quantize_per_channel_affine(x, x[0], index.int(), 0, -9, 9)
    torch.istft(torch.stft(image.flatten(), 4, return_complex=True), 4)
    torch.grid_sampler_2d(image, x[None, None], 0, 0, False)
    torch.grid_sampler_3d(volume, torch.zeros(1, 1, 1, 1, 3), 0, 0, False)
    F.embedding(index, x.clone(), max_norm=1.0), F.one_hot(index), F.pdist(x), torch.unique(x, dim=0)
    F.max_pool1d(x, 1, return_indices=True), F.max_pool2d(image, 1, return_indices=True), F.max_pool2d(image, 1)
    F.max_pool3d(volume, 1, return_indices=True), F.max_pool3d(volume, 1), F.max_pool1d(x, 1), F.dropout2d(image)
    x.clone().fill_diagonal_(0), torch._standard_gamma(x), torch._sample_dirichlet(x), torch.binomial(x * 4, x / 2)
    for mode in "bilinear", "bicubic", *(["lanczos"] if torch.__version__ >= "2.13" else []):
        F.interpolate(image, 2, mode=mode, antialias=True)
    for each in x[None], image, volume:
        F.interpolate(each, 2, mode="nearest-exact"), F.interpolate(each, 2)
    for nonlinearity in "tanh", "relu":
        nn.RNN(2, 2, nonlinearity=nonlinearity)(x), nn.RNNCell(2, 2, nonlinearity=nonlinearity)(x)
    nn.LSTMCell(2, 2)(x), nn.GRUCell(2, 2)(x), nn.LSTM(2, 2)(x), nn.GRU(2, 2)(x)
    with torch.no_grad():
        nn.TransformerEncoderLayer(2, 2, 2, batch_first=True).eval()(batch := x[None])
        nn.MultiheadAttention(2, 2, batch_first=True).eval()(batch, batch, batch)
    torch.concat([x, x]), torch.concatenate([x, x]), torch.clear_autocast_cache()
    torch.spmm(x, x), torch.dsmm(x, x), torch.sparse.addmm(x, x.to_sparse(), x)
    torch.range(0, 2), torch.hann_window(4), torch.hamming_window(4), torch.blackman_window(4), torch.kaiser_window(4)
