"""The dtype-autofix command. It never imports torch."""

from dtype_autofix.cli.commands import main

__all__ = ["main"]
