import numpy as np
import torch
from torch import nn

from helpers import stands

WIDE = torch.linspace(-1, 1, 9).view(3, 3)
NARROW = WIDE.bfloat16()


class TestNumpy:
    def test_every_way_into_numpy_is_exact(self, notices):
        for array in NARROW.numpy(), np.asarray(NARROW), np.stack(list(NARROW)), nn.Parameter(NARROW).numpy(force=True):
            assert array.dtype == np.float32 and array.tolist() == NARROW.tolist()
        assert notices

    def test_a_write_raises_instead_of_vanishing(self):
        for array in NARROW.numpy(), np.asarray(NARROW):
            with stands(ValueError, match="read-only"):
                array[0] = 1
        assert np.array(NARROW).flags.writeable  # A copy that was asked for.

    def test_other_dtypes_still_share_memory(self, notices):
        tensor = torch.zeros(2)
        tensor.numpy()[0] = 1
        assert tensor[0] == 1 and not notices

    def test_a_tensor_that_needs_a_gradient_keeps_its_error(self):
        with stands(RuntimeError, match="requires grad"):
            nn.Parameter(NARROW).numpy()
