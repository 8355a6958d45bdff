"""The edits that may mend a finding, the smallest first. They are chosen from what the shadows have shown."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dtype_autofix.core.callsites import CallSite
from dtype_autofix.edits.edit import Edit
from dtype_autofix.fix.precision import library_layers
from dtype_autofix.fix.precision.regions import WIDER, Region, wider_dtype
from dtype_autofix.fix.precision.statements import HALVES, RunFile, scope_of, simple_statements_in
from dtype_autofix.recording.findings import Symptom
from dtype_autofix.recording.sinks import Records
from dtype_autofix.source import flow_order, writes
from dtype_autofix.source.flow_order import block_of

FileAt = Callable[[CallSite], "RunFile | None"]
_REASONS = {
    "overflow": "These values overflow {}, so they are computed in float32.",
    "nan": "Rounding to {} makes a NaN of this, so it is computed in float32.",
    "zero_constant": "The small constant is 0 in {}, so this is computed in float32.",
    "whole_numbers_rounded": "{} cannot tell these whole numbers apart, so this is computed in float32.",
    "updates_lost": "{} would round these small updates away, so they are added in float32.",
    "precision_lost": "What follows amplifies the rounding of {}, so this is computed in float32.",
}
_MOST_STATEMENTS = 12


def for_a_finding(symptom: Symptom, file_at: FileAt, records: Records) -> Iterator[list[Edit]]:
    place, blame = symptom.location, getattr(symptom, "blame", None)
    if symptom.kind not in _REASONS or symptom.caused_by_dtype is False or place.is_backward:
        return
    dtype = blame.dtype if blame else symptom.dtype
    reason = _REASONS[symptom.kind].format(dtype)
    if place.library and place.layer:
        yield from library_layers.kept_in_float32(place, dtype, file_at, records)
    if (file := file_at(place.site)) and (statement := file.statement_at(place.site.line)):
        roundings = [blame.rounded_at, *blame.also_rounded_at] if blame else [place]
        starts = [(file_at(each.site), each.site.line) for each in roundings if not each.is_backward]
        rounded = [(own, own.statement_at(line)) for own, line in starts if own]
        if symptom.kind not in ("overflow", "zero_constant"):
            yield from (edits for pair in [*rounded, (file, statement)] if pair[1] for edits in _buffers_kept(*pair))
        if symptom.kind == "updates_lost":
            yield from _totals_widened(file, statement, dtype)
        calls_a_model = place.library and any(
            each.kind == "layer" and each.dtype for each in file.lookups_in(statement).values()
        )
        if not calls_a_model:
            yield from _regions(file, statement, [pair for pair in rounded if pair[1]], symptom.kind, reason)
    if place.is_in_stock_code and place.layer and not place.library:
        yield from library_layers.kept_in_float32(place, dtype, file_at, records)


def _regions(
    file: RunFile, last: Any, rounded: list[tuple[RunFile, Any]], kind: str, reason: str
) -> Iterator[list[Edit]]:
    nearby = [each for own, each in rounded if own is file and scope_of(each) is scope_of(last)]
    if rounded and rounded[0][1] not in nearby:  # Then the value has to stay wide on its way there.
        for count in 1, len(rounded):
            own, nearest = rounded[0]
            together = [each for other, each in rounded[:count] if other is own and scope_of(each) is scope_of(nearest)]
            yield Region(own, _covering(together)).edits(reason, casts_back=False)
    smallest, larger = (_until_it_fits(file, _covering([last, *starts]), kind) for starts in (nearby[:1], nearby))
    block = block_of(larger[0])
    rest = _until_a_layer(file, block[block.index(larger[0]) :], len(larger))
    backwards = block[: block.index(rest[-1]) + 1][::-1]
    body = _until_a_layer(file, backwards, len(rest))[::-1]
    for statements in smallest, larger, rest, body:
        yield Region(file, statements).edits(reason, casts_back=True)
    for statements in smallest, larger, body:
        yield Region(file, statements).edits(reason, casts_back=False)


def _covering(statements: Sequence[Any]) -> list[Any]:
    """The shortest run of one block that holds them all."""
    lineages = [
        [each, *(above for above in flow_order.ancestors(each) if isinstance(above, ast.stmt))] for each in statements
    ]
    for candidate in lineages[0]:
        block = block_of(candidate)
        places = [next((block.index(each) for each in lineage if each in block), None) for lineage in lineages]
        if None not in places and not _is_an_elif(candidate):
            return block[min(places) : max(places) + 1]  # type: ignore[type-var, operator]
    return list(statements[:1])


def _is_an_elif(statement: Any) -> bool:
    return isinstance(statement, ast.If) and statement.col_offset == getattr(statement.parent, "col_offset", None)  # type: ignore[attr-defined]


def _until_it_fits(file: RunFile, statements: list[Any], kind: str) -> list[Any]:
    """Take in the statements that use a value which a cast back would spoil."""
    block = block_of(statements[0])
    first, last, spoilt = block.index(statements[0]), block.index(statements[-1]), set[str]()
    for index, statement in enumerate(block[first : first + _MOST_STATEMENTS], first):
        names = [each for each in ast.walk(statement) if isinstance(each, ast.Name)]
        if any(each.id in spoilt and isinstance(each.ctx, ast.Load) for each in names):
            last = max(last, index)
        if index <= last:
            results = [result for each in simple_statements_in([statement]) for result in file.results_of(each)]
            does_not_fit = any(
                each.is_too_large or (each.is_too_small and kind in ("zero_constant", "nan")) for each in results
            )
            assigned = {each.id for each in names if isinstance(each.ctx, ast.Store)}
            spoilt = spoilt | assigned if does_not_fit else spoilt - assigned
    return block[first : last + 1]


def _until_a_layer(file: RunFile, statements: list[Any], least: int) -> list[Any]:
    """The first statements, as far as they only compute."""
    for index, statement in enumerate(statements[least:_MOST_STATEMENTS], least):
        calls_a_layer = any(
            each.kind == "layer" and each.dtype and each.code != "self" for each in file.lookups_in(statement).values()
        )
        if calls_a_layer or not isinstance(statement, (ast.Assign, ast.AugAssign, ast.Return, ast.If)):
            return statements[:index]
    return statements[: max(least, _MOST_STATEMENTS)]


def _totals_widened(file: RunFile, update: Any, dtype: str) -> Iterator[list[Edit]]:
    """Create a total or an average in float32."""
    targets = [
        *getattr(update, "targets", ()),
        *(each for node in ast.walk(update) for each in writes.written_by(node)),
    ]
    for code in dict.fromkeys(ast.unparse(root) for root in map(writes.root_of, targets) if root):
        edits = []
        for creation in ast.walk(file.tree if "." in code else scope_of(update)):
            is_a_creation = isinstance(creation, ast.Assign) and code in map(ast.unparse, creation.targets)
            if (
                is_a_creation
                and creation is not update
                and any(each.dtype in HALVES for each in file.results_of(creation))
            ):
                comment = [f"# A total in {dtype} stops moving once its updates are small beside it."]
                named = [each.value for each in getattr(creation.value, "keywords", ()) if each.arg == "dtype"]  # type: ignore[attr-defined]
                widened = [] if named else [f"{code} = {code}.to({WIDER.format(f'{code}.dtype')})"]
                edits += [
                    *file.surround([creation], comment, widened),
                    *(file.wrap(each, wider_dtype(ast.unparse(each))) for each in named),
                ]
        yield list(filter(None, edits))


def _buffers_kept(file: RunFile, statement: Any) -> Iterator[list[Edit]]:
    """Keep a module's buffers out of a cast of the model, such as `half()`."""
    method = scope_of(statement)
    buffers = [
        each.code for each in file.lookups_in(statement).values() if each.kind == "buffer" and each.dtype in HALVES
    ]
    buffers = [each for each in buffers if re.fullmatch(r"self\.\w+", each)]
    siblings = getattr(getattr(method, "parent", None), "body", ())
    if buffers and siblings and all(getattr(each, "name", "") != "_apply" for each in siblings):
        lines = [
            f"# Rounding spoils {' and '.join(buffers)}, so a cast of the model to half precision leaves that out.",
            *(f"{each[5:]} = {each}" for each in buffers),
            "super()._apply(*args, **kwargs)",
            f"if {buffers[0]}.dtype in ({{torch}}.float16, {{torch}}.bfloat16):",
            *(f"{{step}}{each} = {each[5:]}.to({each}.device, {{torch}}.float32)" for each in buffers),
            "return self",
        ]
        yield file.surround(
            [method], ["def _apply(self, *args, **kwargs):", *(f"{{step}}{each}" for each in lines), ""]
        )
