"""Text for terminals and logs."""

import contextlib
import os
import re
import sys
import textwrap

from dtype_autofix.core.events import PREFIX

WIDTH = 80


def printable(text: str) -> str:
    """Escape control characters, so that a file's name can neither forge a line nor steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def for_terminal(text: str) -> str:
    """Make text printable, and shorten each path in it that is under the current folder."""
    with contextlib.suppress(OSError):  # The program may have removed that folder.
        text = re.sub(rf"(?<!\S){re.escape(os.getcwd() + os.sep)}", "", text)
    return printable(text)


def wrapped(text: str, indent: str = "", later_indent: str = "") -> str:
    """Wrap a paragraph. `later_indent` is for the lines after the first, where that differs."""
    return textwrap.fill(
        printable(text), WIDTH, initial_indent=indent, subsequent_indent=later_indent or indent, break_on_hyphens=False
    )


def say(line: str) -> None:
    """In one write, so that the lines of ranks do not mix. A closed or full stderr is no reason to fail."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"{PREFIX} {line}\n")
        sys.stderr.flush()
