"""Reads a traceback as text, in whatever state a terminal or a launcher has left it."""

from __future__ import annotations

import re

_COLOUR = r"(?:\x1b|\\x1b|\\033|\^\[|␛)\[[0-9;]{0,40}[A-Za-z]"
# As torchrun, srun, mpirun, pdsh and Ray write them.
_RANK_PREFIX = (
    r"^(?:[ \t]{0,20}"
    r"(?:\[[\w ,]{0,40}\d\](?:<std\w{3}>)?:?|[\w.-]{0,80}\d:(?=\s)|\((?=[^()\n]{0,120}pid=)[^()\n]{0,200}\))){1,8}"
)
_BOX_DRAWING = r"[─-╿]"
_MARKED_LINE = re.compile(r"^([^\n]{1,1000})\n([ ]{1,1000})([~^]{1,1000})[ \r]{0,9}$", re.MULTILINE)
_HEADING = re.compile(r'File "([^"\n]{1,500})", line \d{1,9}, in \S{1,200}')
_LIBRARY = re.compile(r"[/\\](torch|torchvision|transformers|adapters|deepspeed|dtype_autofix)[/\\]")
# A traceback may come from a job with an earlier release, whose wrapper is in builtins.py.
_OUR_WRAPPER = re.compile(
    r'dtype_autofix.intercept.(?:wrapper|builtins)\.py(?:",line\d+,|:\d+,)in(?!precheck|repair)'
    r"([\w.]+?)(?:return|outcome|orig|\(|$)"
)
_DIAGNOSE_MODE = re.compile(r"dtype_autofix.diagnose.mode\.py")
_PASSING_ON = re.compile(r"torch._tensor\.py|dtype_autofix.(?:intercept|context)")


def squeezed(text: str) -> str:
    """Without any white space, since terminals also wrap lines in the middle of a word.

    The names of the user's files and functions go too, and so does all of a line but the call that Python has marked.
    Otherwise a `compute_loss`, or a loss on the same line, would be taken for the call that raised.
    """
    text = re.sub(_RANK_PREFIX, "", re.sub(_COLOUR, "", text), flags=re.MULTILINE)
    text = _HEADING.sub(lambda heading: heading[0] if _LIBRARY.search(heading[1]) else 'File "",', text)
    return re.sub(rf"\s+|{_BOX_DRAWING}", "", _MARKED_LINE.sub(_marked_call, text))


def _marked_call(match: re.Match[str]) -> str:
    line, indent, marks = match.groups()
    code, depth, kept = line[len(indent) : len(indent) + len(marks)], 0, []
    for character in code:
        depth -= character in ")]"
        kept += [character] if depth <= 0 else []
        depth += character in "(["
    return "".join(kept)


def last_call(trace: str) -> str:
    """What raised, in a squeezed traceback. A wrapper of this package has its operator's name."""
    operator, frames = "", re.split(r'File"|File(?=[/~])|CellIn\[', trace)[1:]
    # Under diagnose every operator runs through its mode and torch.ops, which the program did not call.
    if any(_DIAGNOSE_MODE.search(frame) for frame in frames[-2:]):
        frames = frames[:-1] if _DIAGNOSE_MODE.search(frames[-1]) else frames[:-2]
    for frame in reversed(frames):
        if wrapper := _OUR_WRAPPER.search(frame):
            operator = operator or f"in{wrapper[1]}("
        elif not _PASSING_ON.search(frame):
            file = frame.partition(".py")[0]
            return (f"{file}.py" if _LIBRARY.search(file) else "") + operator if operator else frame
    return operator
