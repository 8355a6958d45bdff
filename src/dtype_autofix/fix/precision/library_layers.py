"""For a fault inside an installed library: lines in the user's file that keep the named layers in float32."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from dtype_autofix.edits.edit import Edit
from dtype_autofix.fix.precision.regions import WIDER, device_type_of
from dtype_autofix.fix.precision.statements import RunFile, scope_of, unused_name
from dtype_autofix.fix.records import LinesRan
from dtype_autofix.recording.records import Location
from dtype_autofix.recording.sinks import Records
from dtype_autofix.source import flow_order
from dtype_autofix.source.flow_order import block_of


def kept_in_float32(place: Location, dtype: str, file_at: Any, records: Records) -> Iterator[list[Edit]]:
    """Yield the edits for the faulty layer, and then for the one around it, each in every numbered block."""
    stack = next((each.sites for each in records.of_type(LinesRan) if each.sites[:1] == (place.site,)), ())
    models = [found for site in stack if (file := file_at(site)) for found in _models_made_before(file, site.line)]
    if not models:
        return
    _, model, file, statement = max(models, key=lambda each: each[0])
    for path in filter(None, [place.layer, place.layer.rpartition(".")[0]]):
        ending = re.sub(r"^(.*\.)?\d+\.(?!\d)", "", path)
        test = f'name.endswith("{ending}")' if not ending.rpartition(".")[2].isdigit() else f'name == "{path}"'
        if re.fullmatch(r"[\w.]+", path):
            for casts_back in [None] * (not place.is_under_autocast) + [True, False]:
                lines = _lines_for(model, test, dtype, casts_back)
                yield file.surround([statement], [_with_new_names(file, statement, line) for line in lines])


def _lines_for(model: str, test: str, dtype: str, casts_back: bool | None) -> list[str]:
    """With None, only the weights change. That is enough where the library casts to and from such layers itself."""
    widened = f"forward(x.to({WIDER.format('x.dtype')}), *args, **kwargs){'.to(x.dtype)' if casts_back else ''}"
    wrapper = [
        "def in_float32(forward, x, *args, **kwargs):",
        f"{{step}}with {{torch}}.autocast({device_type_of('x')}, enabled=False):",
        f"{{step}}{{step}}return {widened}",
    ]
    body = [
        f"if any(weight.dtype == {{torch}}.{dtype} for weight in layer.parameters()):",
        "{step}layer.float()",
        *["layer.forward = functools.partial(in_float32, layer.forward)"] * (casts_back is not None),
    ]
    return [
        f"# {dtype} is not enough for these layers, so they run in float32.",
        *(["import functools", *wrapper] if casts_back is not None else []),
        f"for name, layer in {model}.named_modules():",
        f"{{step}}if {test}:",
        *(f"{{step}}{{step}}{line}" for line in body),
    ]


def _with_new_names(file: RunFile, statement: Any, line: str) -> str:
    """The loop must not change a variable of the program's."""
    taken = {each.id for each in ast.walk(scope_of(statement)) if isinstance(each, ast.Name)}
    for name in taken & {"name", "layer", "in_float32"}:
        new = unused_name(name, taken)
        line = line if line.startswith("#") else re.sub(rf'(?<![."\w]){name}\b(?=([^"]*"[^"]*")*[^"]*$)', new, line)
    return line


def _models_made_before(file: RunFile, line: int) -> Iterator[tuple[int, str, RunFile, Any]]:
    """Yield each model that a scope has made, with its size and the last statement before its use that runs once."""
    if (use := file.statement_at(line)) is None:
        return
    lineage = [
        use,
        *(each for each in flow_order.ancestors(use) if isinstance(each, ast.stmt) and scope_of(each) is scope_of(use)),
    ]
    for name, size in dict.fromkeys(model for run in file.runs_of(use) for model in run.models):
        for statement in lineage:
            earlier = block_of(statement)[: block_of(statement).index(statement)]
            stores = (
                node for each in earlier for node in ast.walk(each) if isinstance(getattr(node, "ctx", 0), ast.Store)
            )
            if name in (getattr(node, "id", "") for node in stores) and file.has_lines_of_its_own([statement]):
                yield size, name, file, statement
                break
