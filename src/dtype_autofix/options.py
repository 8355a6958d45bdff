"""The options that the commands and the notebook's magic have in common."""

from __future__ import annotations

import argparse
import contextlib
import math

from dtype_autofix.core import settings


def add_precision(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--precision", action="store_true", help=purpose)
    parser.add_argument(
        "--max-drift", type=_share_in, metavar="PERCENT", help="the drift that is a finding (12); implies --precision"
    )


def max_drift_in(args: argparse.Namespace) -> float | None:
    """None unless the values are to have shadows."""
    return args.max_drift or (settings.DEFAULT_MAX_DRIFT if args.precision else None)


def add_steps(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--steps", type=_count_in, metavar="N", help="end the program after N optimizer steps, or N calls of a model"
    )


def _share_in(percent: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (share := float(percent.strip().removesuffix("%")) / 100) < math.inf:
            return share
    raise argparse.ArgumentTypeError(f"it has to be a percentage above 0, such as 5 or 0.5%, and not {percent!r}")


def _count_in(text: str) -> int:
    with contextlib.suppress(ValueError):
        if (count := int(text)) > 0:
            return count
    raise argparse.ArgumentTypeError(f"it has to be a whole number above 0, and not {text!r}")
