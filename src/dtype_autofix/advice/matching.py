"""Finds the advice for an error's text, or for a few keywords."""

from __future__ import annotations

import collections
import re
import string
from collections.abc import Callable, Sequence

from dtype_autofix.advice import pages, tracebacks
from dtype_autofix.core import gates, registry

_FLAGS = re.VERBOSE | re.IGNORECASE
_TO_LOWER_CASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)  # lower() can change the length.
_LONGEST_QUESTION = 200
_FILLERS = """
    a an the my i is are was in on of to with under when why does get gets got become becomes goes and error dtype torch
    nn model training train float16 bfloat16 float32 float64 fp16 bf16 fp32 half
"""


def find(text: str, frames: Sequence[str] = (), dtypes: Sequence[str] = ()) -> list[registry.Advice]:
    """The advice that fits the last dtype error in `text`, best first.

    `frames` is the traceback, where that is not part of the text. `dtypes` are those of the call that raised.
    """
    text = tracebacks.squeezed(text)
    matches = _last_matches(text)
    if not matches:
        return []
    last_start = max(match.start() for match, _, _ in matches)
    matches = [entry for entry in matches if entry[0].end() > last_start]
    start = min(match.start() for match, _, _ in matches)
    trace = tracebacks.squeezed("".join(frames)) or text[:start]
    call = tracebacks.last_call(trace) + "".join(f"<{dtype}>" for dtype in dtypes)

    def fit(entry: tuple[re.Match[str], registry.Advice, bool]) -> tuple[int, ...]:
        match, advice, is_typical = entry
        if advice.called_from:
            return (_is_called_from(*advice.called_from, trace),)
        there = re.search(advice.raised_in, call, _FLAGS) if advice.raised_in else None
        # Of two patterns that fit, the one that matches more text is the more particular.
        if there:
            return False, len(there[0]), False, False, len(match[0])
        return False, 0, bool(call) and not advice.raised_in, is_typical, is_typical and len(match[0])

    ranked = {advice.id: advice for _, advice, _ in sorted(matches, key=fit, reverse=True)}
    return [_with_the_fitting_fix(advice, call + text[start : start + 300]) for advice in ranked.values()]


def _last_matches(text: str) -> list[tuple[re.Match[str], registry.Advice, bool]]:
    """The last match of each pattern, its page, and whether the message is typical of that page."""
    lower_case = text.translate(_TO_LOWER_CASE)  # With IGNORECASE, re cannot skip ahead to a pattern's first letters.
    return [
        (match, advice, pattern in advice.errors)
        for advice in pages.all_advice().values()
        for pattern in (*advice.errors, *advice.shared_errors)
        for match in collections.deque(re.finditer(pattern.lower(), lower_case, re.VERBOSE), maxlen=1)
    ]


def _with_the_fitting_fix(advice: registry.Advice, text: str) -> registry.Advice:
    fix = next((fix for pattern, fix in advice.fixes.items() if re.search(pattern, text, _FLAGS)), None)
    return advice._replace(by_hand=fix) if fix else advice


def _is_called_from(library: str, releases: str, trace: str) -> bool:
    # A pasted traceback may come from another machine, so a library that is absent here still counts.
    is_affected = gates.installed_version(library) is None or gates.has_release(library, releases)
    return is_affected and bool(re.search(rf"[/\\]{library}[/\\]", trace))


def by_keywords(text: str) -> list[registry.Advice]:
    """A page has to have every word, so that an error which merely names an LSTM finds nothing."""
    words = set(re.findall(r"[a-z0-9]+", text.lower())) - set(_FILLERS.split()) if len(text) < _LONGEST_QUESTION else ()
    found = [each for each in pages.all_advice().values() if words and {*words} <= _words_of(each)]
    return sorted(found, key=lambda advice: min(map(_place_in(advice), words)))


def _words_of(advice: registry.Advice) -> set[str]:
    return {*advice.keywords.split(), *advice.id.split("_")}


def _place_in(advice: registry.Advice) -> Callable[[str], int]:
    """A page's first keywords are the ones that it is most about."""
    keywords = advice.keywords.split()
    return lambda word: keywords.index(word) if word in keywords else len(keywords)
