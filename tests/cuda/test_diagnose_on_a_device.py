from helpers import ROOT, diagnose, findings_in, marked_findings, passes


def test_checks_are_batched_and_still_find_late_faults(device):
    done = passes(diagnose(ROOT / "tests/programs/batched_checks.py", device))
    waits_in_the_first_step, waits_in_the_next_hundred = map(int, done.stdout.split())
    assert waits_in_the_next_hundred / 100 < waits_in_the_first_step / 10
    assert findings_in(done.stderr.partition("diagnose has ")[0]) == marked_findings("batched_checks")
