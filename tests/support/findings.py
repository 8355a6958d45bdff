"""Runs `diagnose`, and compares its findings with the comments in a test's own source."""

import inspect
import re
import sys

import dtype_autofix
from helpers import has, run


def diagnosed(function, *arguments, precision=False):
    """Run a function in a block, and return the report."""
    with dtype_autofix.diagnose(precision=precision) as report:
        function(*arguments)
    assert "failed" not in str(report.unwatched)
    return report


def found_in(report):
    """The kind and line of each finding. The warnings of patches are left out."""
    return sorted((each.kind, each.line) for each in report.findings if not each.kind.startswith("torch_"))


def marked_in(*definitions):
    """The findings that the comments in some functions or classes ask for, such as `# overflow from 2.3`."""
    marks = []
    for definition in definitions:
        lines, first = inspect.getsourcelines(definition)
        for number, line in enumerate(lines, first):
            mark = re.search(r"  # ([a-z][a-z_\d]+)(.*)", line)
            if mark and has("torch", mark[2].replace("from", ">=").replace("before", "<").strip()):
                marks.append((mark[1], number))
    return sorted(marks)


def lines_marked(word, definition):
    """The numbers of the lines that end in a comment such as `# ROUNDED`."""
    lines, first = inspect.getsourcelines(definition)
    return [number for number, line in enumerate(lines, first) if line.endswith(f"# {word}\n")]


def gaps_in(report):
    """What was not watched, but for the threads and workers that other tests have left."""
    return [each for each in report.unwatched if "that were already running" not in each]


def diagnose_command(*arguments, flags=(), **options):
    return run("-m", "dtype_autofix", "diagnose", *flags, "--", sys.executable, *arguments, **options)
