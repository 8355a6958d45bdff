"""The `explain` command: prints the page for a patch, a topic or an error."""

from __future__ import annotations

import argparse
import sys

from dtype_autofix.advice import matching, pages
from dtype_autofix.cli.errors import UsageError
from dtype_autofix.core import events, registry, settings
from dtype_autofix.output.text import wrapped

MAX_PASTED_BYTES = 8 * 2**20


def run(args: argparse.Namespace) -> int:
    text = " ".join(args.text) if args.text not in ([], ["-"]) else _standard_input(is_asked_for=bool(args.text))
    known, word = pages.all_advice(), text.strip().lower()
    found = [known[word]] if word in known else matching.find(text) or matching.by_keywords(text)
    if not found:
        is_an_id = len(word) < 80 and len(word.split()) == 1
        why = settings.unknown_id(word, known) if is_an_id else "no known dtype error matches this text."
        print(events.PREFIX, why, file=sys.stderr)
        return 1
    advice, *others = found
    print((advice.folder / "README.md").read_text(encoding="utf-8"))
    if patch := registry.patches().get(advice.id):
        print("Affects:", ", ".join(f"{library}{releases}" for library, releases in patch.affected.items()))
        print(*(f"Reported: {link}\n" for link in patch.links), sep="")
        example = (advice.folder / "reproduce.py").read_text(encoding="utf-8")
        print(f"## Example\n\n```python\n{example}```")
    if others:
        print("\n" + wrapped(f"It can also mean: {', '.join(other.id for other in others)}"))
    return 0


def _standard_input(is_asked_for: bool) -> str:
    if sys.stdin is None or (sys.stdin.isatty() and not is_asked_for):
        raise UsageError("give a patch id or an error message, or pipe a traceback in.")
    pasted = sys.stdin.buffer.read(MAX_PASTED_BYTES + 1)
    if len(pasted) > MAX_PASTED_BYTES:
        raise UsageError(f"the text is over {MAX_PASTED_BYTES >> 20} MiB. Pipe in its end, as `tail -n 500` gives it.")
    return pasted.decode(errors="replace")
