"""Tells torch's compilers and tables about the wrappers of its builtins."""

from __future__ import annotations

from dtype_autofix.compilers import graphs, tables, torchscript
from dtype_autofix.intercept import bound_methods
from dtype_autofix.intercept.hooks import Hooks


def register_wrappers(hooks: Hooks) -> None:
    """Register the wrappers that exist now. Whoever wraps another builtin later has to call this again."""
    bound_methods.keep_bound_in_copies(hooks)
    for compiler in tables, torchscript, graphs:
        compiler.register_wrappers(hooks)
