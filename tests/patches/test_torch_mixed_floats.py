import pytest
import torch

from helpers import refused, same, stands

WIDE = torch.linspace(-1, 1, 9).view(3, 3)
NARROW = WIDE.bfloat16()


class TestAverages:
    def test_a_wider_average_takes_narrower_weights(self):
        same(WIDE.clone().lerp_(NARROW, 0.1), WIDE.clone().lerp_(NARROW.float(), 0.1))
        same(NARROW.lerp(WIDE, 0.1), NARROW.float().lerp(WIDE, 0.1))

    @pytest.mark.parametrize("weights", [WIDE, WIDE.half()])
    def test_a_narrower_average_keeps_its_error(self, weights):
        with refused("dtype", "w.copy_(w.float().lerp(z, weight))"):
            NARROW.clone().lerp_(weights, 0.001)

    @pytest.mark.parametrize("weight", [0.25, [WIDE.abs()] * 4])
    def test_each_tensor_of_a_list_is_updated_once(self, weight):
        ends = [WIDE * 3, NARROW * 3, WIDE * 5, NARROW * 5]
        got, want = ([WIDE.clone() for _ in ends] for _ in range(2))
        out_of_place = torch._foreach_lerp(got, ends, weight)
        for _ in range(2):
            torch._foreach_lerp_(got, ends, weight)
            torch._foreach_lerp_(want, [end.float() for end in ends], weight)
            same(got, want)
        same(out_of_place, torch._foreach_lerp([WIDE] * 4, [end.float() for end in ends], weight))

    def test_a_wrong_shape_earlier_in_the_list_is_not_skipped(self):
        with stands(RuntimeError):
            torch._foreach_lerp_([WIDE.clone(), WIDE.clone()], [torch.ones(5), NARROW], 0.5)
