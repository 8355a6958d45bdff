import pytest
import torch

from helpers import needs

pytestmark = needs("torch", ">=2.4")


@pytest.mark.patch("torch_fp16_sampling")
@pytest.mark.parametrize("count", [1, 3])
def test_only_a_wrong_draw_is_redone_and_the_random_stream_is_kept(count, notices):
    probabilities = torch.zeros(500, 150_000, dtype=torch.float16)
    probabilities[:, :10] = 0.1
    generators = [torch.Generator().manual_seed(0) for _ in range(2)]
    stock = torch.ops.aten.multinomial(probabilities, count, generator=generators[0])
    ours = probabilities.multinomial(count, generator=generators[1])
    was_right = (stock < 10).all(1)
    assert not was_right.all() and ours.max() < 10 and torch.equal(ours[was_right], stock[was_right])
    assert torch.equal(*(each.get_state() for each in generators)) and len(notices) == 1


def test_asking_for_more_categories_than_are_possible_is_left_alone(notices):
    assert torch.multinomial(torch.tensor([1.0, 0, 0]).half(), 2)[0] == 0 and not notices
