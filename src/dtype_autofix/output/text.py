"""Text for terminals and logs."""

import textwrap

WIDTH = 80


def printable(text: str) -> str:
    """Escape control characters, so that a file's name can neither forge a line nor steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        printable(text), WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )
