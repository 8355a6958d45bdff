"""For the tools that have to run under `dtype-autofix diagnose`."""

import os
import subprocess
import sys

from dtype_autofix.core.settings import FINDINGS_VARIABLE

DIAGNOSE = [sys.executable, "-m", "dtype_autofix", "diagnose"]


def restart_under_diagnose(*flags, **variables):
    """Returns only in a process that is watched. Any other runs the tool again in one, and exits with its status."""
    if FINDINGS_VARIABLE not in os.environ:
        command = [*DIAGNOSE, *flags, "--", sys.executable, "-u", *sys.argv]
        sys.exit(subprocess.call(command, env={**os.environ, "OMP_NUM_THREADS": "1", **variables}))
