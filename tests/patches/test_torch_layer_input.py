import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from transformers.pytorch_utils import Conv1D

from helpers import compiled_graphs, has, needs, refused, run_code, same, stands, toy_llama

LAYERS = {
    "Linear": (lambda: nn.Linear(4, 4), (2, 4)),
    "Conv1D": (lambda: Conv1D(4, 4), (2, 4)),
    "Conv1d": (lambda: nn.Conv1d(4, 4, 1, padding=1, padding_mode="circular"), (2, 4, 3)),
    "Conv2d": (lambda: nn.Conv2d(4, 4, 1, bias=False), (2, 4, 3, 3)),
    "Conv3d": (lambda: nn.Conv3d(4, 4, 1), (2, 4, 3, 3, 3)),
    "ConvTranspose2d": (lambda: nn.ConvTranspose2d(4, 4, 2), (2, 4, 3, 3)),
    "LayerNorm": (lambda: nn.LayerNorm(4), (2, 4)),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), (2, 4, 3)),
    "BatchNorm1d": (lambda: nn.BatchNorm1d(4), (2, 4)),
    "BatchNorm1d, no weights": (lambda: nn.BatchNorm1d(4, affine=False), (2, 4)),
    "InstanceNorm1d": (lambda: nn.InstanceNorm1d(4, affine=True), (2, 4, 3)),
    "PReLU": (lambda: nn.PReLU(), (2, 4)),
    "GRUCell": (lambda: nn.GRUCell(4, 4), (2, 4)),
    "pruned": (lambda: pruned(), (2, 4)),
    "spectral norm": (lambda: parametrizations.spectral_norm(nn.Linear(4, 4)), (2, 4)),
    "lazy": (lambda: nn.LazyLinear(4), (2, 4)),
}


def pruned():
    layer = nn.Linear(4, 4)
    prune.l1_unstructured(layer, "weight", 0.5)
    return layer


@pytest.mark.parametrize("name", LAYERS)
def test_float64_input_gives_what_a_cast_by_hand_gives(name, notices):
    build, shape = LAYERS[name]
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    results = []
    for input in x.float(), x:
        torch.manual_seed(0)
        layer = build()
        output = layer(input)
        results.append((output, torch.autograd.grad(output.square().sum(), x), layer.state_dict()))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert len(notices) == 1 and "float64 -> float32 (loses precision)" in notices[0] and __file__ in notices[0]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("input_dtype", "state_dtype"), [(torch.bfloat16, torch.float64), (torch.float32, torch.bfloat16)]
)
def test_a_recurrent_layers_input_and_state(kind, is_packed, input_dtype, state_dtype, notices):
    layer, x, state = (
        kind(4, 4, 2, dropout=0.5),
        torch.randn(3, 2, 4).to(input_dtype),
        torch.randn(2, 2, 4).to(state_dtype),
    )

    def run(x, state):
        torch.manual_seed(0)
        input = nn.utils.rnn.pack_padded_sequence(x, [3, 2]) if is_packed else x
        output, last = layer(input, (state, state) if kind is nn.LSTM else state)
        return output[0], last

    torch.testing.assert_close(run(x, state), run(x.float(), state.float()), rtol=0, atol=0)
    assert notices


@needs("torch", ">=2.4")
@pytest.mark.parametrize("hidden", [-torch.inf, -1e9])
def test_multihead_attentions_float32_mask(hidden, notices):
    layer, x = nn.MultiheadAttention(4, 2).half(), torch.randn(3, 1, 4).half()
    mask = torch.full((3, 3), hidden).triu(0 if hidden == -1e9 else 1)
    by_hand = mask.clamp(min=-65504).half() if hidden == -1e9 else mask.half()
    torch.testing.assert_close(layer(x, x, x, attn_mask=mask), layer(x, x, x, attn_mask=by_hand), rtol=0, atol=0)
    assert len(notices) == 1 and "attention mask" in notices[0]


