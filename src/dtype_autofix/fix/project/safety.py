"""Decides whether an edit that is only right for the run that was seen may be written.

Each answer errs towards no, which costs a longer edit, or a later one.
"""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dtype_autofix.edits.edit import Edit
from dtype_autofix.fix import records
from dtype_autofix.fix.files import SourceFiles
from dtype_autofix.fix.project import code, flags, names
from dtype_autofix.fix.project.names import Name
from dtype_autofix.fix.records import CandidateEdit, EditsAtTheCall, Form
from dtype_autofix.fix.runs import RecordedRun
from dtype_autofix.source import flow_order
from dtype_autofix.source.expressions import last_name

_REPLACES_LAYERS = re.compile(
    r"quantize_|quantization|[48]bit|add_module|set_submodule|weight_norm|spectral_norm|^prune$", re.IGNORECASE
)
_MARKS_OF_A_DISTRIBUTION = ("setup.py", "pyproject.toml")


class Project:
    def __init__(self, files: SourceFiles, run: RecordedRun) -> None:
        self.can_edit, self._files, self._run = files.can_edit, files, run

    def allows(self, option: EditsAtTheCall) -> bool:
        """Whether edits at a call do nothing wherever the program worked before."""
        if option.form is Form.SCRIPTABLE:
            return True
        nodes = [self._node_of(edit) for edit in option.edits]
        if not all(nodes):
            return False
        if option.form is Form.GUARDED:
            return not self._may_be_scripted
        call = _call_around(nodes[0])
        if option.form is Form.STOCK_LAYER:
            return isinstance(call, ast.Call) and self._is_always_of(call.func, option.layer_classes)
        has_always_failed = records.UnrepairedCall(option.instruction) not in self._run.unrepaired_calls
        # A function may have had callers that gave it something which is no tensor and no layer, and left no record.
        takes_arguments = any(self._names.within(each.args) for each in _functions_around(call))
        is_unvarying = self._varying.isdisjoint(self._names.within(call))
        return (
            has_always_failed
            and is_unvarying
            and not takes_arguments
            and self._is_settled(option.edits[0], option.dtype)
        )

    def knows_every_use(self, candidate: CandidateEdit) -> bool:
        """Whether the run has shown all that the program can do with the value of an expression."""
        if not (node := self._node_of(candidate.edit)) or not self._is_settled(candidate.edit, candidate.dtype):
            return False
        # Another float is cast as harmlessly as the one that was seen. None is not, and no float may become a mask.
        is_any_float_right = candidate.dtype in flags.FLOATS and not candidate.value.role.startswith("argument")
        if not (is_any_float_right or self._varying.isdisjoint(self._names.within(node))):
            return False
        holders = self._names.holders_of([node], self._is_a_repaired_call, through_instances=True)
        uses = [node, *(use for name in holders for use in self._names.uses[name])]
        if self._run.records.of_type(records.IndexingIsUnseen) and any(map(_is_in_an_indexing, uses)):
            return False
        return holders.isdisjoint(self._named_by_unrun_code) and not any(map(self._goes_to_a_varying_callee, uses))

    def _node_of(self, edit: Edit) -> Any:
        """None where the callers are not all in sight, as in a library."""
        is_a_distribution = any((self._files.folder / mark).exists() for mark in _MARKS_OF_A_DISTRIBUTION)
        is_public = is_a_distribution and (Path(edit.file).parent / "__init__.py").exists()
        return None if is_public else self._code.node_of(edit)

    def _is_settled(self, edit: Edit, dtype: str) -> bool:
        """Whether no code that did not run calls the edited line, and no flag gives it another dtype or layer."""
        if not self._reached_by_unrun_code.isdisjoint(flow_order.ancestors(self._node_of(edit))):
            return False
        words = set(re.findall(r"\w+", edit.before + edit.after))
        if "dtype" in words and (
            self._replaces_layers or any(name.text in words - {"dtype"} for name in self._varying)
        ):
            return False
        if dtype and dtype not in flags.FLOATS:
            return True
        is_relative = dtype and "dtype" in words
        return "float64" not in self._optional_dtypes if is_relative else self._optional_dtypes <= {dtype} & {"float32"}

    def _is_always_of(self, layer: Any, classes: tuple[str, ...]) -> bool:
        """Whether each value that the program gives to a name is a new layer of the first class, with the second."""
        if (name := self._names.of(layer)) is None or name in self._varying or self._replaces_layers:
            return False
        values = [names.value_bound_to(target) for target in self._names.bindings[name]]
        return bool(values) and all(_makes(value, classes) for value in values)

    def _is_a_repaired_call(self, node: Any) -> bool:
        """The result of that is the same with an edit before it."""
        if not (isinstance(node, ast.Call) or isinstance(getattr(node, "op", None), ast.MatMult)):
            return False
        *_, module = flow_order.ancestors(node)
        return code.spans_any(node, node, self._repaired_lines.get(module, ()))

    def _goes_to_a_varying_callee(self, node: Any) -> bool:
        calls = [each for each in flow_order.ancestors(node) if isinstance(each, ast.Call)]
        return any(self._names.of(each.func) in self._varying for each in calls if node not in ast.walk(each.func))

    @functools.cached_property
    def _code(self) -> code.ProjectCode:
        ran = (site for each in self._run.records.of_type(records.LinesRan) for site in each.sites)
        ended_at = (*self._run.error_sites, *(self._run.stop.sites if self._run.stop else ()))
        return code.ProjectCode(self._files.folder, self._files.changed(), ran, ended_at)

    @functools.cached_property
    def _names(self) -> names.Names:
        return names.Names(self._code.nodes())

    @functools.cached_property
    def _repaired_lines(self) -> dict[Any, set[int]]:
        by_file = code.lines_by_file(key.call.site for key in self._run.faults)
        return {self._code.trees.get(path): lines for path, lines in by_file.items()}

    @functools.cached_property
    def _words(self) -> set[str]:
        words = (
            last_name(each) or getattr(each, "arg", None) or getattr(each, "name", None) for each in self._code.nodes()
        )
        return set(filter(None, words)) | self._code.other_words

    @functools.cached_property
    def _may_be_scripted(self) -> bool:
        return any(
            "script" in word.lower().split("_") or word in ("jit", "fx", "to_torchscript") for word in self._words
        )

    @functools.cached_property
    def _replaces_layers(self) -> bool:
        setters = (each for each in self._code.nodes() if last_name(getattr(each, "func", None)) == "setattr")
        return any(map(_REPLACES_LAYERS.search, self._words)) or any(
            isinstance(each.args[-1], ast.Call) for each in setters if each.args
        )

    @functools.cached_property
    def _choices(self) -> list[Any]:
        """The expressions that give one of several values, other than numbers, words and devices."""
        arms = (arm for each in self._code.nodes() if isinstance(each, ast.IfExp) for arm in (each.body, each.orelse))
        lookups = (each for each in self._code.nodes() if isinstance(each, ast.Call) and flags.is_a_lookup(each))
        tables = (each for each in self._code.nodes() if isinstance(each, ast.Dict) and _is_of_classes_or_layers(each))
        return [each for each in (*arms, *lookups, *tables) if not _is_a_setting(each)]

    @functools.cached_property
    def _named_by_unrun_code(self) -> set[Name]:
        arms = (each for each in self._choices if isinstance(each.parent, ast.IfExp))
        in_arms = {name for arm in arms for name in self._names.within(arm)}
        return self._used_by(self._code.unrun) | in_arms | {Name(None, word) for word in self._code.other_words}

    def _used_by(self, statements: Iterable[Any]) -> set[Name]:
        nodes = (each for statement in statements for each in flow_order.own_nodes(statement))
        return set(
            filter(None, (self._names.of(each) for each in nodes if isinstance(getattr(each, "ctx", 0), ast.Load)))
        )

    @functools.cached_property
    def _reached_by_unrun_code(self) -> set[Any]:
        return self._names.definitions_reached_from(self._named_by_unrun_code)

    @functools.cached_property
    def _varying(self) -> set[Name]:
        """The names that may have another kind of value on another path through the program."""
        optional = self._code.conditional | self._code.unrun
        rebound = {
            name
            for name, targets in self._names.bindings.items()
            for target in targets * (len(targets) > 1)
            if flow_order.statement_of(target) in optional and not _is_a_setting(names.value_bound_to(target))
        }
        returned = [each.value for each in self._code.conditional if isinstance(each, ast.Return) and each.value]
        starts = [*self._choices, *returned, *(use for name in rebound for use in self._names.uses[name])]
        return rebound | self._names.holders_of(starts, lambda _: False, through_instances=False)

    @functools.cached_property
    def _optional_dtypes(self) -> set[str]:
        called = self._names.definitions_reached_from(self._used_by(self._code.conditional))
        optional = {*self._code.conditional, *self._code.unrun, *called, *self._choices}
        return flags.optional_dtypes(self._code, optional)


