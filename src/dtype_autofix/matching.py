"""Finds the advice for an error's text."""

from __future__ import annotations

import re

from dtype_autofix import registry

_COLOUR = r"(?:\x1b|\\x1b|\\033|\^\[|␛)\[[0-9;]*[A-Za-z]"
# As torchrun, srun, mpirun, pdsh and Ray write them.
_RANK_PREFIX = r"^(?:[ \t]*(?:\[[\w ,]*\d\](?:<std\w+>)?:?|[\w.-]*\d:(?=\s)|\([^()\n]*pid=[^()\n]*\)))+"
_BOX_DRAWING = r"[─-╿]"
_FRAMES_LENGTH = 300
"""How far before the message, in characters that are not white space, the last frames are looked for."""


def _squeezed(text: str) -> str:
    """Without any white space, since terminals also wrap lines in the middle of a word."""
    text = re.sub(_RANK_PREFIX, "", re.sub(_COLOUR, "", text), flags=re.MULTILINE)
    return re.sub(rf"\s+|{_BOX_DRAWING}", "", text)


def find(text: str, frames: str = "") -> list[registry.Advice]:
    """The advice that fits the last dtype error in `text`, best first.

    `frames` is the end of the traceback, where that is not part of the text.
    """
    text = _squeezed(text)
    flags = re.VERBOSE | re.IGNORECASE
    matches = [
        (match, advice)
        for advice in registry.all_advice().values()
        for pattern in advice.errors
        for match in re.finditer(pattern, text, flags)
    ]
    if not matches:
        return []
    last_start = max(match.start() for match, _ in matches)
    matches = [(match, advice) for match, advice in matches if match.end() > last_start]
    start = min(match.start() for match, _ in matches)
    frames = _squeezed(frames) or text[max(0, start - _FRAMES_LENGTH) : start]

    def fit(advice: registry.Advice) -> tuple[bool, int]:
        return bool(advice.raised_in and re.search(advice.raised_in, frames, flags)), advice.rank

    return sorted(dict.fromkeys(advice for _, advice in matches), key=fit, reverse=True)
