"""Makes a run of statements compute in float32. In a float32 or float64 program, each of the casts does nothing."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from dtype_autofix.edits.edit import Edit
from dtype_autofix.fix.precision.statements import HALVES, RunFile, scope_of, simple_statements_in
from dtype_autofix.source import flow_order, writes

WIDER = "{{torch}}.promote_types({}, {{torch}}.float32)"
_MAY_BE_SKIPPED = (ast.IfExp, ast.BoolOp, ast.ListComp, ast.DictComp, ast.GeneratorExp, ast.Lambda)
_DESCRIBE_A_TENSOR = ("shape", "size", "dim", "ndim", "numel", "device", "dtype", "is_cuda", "requires_grad")


def device_type_of(tensor: str) -> str:
    """Autocast refuses these two devices."""
    return f'{tensor}.device.type if {tensor}.device.type not in ("meta", "mps") else "cpu"'


class Region:
    def __init__(self, file: RunFile, statements: Sequence[Any]) -> None:
        self._file, self._top, self._all = file, statements, simple_statements_in(statements)
        self._is_under_autocast = any(run.is_under_autocast for each in self._all for run in file.runs_of(each))
        self._words = set(re.findall(r"\w+", "\n".join(file.lines)))

    def edits(self, comment: str, casts_back: bool) -> list[Edit]:
        """There are none if the statements cannot be edited, or have nothing to widen."""
        if not self._file.has_lines_of_its_own(self._top):
            return []
        header, (definitions, edits, dtype) = [f"# {comment}"], self._upcasts()
        if not (definitions or edits or self._is_under_autocast):
            return []
        trailer: list[str] = []
        if casts_back and dtype:
            root = re.match(r"\w+", dtype)[0]  # type: ignore[index]
            if any(root in _assigned_by(each) for each in self._all):
                header.append(f"{(saved := self._new_name('input_dtype'))} = {dtype}")
                dtype = saved
            casts, trailer = self._casts_back(dtype)
            edits += casts
        indented = None
        if self._is_under_autocast:
            if not (tensor := self._a_tensor_at_the_start()):
                return []
            device = self._new_name("device_type")
            header += [f"{device} = {device_type_of(tensor)}", f"with {{torch}}.autocast({device}, enabled=False):"]
            indented = len(header)
        edits += self._file.surround(self._top, header + definitions, trailer, indented)
        return [] if None in edits else list(filter(None, edits))

    def _upcasts(self) -> tuple[list[str], list[Edit | None], str]:
        """Return the lines that define float32 variables, the edits of the inputs, and code for their half dtype."""
        uses: defaultdict[str, list[Any]] = defaultdict(list)
        edits, dtypes, outputs, made_here = [], [], [], set[str]()
        for statement in self._all:
            lookups = self._file.lookups_in(statement)
            for node in flow_order.own_nodes(statement):
                lookup = lookups.get(code := ast.unparse(node)) if isinstance(node, ast.expr) else None
                if not lookup or lookup.dtype not in HALVES or code in made_here or not isinstance(node.ctx, ast.Load):
                    continue
                if lookup.kind == "dtype" and _is_an_argument(node):
                    is_written_out = code.endswith(HALVES)
                    edits.append(self._file.wrap(node, "{torch}.float32" if is_written_out else WIDER.format("{}")))
                    dtypes.append(code)
                elif lookup.kind == "layer" and not self._is_under_autocast and (result := _result_of_the_layer(node)):
                    name = self._new_name("output")
                    edits.append(self._file.wrap(result, f"({name} := {{}}).to({WIDER.format(f'{name}.dtype')})"))
                    outputs += [f"{name}.dtype"] * (statement in self._top)
                elif lookup.kind not in ("dtype", "layer") and _is_computed_with(node, statement, lookups):
                    is_promoted_anyway = lookup.kind == "parameter" and _is_elementwise(node.parent)
                    uses[code] += [] if is_promoted_anyway and any(uses.values()) else [node]
            made_here |= _assigned_by(statement) if self._file.runs_of(statement) else set()
        definitions = []
        for code, nodes in uses.items():
            upcast = f".to({WIDER.format(f'{code}.dtype')})"
            is_one_value = len(nodes) > 1 and code.isidentifier() and not self._may_change_before(code, nodes[-1])
            if is_one_value and self._is_a_tensor_from_the_start(nodes):
                definitions.append(f"{(name := self._new_name(f'wide_{code}'))} = {code}{upcast}")
                edits += [self._file.wrap(node, name) for node in nodes]
            else:
                edits += [self._file.wrap(node, f"{{}}{upcast}") for node in nodes]
        inputs = [f"{code}.dtype" for code, nodes in uses.items() if nodes and self._is_a_tensor_from_the_start(nodes)]
        return definitions, edits, next(iter(inputs + dtypes + outputs), "")

    def _is_a_tensor_from_the_start(self, uses: list[Any]) -> bool:
        """Whether it is used on every path, so that it may be read before the statements."""
        always_run = (
            use for use in uses if not any(type(each) in _MAY_BE_SKIPPED for each in flow_order.ancestors(use))
        )
        return any(flow_order.statement_of(use) in self._top for use in always_run)

    def _may_change_before(self, name: str, use: Any) -> bool:
        """On any path, also one that did not run."""
        last = self._all.index(flow_order.statement_of(use))
        has_a_loop = any(isinstance(each, (ast.For, ast.While)) for each in self._all)
        earlier = self._all if has_a_loop else self._all[:last]
        is_written = any(next(writes.targets_of(each), None) for each in self._all)
        return is_written or any(name in _assigned_by(each) for each in earlier)

    def _casts_back(self, dtype: str) -> tuple[list[Edit | None], list[str]]:
        """Cast what was in half precision and is used afterwards."""
        edits, lines, needed = [], dict[str, str](), names_used_after(self._top[-1])
        for index, statement in enumerate(self._all):
            results = self._file.results_of(statement) if isinstance(statement, (ast.Assign, ast.Return)) else []
            if not any(each.dtype in HALVES for each in results) or isinstance(
                statement.value, (ast.Tuple, ast.List, ast.Dict)
            ):
                continue
            later = {
                each.id for other in self._all[index + 1 :] for each in ast.walk(other) if isinstance(each, ast.Name)
            }
            names = _assigned_by(statement)
            is_to_an_attribute = any(isinstance(each, ast.Attribute) for each in getattr(statement, "targets", ()))
            if isinstance(statement, ast.Return) or is_to_an_attribute or (len(names) == 1 and names <= needed - later):
                edits.append(self._file.wrap(statement.value, f"{{}}.to({dtype})"))
                lines = {name: line for name, line in lines.items() if name not in names}
            elif not any(each.is_too_large for each in results) and not isinstance(self._top[-1], ast.Return):
                lines.update({name: f"{name} = {name}.to({dtype})" for name in sorted(names & needed)})
        return edits, list(lines.values())

    def _a_tensor_at_the_start(self) -> str:
        statement = next((each for each in self._all if self._file.runs_of(each)), self._all[0])
        lookups = self._file.lookups_in(statement)
        codes = (
            ast.unparse(each)
            for each in flow_order.own_nodes(statement)
            if isinstance(getattr(each, "ctx", 0), ast.Load)
        )
        return next((code for code in codes if code in lookups and lookups[code].kind not in ("dtype", "layer")), "")

    def _new_name(self, wanted: str) -> str:
        self._words.add(
            name := next(
                each for each in (wanted, *(f"{wanted}_{n}" for n in range(2, 999))) if each not in self._words
            )
        )
        return name


def names_used_after(statement: Any) -> set[str]:
    """Those that the rest of its function reads. Other functions may read a module's."""
    later: list[Any] = list(flow_order.from_here_on(statement))[len(simple_statements_in([statement])) :]
    if isinstance(scope := scope_of(statement), ast.Module):
        later += [each for each in ast.walk(scope) if isinstance(each, ast.stmt) and scope_of(each) is not scope]
    nodes = (node for each in later for node in flow_order.own_nodes(each))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def _assigned_by(statement: Any) -> set[str]:
    nodes: Iterator[Any] = flow_order.own_nodes(statement)
    return {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}