@pytest.mark.parametrize("padding", [None, torch.tensor([[False, False, True]])])
def test_the_transformer_encoders_fused_path(padding, notices):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 2).eval()
    x = torch.randn(1, 3, 4).double()
    with torch.no_grad():
        assert torch.equal(*(encoder(each, src_key_padding_mask=padding) for each in (x, x.float()))) and notices


def test_weights_for_each_sample_of_a_bag():
    bag, ids, weights = nn.EmbeddingBag(4, 2, mode="sum"), torch.tensor([[0, 3]]), torch.rand(1, 2).double()
    assert torch.equal(bag(ids, per_sample_weights=weights), bag(ids, per_sample_weights=weights.float()))


def test_a_narrowing_cast_under_vmap_and_grad():
    layer, x = nn.Linear(4, 4), torch.randn(3, 4).double()
    gradients = torch.func.vmap(torch.func.grad(lambda row: layer(row).sum()))
    assert torch.equal(gradients(x).float(), gradients(x.float()))
    with refused("same dtype|scalar type", "inf"):
        gradients(x * 1e300)


def test_input_by_keyword(notices):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4).bfloat16()
    assert torch.equal(layer(input=x), layer(x.float())) and "(exact)" in notices[0]


def test_a_mix_that_torch_accepts_is_left_alone(notices):
    assert nn.LayerNorm(4)(torch.randn(2, 4).bfloat16()).dtype is torch.bfloat16
    with torch.autocast("cpu", torch.bfloat16):
        assert nn.Linear(4, 4)(torch.randn(2, 4).bfloat16()).dtype is torch.bfloat16
    assert not notices


def test_float64_is_cast_under_autocast_which_skips_it():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4, dtype=torch.float64)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(x), layer(x.float()))


def test_a_parametrization_that_casts_is_believed(notices):
    class Narrow(nn.Module):
        def forward(self, weight):
            return weight.bfloat16()

    layer = nn.Linear(4, 4, bias=False)
    parametrize.register_parametrization(layer, "weight", Narrow(), unsafe=True)
    assert layer(torch.randn(2, 4).bfloat16()).dtype is torch.bfloat16 and not notices


def test_values_that_would_become_inf_keep_the_error(notices):
    with refused("same dtype", "inf"):
        nn.Linear(2, 2)(torch.tensor([[1e300, 0]], dtype=torch.float64))
    assert not notices


def test_values_that_were_already_infinite_are_cast():
    assert nn.Linear(1, 1)(torch.tensor([[torch.inf]], dtype=torch.float64)).isinf().all()


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "x", [torch.ones(2, 2).long(), torch.ones(2, 2).byte(), torch.ones(2, 2).double().as_subclass(Subclass)]
)
def test_integers_and_subclasses_keep_the_error(x, notices):
    with stands(RuntimeError, match="same dtype"):
        nn.Linear(2, 2)(x)
    assert not notices


def test_each_line_of_a_repeated_block_gives_one_notice(notices):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            x = x + self.first(x)
            return x + self.second(x)

    model = nn.Sequential(*(Block() for _ in range(100))).bfloat16()
    for _ in range(2):
        model(torch.zeros(1, 4))
    assert len(notices) == 2 and "self.first(" in notices[0] and "self.second(" in notices[1]


@pytest.mark.parametrize(
    ("dtypes", "remarks"),
    [
        ((torch.bfloat16, torch.float64), ["(exact)", "(loses precision)"]),
        ((torch.float64, torch.bfloat16), ["(loses precision)"]),
    ],
)
def test_a_notice_hides_no_later_loss_of_precision(dtypes, remarks, notices):
    layer = nn.Linear(4, 4)
    for dtype in dtypes:
        layer(torch.ones(4, dtype=dtype))
    assert len(notices) == len(remarks) and all(map(str.__contains__, notices, remarks))


