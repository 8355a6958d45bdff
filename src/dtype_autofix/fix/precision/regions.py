"""Makes a run of statements compute in float32. Each cast does nothing unless it meets half precision."""

from __future__ import annotations

import ast
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from dtype_autofix.edits.edit import Edit
from dtype_autofix.fix.precision.statements import HALVES, RunFile, scope_of, simple_statements_in, unused_name
from dtype_autofix.fix.records import Lookup
from dtype_autofix.source import flow_order, writes
from dtype_autofix.source.expressions import last_name

WIDER = "{{torch}}.promote_types({}, {{torch}}.float32)"
_HALF = "({torch}.float16, {torch}.bfloat16)"
_PRODUCTS = re.compile(r" @ |mm\(|matmul|einsum|linear|conv|attention|dot\(")
_MAY_BE_SKIPPED = (ast.IfExp, ast.BoolOp, ast.ListComp, ast.DictComp, ast.GeneratorExp, ast.Lambda)
_DESCRIBE_A_TENSOR = ("shape", "size", "dim", "ndim", "numel", "device", "dtype", "is_cuda", "requires_grad")


def wider_dtype(code: str) -> str:
    """The template for an argument that is a half dtype. A variable may be None for another caller."""
    if code.endswith(".dtype") and not code.startswith("self."):
        return WIDER.format("{}")
    return "{torch}.float32" if code.endswith(HALVES) else f"{{torch}}.float32 if {{}} in {_HALF} else {code}"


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
            casts, trailer = self._casts_back(name := self._new_name("half_dtype"))
            header += [f"{name} = {dtype} if {dtype} in {_HALF} else None"] if casts or trailer else []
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
        edits, tensors, dtypes = [], [], []
        for node, lookup in self._inputs():
            if lookup.kind == "dtype":
                edits.append(self._file.wrap(node, wider_dtype(lookup.code)))
                dtypes += [lookup.code] * self._is_a_tensor_from_the_start([node])
            elif lookup.kind == "layer":
                name = self._new_name("output")
                edits.append(self._file.wrap(node, f"({name} := {{}}).to({WIDER.format(f'{name}.dtype')})"))
            elif not (lookup.kind == "parameter" and _is_elementwise(node.parent) and uses):  # Promotion does that.
                uses[lookup.code].append(node)
                tensors += [lookup.code] * (lookup.dtype in HALVES)
        hoisted: dict[str, tuple[str, str]] = {}
        for code, nodes in uses.items():
            test = (
                f'getattr({code}, "dtype", None) in {_HALF}' if _may_be_a_number(nodes) else f"{code}.dtype in {_HALF}"
            )
            is_one_value = code.isidentifier() and not self._may_change_before(code, nodes[-1])
            if is_one_value and self._is_a_tensor_from_the_start(nodes) and not any(map(_is_indexed_in_a_loop, nodes)):
                name = self._new_name(f"wide_{code.strip('_')}")
                hoisted[name] = code, test
                edits += [self._file.wrap(node, name) for node in nodes]
            else:
                parts = (node.parent if _is_indexed_in_a_loop(node) else node for node in nodes)
                edits += [self._file.wrap(each, f"({{}}.float() if {test} else {ast.unparse(each)})") for each in parts]
        certain = (
            code
            for code in tensors
            if self._is_a_tensor_from_the_start(uses[code]) and not _may_be_a_number(uses[code])
        )
        return _definitions_of(hoisted), edits, next(itertools.chain((f"{code}.dtype" for code in certain), dtypes), "")

    def _inputs(self) -> Iterator[tuple[Any, Lookup]]:
        """Yield the expressions through which half precision comes into the statements."""
        # Without autocast, a product refuses the half operand that another caller may give it.
        has_a_product = any(_PRODUCTS.search(ast.unparse(each)) for each in self._top)
        dtypes, made_here = (*HALVES, *["float32"] * (self._is_under_autocast and has_a_product)), set[str]()
        for statement in self._all:
            lookups = self._file.lookups_in(statement)
            for node in (
                each for each in flow_order.own_nodes(statement) if isinstance(getattr(each, "ctx", 0), ast.Load)
            ):
                lookup = lookups.get(ast.unparse(node))
                if not lookup or lookup.code in made_here or _is_upcast_already(node):
                    continue
                if lookup.kind == "dtype":
                    yield from [(node, lookup)] * (lookup.dtype in HALVES and _is_an_argument(node))
                elif lookup.kind == "layer":
                    result = lookup.dtype in HALVES and not self._is_under_autocast and _result_of_the_layer(node)
                    yield from [(result, lookup)] * bool(result)
                elif lookup.dtype in (HALVES if lookup.kind == "parameter" and "." in lookup.code else dtypes):
                    yield from [(node, lookup)] * _is_computed_with(node, statement, lookups)
            made_here |= _assigned_by(statement) if self._file.runs_of(statement) else set()

    def _is_a_tensor_from_the_start(self, uses: list[Any]) -> bool:
        """Whether it is used on every path, so that it may be read before the statements."""
        always_run = (
            use for use in uses if not any(type(each) in _MAY_BE_SKIPPED for each in flow_order.ancestors(use))
        )
        before_any_exit = itertools.takewhile(lambda each: not _may_exit_inside(each), self._top)
        return not set(before_any_exit).isdisjoint(map(flow_order.statement_of, always_run))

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
        name = unused_name(wanted, self._words)
        self._words.add(name)
        return name


