"""The `list` command: shows each patch, and whether it is active."""

from __future__ import annotations

import argparse
import json
from typing import Any

import dtype_autofix
from dtype_autofix.core import gates, registry
from dtype_autofix.output.text import wrapped


def run(args: argparse.Namespace) -> int:
    current, hook_ran = registry.current_settings(), dtype_autofix._install_was_called
    rows: list[dict[str, Any]] = []
    for patch in registry.patches().values():
        gate = gates.gate(patch, current)
        rows.append(
            {
                "id": patch.id,
                "summary": patch.summary,
                "active": gate.is_open,
                **gate._asdict(),
                "opt_in": patch.opt_in,
                "affected": {library: str(releases) for library, releases in patch.affected.items()},
                "tested": patch.tested,
                "newer_than_tested": gates.untested_libraries(patch),
                "unaffected_parts": [part for part in patch.parts if not gates.part_applies(patch, part)],
            }
        )
    if args.json:
        print(json.dumps({"mode": current.mode, "startup_hook_ran": hook_ran, "patches": rows}, indent=2))
        return 0
    if hook_ran:
        hook = "Programs that run on this Python load the package as they start, and get the active patches."
    else:
        hook = "The start-up hook did not run, so a program on this Python has to call dtype_autofix.install()."
    print(wrapped(f"Mode: {current.mode}. {hook}"), end="\n\n")
    for row in rows:
        opted_in = " (opt-in)" if row["opt_in"] and row["state"] != "opt-in" else ""
        print(wrapped(f"{row['id']:<27} {row['state']}{opted_in}: {row['reason']}", later_indent=" " * 28))
        print(wrapped(row["summary"], "    "))
        if row["active"] and row["unaffected_parts"]:
            print(wrapped(f"Not needed here: {'; '.join(row['unaffected_parts'])}.", "    "))
        for library in row["newer_than_tested"]:
            print(wrapped(f"! {library} is newer than any tested ({row['tested'][library]}): run verify.", "    "))
    print("\nTurn on an opt-in patch with DTYPE_AUTOFIX_ENABLE=ID.")
    return 0
