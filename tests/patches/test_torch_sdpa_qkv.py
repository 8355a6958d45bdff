import pytest
import torch
import torch.nn.functional as F

from helpers import compiled_graphs, needs, refused

attend = F.scaled_dot_product_attention


def operands(dtype=torch.bfloat16, length=64):
    torch.manual_seed(0)
    return [torch.randn(1, 2, length, 16).to(dtype).requires_grad_() for _ in range(3)]


@pytest.mark.parametrize("odd", range(3))
@pytest.mark.parametrize("wide", [torch.float32, torch.float64])
def test_operands_take_the_half_dtype(odd, wide, notices):
    qkv = operands()
    mixed = [operand.to(wide) if index == odd else operand for index, operand in enumerate(qkv)]
    assert torch.equal(attend(*mixed), attend(*qkv))
    assert len(notices) == 1 and "torch_sdpa_qkv at" in notices[0] and "(loses precision)" in notices[0]


@needs("torch", ">=2.4")
def test_operands_are_mended_in_one_graph():
    query, key, value = operands()
    got, graphs = compiled_graphs(lambda: attend(query, key.float(), value))
    assert torch.equal(got, attend(query, key, value)) and len(graphs) == 1


def test_operands_without_a_single_reading_keep_their_error():
    query, key, value = operands(torch.float16)
    with refused("same dtype", "float16 meets bfloat16"):
        attend(query, key.bfloat16(), value)
    with refused("same dtype", "inf"):
        attend(query, key.float() * 1e6, value)
