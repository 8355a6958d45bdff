"""Finds the advice for an error's text."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence

from dtype_autofix.advice import pages
from dtype_autofix.core import gates, registry

_COLOUR = r"(?:\x1b|\\x1b|\\033|\^\[|␛)\[[0-9;]{0,40}[A-Za-z]"
# As torchrun, srun, mpirun, pdsh and Ray write them.
_RANK_PREFIX = (
    r"^(?:[ \t]{0,20}"
    r"(?:\[[\w ,]{0,40}\d\](?:<std\w{3}>)?:?|[\w.-]{0,80}\d:(?=\s)|\((?=[^()\n]{0,120}pid=)[^()\n]{0,200}\))){1,8}"
)
_BOX_DRAWING = r"[─-╿]"
_PASSING_ON = r"torch._tensor\.py|dtype_autofix.intercept"
_FLAGS = re.VERBOSE | re.IGNORECASE


def _squeezed(text: str) -> str:
    """Without any white space, since terminals also wrap lines in the middle of a word."""
    text = re.sub(_RANK_PREFIX, "", re.sub(_COLOUR, "", text), flags=re.MULTILINE)
    return re.sub(rf"\s+|{_BOX_DRAWING}", "", text)


def find(text: str, frames: Sequence[str] = ()) -> list[registry.Advice]:
    """The advice that fits the last dtype error in `text`, best first.

    `frames` is the traceback, where that is not part of the text.
    """
    text = _squeezed(text)
    matches = [
        (match, advice, pattern in advice.errors)
        for advice in pages.all_advice().values()
        for pattern in (*advice.errors, *advice.shared_errors)
        for match in collections.deque(re.finditer(pattern, text, _FLAGS), maxlen=1)
    ]
    if not matches:
        return []
    last_start = max(match.start() for match, _, _ in matches)
    matches = [entry for entry in matches if entry[0].end() > last_start]
    before = text[: min(match.start() for match, _, _ in matches)]
    trace = _squeezed("".join(frames)) or before
    last_frame = _last_frame(trace)

    def fit(entry: tuple[re.Match[str], registry.Advice, bool]) -> tuple[bool, ...]:
        _, advice, is_typical = entry
        if advice.called_from:
            return (_is_called_from(*advice.called_from, trace),)
        raised_there = bool(advice.raised_in and re.search(advice.raised_in, last_frame, _FLAGS))
        return False, raised_there, bool(last_frame) and not advice.raised_in, is_typical and not raised_there

    return list(dict.fromkeys(advice for _, advice, _ in sorted(matches, key=fit, reverse=True)))


def _last_frame(trace: str) -> str:
    """Not counting the frames that only pass an operator on: Tensor's Python methods, and this package's wrappers."""
    frames = re.split(r'File"|File(?=[/~])|CellIn\[', trace)[1:]
    return next((frame for frame in reversed(frames) if not re.search(_PASSING_ON, frame)), "")


def _is_called_from(library: str, releases: str, trace: str) -> bool:
    # A pasted traceback may come from another machine, so a library that is absent here still counts.
    version = gates.installed_version(library) or gates.UNKNOWN
    return bool(re.search(rf"[/\\]{library}[/\\]", trace)) and gates.in_range(version, releases)
