"""Any region parses, keeps its comments and line ends, changes no other byte, and leaves a float32 run as it was."""

import ast
import random

import pytest
import torch

from dtype_autofix.core.callsites import CallSite
from dtype_autofix.fix import splicing
from dtype_autofix.fix.precision.regions import Region
from dtype_autofix.fix.precision.statements import RunFile
from dtype_autofix.fix.records import CallId, CallResult, Lookup, StatementRan
from dtype_autofix.fix.verification import LineMap
from dtype_autofix.recording.records import Location
from dtype_autofix.recording.sinks import Records
from dtype_autofix.source.flow_order import block_of
from helpers import same

STATEMENTS = [
    "{} = {} * {}  # é",
    "{} = ({}  # one\n\t\t\t- {})",
    "# alone\n\n\t{} = {}.sin() + {}[:]",
    "{} = {} / len('''a\n b''') - {}",
    "if flag:\n\t\t{} = {} @ {}",
    "for _ in range(2):\n\t\t{} = {} - {}\n\telse:\n\t\tpass",
    "{} = {}.to(dtype=x.dtype); z = {} + 1",
    "x, y = {} + 1, {} - {}",
    "z = z.clone()\n\tz += {} * {} + {}",
]


def recorded(text, name, is_under_autocast):
    """The records of a run in which every tensor is float16."""
    lookups = (*(Lookup(each, "tensor", "float16") for each in "xyz"), Lookup("x.dtype", "dtype", "float16"))
    for statement in (each for each in ast.walk(ast.parse(text)) if isinstance(each, ast.stmt)):
        site = CallSite(name, statement.lineno)
        yield StatementRan(site, lookups, is_under_autocast, ())
        yield CallResult(CallId(Location(site), "f", 1), "float16", False, False)


def results_of(source, dtype):
    exec(compile(source, "train.py", "exec"), names := {})
    inputs = torch.linspace(-1, 1, 12, dtype=dtype).view(3, 2, 2)
    return [names["f"](*inputs.clone(), flag) for flag in (False, True)]


@pytest.mark.parametrize("seed", range(8))
def test_any_region(seed, tmp_path):
    rng, count, name = random.Random(seed), 0, str(tmp_path.resolve() / "train.py")
    for _ in range(60):
        body = [rng.choice(STATEMENTS).format(*rng.choices("xyz", k=3)) for _ in range(4)] + ["return x + y * z"]
        text = (
            rng.choice(["import torch\n", "import torch as th\n", ""]) + "def f(x, y, z, flag):\n\t" + "\n\t".join(body)
        )
        text, line_end = text.replace("\t", rng.choice(["\t", "    ", "  "])), rng.choice(["\n", "\r\n"])
        source = (text + rng.choice(["", "\n"])).replace("\n", line_end).encode(rng.choice(["utf-8", "utf-8-sig"]))
        file = RunFile(name, source, Records(recorded(text, name, rng.random() < 0.5)))
        block = block_of(rng.choice([each for each in ast.walk(file.tree) if isinstance(each, ast.Assign)]))
        first, last = sorted(rng.choices(range(len(block)), k=2))
        if not (edits := Region(file, block[first : last + 1]).edits("why", rng.random() < 0.7)):
            continue
        result, added = splicing.apply(source, edits)
        rest = iter(result)
        assert all(byte in rest for byte in source) and result.count(b"#") == source.count(b"#") + 1
        assert result.count(b"\r\n") == (result.count(b"\n") if line_end == "\r\n" else 0)
        old, new = source.splitlines(), result.splitlines()
        lines = LineMap({tmp_path.resolve() / "train.py": added})
        by_old_number = {lines.old_site(CallSite(name, number)).line: [] for number in range(1, len(new) + 1)}
        for number, line in enumerate(new, 1):
            by_old_number[lines.old_site(CallSite(name, number)).line].append(line)
        outside = [
            number for number in range(2, len(old) + 1) if not block[first].lineno <= number <= block[last].end_lineno
        ]
        assert all(old[number - 1] in by_old_number[number] for number in outside)
        for dtype in torch.float32, torch.float64:
            same(results_of(result, dtype), results_of(source, dtype))
        count += 1
    assert count > 25
