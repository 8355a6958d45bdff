"""Runs each script in a process of its own, with one import of torch. Prints each status and stderr as JSON.

The first argument names more modules to import for all of them.
"""

import gc
import importlib
import json
import multiprocessing
import os
import runpy
import sys
import tempfile

import torch._dynamo  # noqa: F401 (an optimizer's first step would import it)


def run(script, stderr):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(stderr.fileno(), 2)
    runpy.run_path(script, run_name="__main__")


for name in sys.argv[1].split():
    importlib.import_module(name)
gc.freeze()  # A fork that collects garbage would copy all of torch's objects.
results = {}
for script in sys.argv[2:]:
    with tempfile.TemporaryFile("w+") as stderr:
        process = multiprocessing.get_context("fork").Process(target=run, args=(script, stderr))
        process.start()
        process.join()
        stderr.seek(0)
        results[script] = process.exitcode, stderr.read()
print(json.dumps(results))