def names_used_after(statement: Any) -> set[str]:
    """Those that the rest of its function reads. Other functions may read a module's."""
    later: list[Any] = list(flow_order.from_here_on(statement))[len(simple_statements_in([statement])) :]
    if isinstance(scope := scope_of(statement), ast.Module):
        later += [each for each in ast.walk(scope) if isinstance(each, ast.stmt) and scope_of(each) is not scope]
    nodes = (node for each in later for node in flow_order.own_nodes(each))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def _may_exit_inside(statement: Any) -> bool:
    """As `if x is None: return` does."""
    return any(
        isinstance(each, (ast.Return, ast.Continue, ast.Break)) for each in simple_statements_in([statement])[1:]
    )


def _assigned_by(statement: Any) -> set[str]:
    nodes: Iterator[Any] = flow_order.own_nodes(statement)
    return {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}


def _definitions_of(hoisted: dict[str, tuple[str, str]]) -> list[str]:
    """The lines for the float32 variables, each of which has its input and that one's test. Many share a line."""
    if len(hoisted) > 2 and all(test.startswith(code) for code, test in hoisted.values()):
        inputs = ", ".join(code for code, _ in hoisted.values())
        return [f"{', '.join(hoisted)} = [t.float() if t.dtype in {_HALF} else t for t in ({inputs})]"]
    return [f"{name} = {code}.float() if {test} else {code}" for name, (code, test) in hoisted.items()]


def _may_be_a_number(uses: list[Any]) -> bool:
    """Whether it is a function's parameter or an attribute, and only operators such as `*` are applied to it."""
    code, nodes = ast.unparse(uses[0]), list(ast.walk(scope_of(uses[0])))
    if code.isidentifier() and not any(isinstance(each, ast.arg) and each.arg == code for each in nodes):
        return False
    if any(isinstance(each, ast.Attribute) and ast.unparse(each.value) == code for each in nodes):
        return False
    return all(_is_elementwise(each.parent) or isinstance(each.parent, (ast.AugAssign, ast.UnaryOp)) for each in uses)


def _is_indexed_in_a_loop(node: Any) -> bool:
    """Then a cast of the whole would be repeated for each part."""
    is_in_a_loop = any(isinstance(each, (ast.For, ast.While)) for each in flow_order.ancestors(node))
    return is_in_a_loop and isinstance(node.parent, ast.Subscript) and node.parent.value is node


def _is_upcast_already(node: Any) -> bool:
    tests = (each.test for each in flow_order.ancestors(node) if isinstance(each, ast.IfExp))
    callees = (last_name(getattr(each, "func", None)) for each in flow_order.ancestors(node))
    is_cast = last_name(node.parent) in ("float", "double")
    return is_cast or "promote_types" in callees or any("dtype" in ast.unparse(each) for each in tests)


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
