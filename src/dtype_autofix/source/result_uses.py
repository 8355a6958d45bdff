"""Follows the result of one call through the rest of its function, for the uses that tell a view from a copy."""

from __future__ import annotations

import ast
import functools
from typing import Any, NamedTuple

from dtype_autofix.source import flow_order, writes
from dtype_autofix.source.expressions import last_name

ATTRIBUTES_FOR_BYTES = frozenset(["tobytes", "tostring", "tofile", "view", "data", "ctypes", "nbytes"])
FUNCTIONS_FOR_BYTES = frozenset(["bytes", "bytearray", "memoryview", "frombuffer", "write", "sendall", "b64encode"])
_VIEW_FUNCTIONS = ("asarray", "ascontiguousarray", "view_as_real")
_TENSOR_FUNCTIONS = ("from_numpy", "as_tensor")
_COPYING_FUNCTIONS = ("array", "stack", "vstack", "hstack", "concatenate", "list", "tuple")
_COPYING_METHODS = ("copy", "values", "items", "pop", "get")


class Result(NamedTuple):
    """What an expression has in common with the call's result."""

    is_an_array: bool
    is_a_view: bool = True
    """Otherwise it only has the dtype, as a copy or a list of results does."""

    def copied(self) -> Result:
        return self._replace(is_a_view=False)


class Uses:
    def __init__(self, call: Any, result: Result) -> None:
        self.takes_the_bytes = self.writes_to_it = self.writes_to_an_array = False
        self.written_before_a_use: list[Any] = []
        """The variables that are changed in place while the result is still needed."""
        self.returned: Result | None = None
        self._call, self._result = call, result
        self._names: dict[str, tuple[Result, list[Any]]] = {}
        """Each variable that holds the result, with what has been written since it was bound."""
        self._roots: dict[str, Any] = {}
        """Each variable that has been bound since the call, with the earlier one that it is a view of, or None."""

        start = next(each for each in flow_order.ancestors(call) if isinstance(each, (ast.stmt, ast.Lambda)))
        for statement in [start] if isinstance(start, ast.Lambda) else flow_order.from_here_on(start):
            self._read(statement)
            self._write(statement)
            self._bind(statement)

    def _read(self, statement: Any) -> None:
        for node in flow_order.own_nodes(statement):
            for generator in getattr(node, "generators", ()):
                self._assign(generator.target, generator.iter)
            if isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Load):
                self.written_before_a_use += self._names.get(ast.unparse(node), (None, []))[1]
            if (taken := _operand_taken_as_bytes(node)) and (result := self._result_in(taken)):
                self.takes_the_bytes |= result.is_an_array
            if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("append", "extend") and node.args:
                self._hold(node.func.value, self._result_in(node.args[0]))  # type: ignore[attr-defined]
        if isinstance(statement, (ast.Return, ast.Lambda)):
            value = statement.body if isinstance(statement, ast.Lambda) else statement.value
            self.returned = self._result_in(value) or self.returned

    def _write(self, statement: Any) -> None:
        for target in writes.targets_of(statement):
            if result := self._result_in(target):  # The array is read-only, so a write to it raises by itself.
                self.writes_to_it |= result.is_a_view and not result.is_an_array
                self.writes_to_an_array |= result.is_a_view and result.is_an_array
            elif root := self._root_of(target):
                for result, written in self._names.values():
                    written += [root] * result.is_a_view

    def _bind(self, statement: Any) -> None:
        if isinstance(statement, ast.For):
            self._assign(statement.target, statement.iter)
        elif isinstance(statement, (ast.Assign, ast.AnnAssign)) and statement.value:
            for target in getattr(statement, "targets", None) or [statement.target]:  # type: ignore[union-attr]
                self._assign(target, statement.value)

    def _assign(self, target: Any, value: Any) -> None:
        if isinstance(target, (ast.Tuple, ast.List)):
            values = value.elts if len(getattr(value, "elts", ())) == len(target.elts) else [value] * len(target.elts)
            for pair in zip(target.elts, values):
                self._assign(*pair)
        elif isinstance(target, ast.Subscript):
            # An array or a tensor would convert the values, so only a dictionary's key counts.
            is_a_key = not any(isinstance(each, ast.Slice) for each in ast.walk(target.slice))
            self._hold(target.value, self._result_in(value) if is_a_key else None)
        else:
            name, result = ast.unparse(target), self._result_in(value)
            self._roots[name] = self._root_of(value)
            self._names.pop(name, None)
            self._names.update({name: (result, [])} if result else {})

    def _hold(self, container: Any, result: Result | None) -> None:
        if result:
            self._names.setdefault(ast.unparse(container), (result.copied(), []))

    def _root_of(self, node: Any) -> Any:
        root = writes.root_of(node)
        return root and self._roots.get(ast.unparse(root), root)

    def _result_in(self, node: Any) -> Result | None:
        """What the expression's value has in common with the result. None if it is another value."""
        if node is self._call:
            return self._result
        if isinstance(node, (ast.Name, ast.Attribute)) and (name := ast.unparse(node)) in self._names:
            return self._names[name][0]
        if isinstance(node, ast.Subscript) or getattr(node, "attr", "") in writes.VIEW_ATTRIBUTES:
            return self._result_in(node.value)
        if isinstance(node, ast.IfExp):
            return self._result_in(node.body) or self._result_in(node.orelse)
        if isinstance(node, ast.Call):
            return self._result_of_a_call(node)
        items = {ast.List: "elts", ast.Tuple: "elts", ast.Dict: "values", ast.ListComp: "elt", ast.DictComp: "value"}
        held = getattr(node, items[type(node)]) if type(node) in items else []
        result = next(filter(None, map(self._result_in, held if isinstance(held, list) else [held])), None)
        return result and result.copied()

    def _result_of_a_call(self, call: Any) -> Result | None:
        name = last_name(call.func)
        if result := self._result_in(getattr(call.func, "value", None)):
            is_a_view = name in writes.VIEW_METHODS and not (name == "flatten" and result.is_an_array)
            return result if is_a_view else result.copied() if name in (*_COPYING_METHODS, "flatten") else None
        result = self._result_in(call.args[0]) if call.args else None
        return result and converted(call, result)


@functools.lru_cache(maxsize=1024)
def of(call: Any, result: Result) -> Uses:
    return Uses(call, result)


def converted(call: Any, operand: Result) -> Result | None:
    """What a function of NumPy or torch makes of it. With a dtype of its own, the program has said what it wants."""
    name = last_name(call.func)
    if any(each.arg == "dtype" for each in call.keywords) or (name.endswith("array") and call.args[1:]):
        return None
    if name in _TENSOR_FUNCTIONS:
        return operand._replace(is_an_array=False)
    return operand if name in _VIEW_FUNCTIONS else operand.copied() if name in _COPYING_FUNCTIONS else None


def _operand_taken_as_bytes(node: Any) -> Any:
    if isinstance(node, ast.Call):
        return node.args[0] if last_name(node.func) in FUNCTIONS_FOR_BYTES and node.args else None
    if getattr(node, "attr", "") not in ATTRIBUTES_FOR_BYTES:
        return None
    is_text = any(each.arg == "sep" for each in getattr(node.parent, "keywords", ()))
    return None if is_text else node.value