@needs("torch", ">=2.4")
@pytest.mark.parametrize("name", ["Linear", "Conv1D", "Conv2d", "LayerNorm"])
def test_repair_in_one_compiled_graph(name, notices):
    build, shape = LAYERS[name]
    layer, x = build().bfloat16(), torch.randn(shape)
    got, graphs = compiled_graphs(layer, x)
    assert torch.equal(got, layer(x.bfloat16())) and len(graphs) == 1 and notices


@needs("torch", ">=2.4")
def test_a_compiled_graph_raises_instead_of_making_inf():
    torch._dynamo.reset()
    layer = nn.Linear(2, 2).half()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(torch.ones(1, 2)), layer(torch.ones(1, 2).half()))
    with stands(RuntimeError, match="inf"):
        compiled(torch.full((1, 2), 1e6))


def test_offloaded_weights(tmp_path):
    from accelerate import disk_offload

    model, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(2, 4, dtype=torch.float64)
    want = model(x.float())
    assert torch.equal(disk_offload(model, tmp_path, torch.device("cpu"))(x), want)


@needs("transformers", ">=4.45")
def test_float32_embeddings_into_a_bfloat16_llama(notices):
    model, embeddings = toy_llama().bfloat16(), torch.randn(1, 5, 32) / 10
    want = copy.deepcopy(model)(inputs_embeds=embeddings.bfloat16()).logits
    torch.testing.assert_close(model(inputs_embeds=embeddings).logits, want, atol=0.02, rtol=0.02)
    assert sum("torch_layer_input at" in line for line in notices) == 1


@pytest.mark.slow
@pytest.mark.skipif(not has("transformers", ">=5"), reason="one stack is enough for a download")
def test_pretrained_whisper_in_bfloat16_with_its_own_feature_extractor(notices):
    from transformers import AutoFeatureExtractor, WhisperForConditionalGeneration

    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny", dtype=torch.bfloat16)
    tone = torch.sin(torch.arange(16000) * 0.17).numpy()
    extractor = AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    features = extractor(tone, sampling_rate=16000, return_tensors="pt").input_features
    start = torch.tensor([[model.config.decoder_start_token_id]])
    with torch.no_grad():
        got, want = (model(x, decoder_input_ids=start).logits for x in (features, features.bfloat16()))
    assert features.dtype is torch.float32 and torch.equal(got, want) and len(notices) == 1


@pytest.mark.slow
def test_the_patch_for_layers_turns_off_gpt2s_conv1d():
    code = "import torch; from transformers.pytorch_utils import Conv1D; Conv1D(2, 2)(torch.ones(2).double())"
    assert "turned off by" in run_code(code, DTYPE_AUTOFIX_DISABLE="torch_layer_input").stderr


BF16, SINGLE = torch.bfloat16, torch.float32


@needs("torch", ">=2.10")
@pytest.mark.parametrize(
    ("tokens", "experts", "autocast", "used"),
    [(SINGLE, BF16, None, BF16), (BF16, SINGLE, None, SINGLE), (BF16, SINGLE, BF16, BF16), (SINGLE, BF16, BF16, BF16)],
)
def test_a_grouped_product(tokens, experts, autocast, used, notices):
    x, weights = torch.randn(8, 16).to(tokens).requires_grad_(), torch.randn(2, 16, 32).to(experts).requires_grad_()
    ends, gradient = torch.tensor([3, 8], dtype=torch.int32), torch.randn(8, 32).to(used)
    with torch.autocast("cpu", autocast, enabled=bool(autocast)):
        got = torch.nn.functional.grouped_mm(x, weights, offs=ends)
    want = torch.nn.functional.grouped_mm(x.to(used), weights.to(used), offs=ends)
    same(*([each, *torch.autograd.grad(each, (x, weights), gradient)] for each in (got, want)))
    assert len(notices) == 1 and "torch_layer_input at" in notices[0]
