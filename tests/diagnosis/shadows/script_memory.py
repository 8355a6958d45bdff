"""Shows that the shadows do not grow with the steps. Then it leaves them, or the program, too little memory."""

import gc
import re
import resource
import sys
from pathlib import Path

import torch

from dtype_autofix.diagnosis.shadows.store import Shadow

MIB = 2**20


def leave_only(size):
    used = 1024 * int(re.search(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    resource.setrlimit(resource.RLIMIT_AS, (used + size, resource.RLIM_INFINITY))


torch.set_num_threads(1)
x = torch.full((MIB,), 0.1).bfloat16()
for _ in range(40):
    x = x * 1.01
assert 0 < sum(each.values.numel() * 4 for each in gc.get_objects() if type(each) is Shadow) < 64 * MIB

large = torch.ones(32 * MIB, dtype=torch.bfloat16)
if sys.argv[1] == "shadows":
    leave_only(100 * MIB)
    large = large * 0.1
else:
    large = large * 0.1
    leave_only(32 * MIB)
    torch.empty(96 * MIB, dtype=torch.uint8)
print(large[0].item(), (1 - x / x).tolist()[0])