def _is_in_an_indexing(node: Any) -> bool:
    targets = getattr(flow_order.statement_of(node), "targets", ())
    return any(isinstance(each, ast.Subscript) for each in (*flow_order.ancestors(node), *targets))


def _functions_around(node: Any) -> list[Any]:
    return [each for each in flow_order.ancestors(node) if isinstance(each, (*flow_order.FUNCTIONS, ast.Lambda))]


def _call_around(node: Any) -> Any:
    """The call, the product or the assignment that an operand belongs to."""
    return next(each for each in flow_order.ancestors(node) if isinstance(each, (ast.Call, ast.BinOp, ast.stmt)))


def _makes(node: Any, classes: tuple[str, ...]) -> bool:
    """As `nn.Linear(2, 3).half()` does, and `AutoModel.from_pretrained(name)`."""
    while isinstance(node, ast.Call) and isinstance(getattr(node.func, "value", None), ast.Call):
        node = node.func.value  # type: ignore[attr-defined]
    maker = last_name(node.func) if isinstance(node, ast.Call) else ""
    is_the_class = maker in (classes[0], "from_pretrained", "from_config")
    return is_the_class and set(classes[1:]) <= set(map(last_name, ast.walk(node)))


def _is_a_setting(node: Any) -> bool:
    is_a_device = isinstance(node, ast.Call) and last_name(node.func) == "device"
    return is_a_device or isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and node.value is not None)


def _is_of_classes_or_layers(table: ast.Dict) -> bool:
    makers = (last_name(getattr(value, "func", value)) for value in table.values)
    return any(name[:1].isupper() and not (name.isupper() or name.endswith("Tensor")) for name in makers)
