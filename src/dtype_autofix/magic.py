"""The `%%diagnose` magic, which `%load_ext dtype_autofix` registers."""

from __future__ import annotations

import ast
import contextlib
import shlex
from typing import Any

from IPython.core.magic_arguments import MagicArgumentParser
from IPython.display import display

import dtype_autofix
from dtype_autofix import options
from dtype_autofix.core import callsites
from dtype_autofix.source import stack


def register(shell: Any) -> None:
    parser = MagicArgumentParser(prog="%diagnose")
    options.add_precision(parser, "also measure how far the numbers are from float32")

    def diagnose(line: str, cell: str) -> Any:
        """Watch this cell, and show where its numbers went wrong. It takes --precision and --max-drift PERCENT."""
        max_drift = options.max_drift_in(parser.parse_args(shlex.split(line, comments=True)))
        statements, last_expression = _compiled(shell, cell)
        with contextlib.ExitStack() as afterwards, dtype_autofix.diagnose(max_drift=max_drift) as report:
            afterwards.callback(display, report)
            exec(statements, shell.user_global_ns, shell.user_ns)
            return eval(last_expression, shell.user_global_ns, shell.user_ns)

    shell.register_magic_function(diagnose, "cell")


def _compiled(shell: Any, cell: str) -> tuple[Any, Any]:
    """The cell's statements, and the expression whose value it shows. `run_cell` would swallow the cell's error."""
    numbers = callsites.cell_numbers()
    callers = (numbers.get(frame.f_code.co_filename) for frame in stack.frames())
    number = next((each for each in callers if each is not None), shell.execution_count)
    # IPython drops empty lines at the start. A line for the magic keeps the numbers as the user sees them.
    dropped = len(cell[: len(cell) - len(cell.lstrip())].split("\n")) - 1
    source = "# %%diagnose\n" + "\n" * dropped + shell.transform_cell(cell)
    name = shell.compile.cache(source, number, raw_code=source)
    numbers[name] = numbers.pop(name, number)
    tree = shell.transform_ast(shell.compile.ast_parse(source, name))
    is_shown = tree.body and isinstance(tree.body[-1], ast.Expr) and not cell.rstrip().endswith(";")
    last = ast.Expression(tree.body.pop().value) if is_shown else "None"
    return shell.compile(tree, name, "exec"), compile(last, name, "eval")
