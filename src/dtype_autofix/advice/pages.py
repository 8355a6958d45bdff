"""Every page that `explain` and the advice at exit can lead to."""

from __future__ import annotations

from dtype_autofix.core import registry


def all_advice() -> dict[str, registry.Advice]:
    topics, _ = registry.declarations("dtype_autofix.advice.topics", "ADVICE")
    return {**{name: patch.advice for name, patch in registry.patches().items()}, **topics}
