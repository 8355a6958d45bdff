"""Load a bfloat16 kernel that JAX has handed over as a NumPy array."""

import ml_dtypes
import numpy as np
import torch

kernel = np.linspace(-3, 3, 12).astype(ml_dtypes.bfloat16)

got = torch.from_numpy(kernel)

assert got.dtype is torch.bfloat16 and got.tolist() == kernel.astype(np.float32).tolist()