def _is_an_argument(node: Any) -> bool:
    return isinstance(node.parent, ast.keyword) or node in getattr(node.parent, "args", ())


def _is_elementwise(node: Any) -> bool:
    return isinstance(node, ast.BinOp) and not isinstance(node.op, ast.MatMult)


def _is_computed_with(node: Any, statement: Any, lookups: dict[str, Any]) -> bool:
    """Not if it is only described, tested, written to, or given to a layer."""
    parent = node.parent
    if getattr(parent, "attr", "") in _DESCRIBE_A_TENSOR or (
        isinstance(parent, ast.Compare) and isinstance(parent.ops[0], (ast.Is, ast.IsNot))
    ):
        return False
    if any(node in ast.walk(target) for each in flow_order.own_nodes(statement) for target in writes.written_by(each)):
        return False
    callees = (lookups.get(ast.unparse(each.func)) for each in flow_order.ancestors(node) if isinstance(each, ast.Call))
    return not any(each and each.kind == "layer" and each.dtype in HALVES for each in callees)


def _result_of_the_layer(callee: Any) -> Any:
    """The expression for the tensor that a layer's call gives, if the same statement computes with that."""
    node = callee.parent
    if getattr(node, "func", None) is not callee:
        return None
    while type(node.parent).__name__ == "Attribute" and getattr(node.parent.parent, "func", None) is not node.parent:
        node = node.parent  # As in `model(ids).logits`.
    return node if isinstance(node.parent, (ast.BinOp, ast.Attribute, ast.Call)) else None
