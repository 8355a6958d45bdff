"""A notice names the layer and the operand, and its fix is code for the very call."""

import re

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from helpers import needs, toy_llama

FLOATS, HALVES, IDS = torch.ones(2, 2), torch.ones(2, 2).bfloat16(), torch.tensor([0, 1])


def fix_in(notices):
    (notice,) = notices
    return notice.partition("Fix by hand: ")[2]


@needs("transformers", ">=4.32")  # Before that, the norm casts its result and there is no fault.
def test_an_argument_of_the_model(notices):
    model, prompt = toy_llama().bfloat16(), torch.ones(1, 2, 32)
    model(inputs_embeds=prompt, use_cache=False)
    assert "repaired the input of model.layers.0.self_attn.q_proj, float32 -> bfloat16" in notices[0]
    assert fix_in(notices[:1]).startswith("write `model(inputs_embeds=prompt.to(model.dtype), use_cache=False)` in")


def test_a_layer_that_is_called_by_itself(notices):
    head = nn.Linear(2, 2)
    head(HALVES)
    assert "the input of head," in notices[0]
    assert fix_in(notices) == "write `head(HALVES.float())` in place of `head(HALVES)`."


def test_an_argument_that_other_layers_need_is_not_blamed(notices):
    model = nn.Sequential(nn.Linear(2, 2).bfloat16(), nn.Linear(2, 2))
    want = model(HALVES)
    exec(fix_in(notices).removesuffix("."))
    assert torch.equal(model(HALVES), want) and len(notices) == 1 and "of Sequential.1," in notices[0]


def test_an_argument_that_merely_has_the_dtype_is_not_blamed(notices):
    class Timed(nn.Linear):
        def forward(self, timestep):
            return F.linear(timestep.float() * FLOATS, self.weight)

    Timed(2, 2).bfloat16()(torch.tensor([999.0]))
    assert fix_in(notices).startswith(
        "write `F.linear((timestep.float() * FLOATS).to(self.weight.dtype), self.weight)`"
    )


def test_the_weights_of_a_loss(notices):
    criterion = nn.CrossEntropyLoss(torch.ones(2).double())
    criterion(FLOATS, IDS)
    assert fix_in(notices).startswith("write `criterion.float()(FLOATS, IDS)`")


def write():
    target = FLOATS.clone()
    target[IDS] = HALVES


def test_a_write_by_index(notices):
    write()
    assert fix_in(notices) == "write `target[IDS] = HALVES.float()` in place of `target[IDS] = HALVES`."


def quotes_in(notices):
    return re.findall(r"in place of `(.+?)`", " ".join(notices))


def test_each_edit_on_one_line_quotes_an_expression_that_is_unique_once_the_others_are_pasted(notices):
    head = nn.Linear(2, 2)
    head(HALVES) + head(HALVES) * 2
    assert quotes_in(notices) == ["head(HALVES) + head(HALVES) * 2", "head(HALVES) * 2"]


# fmt: off
def test_a_quote_is_a_whole_expression(notices):
    first_scores_of_the_batch, y = FLOATS, IDS
    torch.nn.functional.binary_cross_entropy_with_logits(first_scores_of_the_batch.sum(1), y)
    F.binary_cross_entropy_with_logits(first_scores_of_the_batch.sum(1),
                                       y)
    F.binary_cross_entropy_with_logits(first_scores_of_the_batch.sum(1),
                                       y, reduction="none")
    F.binary_cross_entropy_with_logits(FLOATS[0], torch.minimum(y,
                                                                y))
    long_call, *others = quotes_in(notices)
    assert long_call.startswith("torch.nn.") and long_call.endswith("sum(1), y)")
    assert others == ["y", 'y, reduction="none"']
    assert "change `torch.minimum(y, y)`, which spans several lines, to `torch.minimum(y, y).float()`." in notices[3]
# fmt: on


def test_both_operands_of_a_function_of_numpy_are_named(notices):
    x, y = IDS.bfloat16(), IDS.bfloat16() * 2
    np.corrcoef(x, y)
    assert fix_in(notices).startswith("write `np.corrcoef(x.float(), y.float())`")


def test_labels_that_have_wrapped_around_get_words(notices):
    F.cross_entropy(FLOATS[None], torch.tensor([[0, -100]]).byte())
    assert "`" not in fix_in(notices)


def test_a_missing_kernel_inside_a_model_gets_words(notices):
    nn.Sequential(nn.AvgPool3d(1))(HALVES[None, None])
    assert fix_in(notices).startswith("pass its operands as x.float().")


def test_a_tensor_that_a_library_turns_into_an_array(notices):
    namespace = {"__name__": "plots"}
    exec(compile("import numpy\ndef plot(title, y): numpy.asarray(y)", "site-packages/plots.py", "exec"), namespace)
    plot = namespace["plot"]
    plot("loss", HALVES[0])
    assert fix_in(notices).startswith('write `plot("loss", HALVES[0].float())`')


def test_a_bias_is_not_blamed_on_the_input(notices):
    layer = nn.Linear(2, 2).bfloat16()
    layer.bias.data = layer.bias.data.float()
    layer(FLOATS)
    assert notices and not any("in place of" in notice for notice in notices)


@needs("torch", ">=2.3")
def test_the_edit_of_a_padding_mask_saturates_it(notices):
    attention, x, padding = nn.MultiheadAttention(2, 1).half(), FLOATS.half(), torch.tensor([0, -1e9])
    attention(x, x, x, key_padding_mask=padding)
    assert "key_padding_mask=padding.clamp(min=torch.finfo(x.dtype).min).to(x.dtype)" in fix_in(notices)
