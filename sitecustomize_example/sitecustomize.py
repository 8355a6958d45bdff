"""Starts dtype-autofix where Python reads no .pth file. Put this file's folder on PYTHONPATH."""

import dtype_autofix

dtype_autofix.install()
