"""A part of tools/false_alarms.py."""

import pytest

from helpers import ROOT, passes, run

pytestmark = [pytest.mark.slow, pytest.mark.current_stack]


def test_healthy_architectures_raise_no_alarm():
    assert "\n6 clean runs\n" in passes(run(ROOT / "tools/false_alarms.py", "gpt2", "t5", "llama")).stdout
