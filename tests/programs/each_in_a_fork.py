"""Runs each script in a process of its own, and imports torch only once."""

import multiprocessing
import runpy
import sys

import torch._dynamo  # noqa: F401 (an optimizer's first step would import it)

for script in sys.argv[1:]:
    process = multiprocessing.get_context("fork").Process(target=runpy.run_path, args=(script, None, "__main__"))
    process.start()
    process.join()
    assert process.exitcode == 0, script
    print("passed", flush=True)
