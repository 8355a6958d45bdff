"""Follows values and calls through a project by their names. Where it cannot tell two names apart, it takes both."""

from __future__ import annotations

import ast
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from dtype_autofix.source import flow_order
from dtype_autofix.source.expressions import last_name

_SCOPES = (*flow_order.FUNCTIONS, ast.Lambda)
_DEFINITIONS = (*flow_order.FUNCTIONS, ast.ClassDef)
_LIBRARIES = ("torch", "np", "numpy", "nn", "F")
_ADD_TO_A_CONTAINER = ("append", "extend", "insert", "add", "update", "setdefault", "put")
_RUN_WITH_THE_INSTANCE = ("forward", "__call__", "__getitem__", "__iter__", "__next__")


class Name(NamedTuple):
    function: Any
    """The one whose variable it is. None for the attributes and the global names of every file."""
    text: str


class Names:
    def __init__(self, nodes: Iterable[Any]) -> None:
        self.uses: defaultdict[Name, list[Any]] = defaultdict(list)
        self.bindings: defaultdict[Name, list[Any]] = defaultdict(list)
        """The targets and the parameters that give each name a value."""
        self.definitions: defaultdict[Name, list[Any]] = defaultdict(list)
        self._variables_of = functools.cache(_variables_of)
        self._aliases: dict[str, str] = {}
        nodes = list(nodes)
        for node in nodes:
            if isinstance(node, ast.ImportFrom):
                self._aliases.update({alias.asname: alias.name for alias in node.names if alias.asname})
        for node in nodes:
            if name := self.of(node):
                is_used = isinstance(getattr(node, "ctx", None), ast.Load)
                table = self.definitions if isinstance(node, _DEFINITIONS) else self.uses if is_used else self.bindings
                table[name].append(node)

    def of(self, node: Any) -> Name | None:
        if isinstance(node, ast.Attribute):
            return None if root_of(node) in _LIBRARIES else Name(None, node.attr)
        if not isinstance(node, (ast.Name, ast.arg, *_DEFINITIONS)):
            return None
        text = getattr(node, "id", None) or getattr(node, "arg", None) or node.name  # type: ignore[union-attr]
        if text in ("self", "cls", *_LIBRARIES):
            return None
        if isinstance(node, _DEFINITIONS) and isinstance(node.parent, ast.ClassDef):  # type: ignore[union-attr]
            return Name(None, text)
        scopes = (each for each in flow_order.ancestors(node) if isinstance(each, _SCOPES))
        function = next((each for each in scopes if text in self._variables_of(each)), None)
        return Name(function, text if function else self._aliases.get(text, text))

    def within(self, node: Any) -> set[Name]:
        return set(filter(None, map(self.of, ast.walk(node))))

    def holders_of(self, nodes: Iterable[Any], ends_at: Callable[[Any], bool], through_instances: bool) -> set[Name]:
        """The names that may hold these expressions' values, or something that is made from them.

        `ends_at` tells the calls whose results do not count. `through_instances` counts an object that returns one.
        """
        holders: set[Name] = set()
        waiting = list(nodes)
        while waiting:
            new = set(filter(None, self._destinations(waiting.pop(), ends_at, through_instances))) - holders
            holders |= new
            waiting += [use for name in new for use in self.uses[name]]
        return holders

    def _destinations(
        self, node: Any, ends_at: Callable[[Any], bool], through_instances: bool
    ) -> Iterator[Name | None]:
        for parent in flow_order.ancestors(node):
            if isinstance(parent, ast.Call) and node is not parent.func:
                yield from self._receivers(parent, node)
            if node is not getattr(parent, "func", None) and ends_at(parent):
                return
            if node in (getattr(parent, field, None) for field in ("value", "iter", "context_expr")):
                targets = [
                    *getattr(parent, "targets", ()),
                    *(getattr(parent, each, None) for each in ("target", "optional_vars")),
                ]
                yield from (name for target in targets for name in self._bound_by(target))
            if isinstance(parent, (ast.Return, ast.Yield, ast.YieldFrom)):
                function = next(each for each in flow_order.ancestors(parent) if isinstance(each, _SCOPES))
                yield self.of(function)
                if through_instances and getattr(function, "name", "") in _RUN_WITH_THE_INSTANCE:
                    yield self.of(function.parent)  # type: ignore[union-attr]
            if isinstance(parent, ast.stmt):
                return
            node = parent

    def _bound_by(self, target: Any) -> Iterator[Name | None]:
        if isinstance(target, (ast.Subscript, ast.Starred)):
            yield from self._bound_by(target.value)
        for part in getattr(target, "elts", ()):
            yield from self._bound_by(part)
        yield self.of(target)

    def _receivers(self, call: Any, argument: Any) -> Iterator[Name | None]:
        """Yield the parameters that an argument may become, and the container that it is put in."""
        method, callee = last_name(call.func), self.of(call.func)
        if method in _ADD_TO_A_CONTAINER:
            yield from self._bound_by(getattr(call.func, "value", None))
        if method in ("register_buffer", "setattr"):
            yield from (Name(None, str(each.value)) for each in call.args if isinstance(each, ast.Constant))
        called = list(self.definitions[callee]) if callee else []
        if callee and self.bindings[callee]:  # It may be any of the project's layers.
            called += [*self.definitions[Name(None, "forward")], *self.definitions[Name(None, "__call__")]]
        called += [
            each
            for kind in called
            if isinstance(kind, ast.ClassDef)
            for each in kind.body
            if getattr(each, "name", "") == "__init__"
        ]
        is_unpacked = any(isinstance(each, ast.Starred) for each in call.args) or getattr(argument, "arg", "") is None
        for signature in (each.args for each in called if not isinstance(each, ast.ClassDef)):
            parameters = [
                each for each in (*signature.posonlyargs, *signature.args, *signature.kwonlyargs) if self.of(each)
            ]
            if isinstance(argument, ast.keyword) and not is_unpacked:
                parameters = [each for each in parameters if each.arg == argument.arg]
            elif not is_unpacked:
                parameters = parameters[call.args.index(argument) :][:1]
            yield from map(self.of, parameters or [signature.vararg, signature.kwarg])

    def definitions_reached_from(self, names: Iterable[Name]) -> set[Any]:
        """The functions and classes that code may run if it uses these names."""
        seen: set[Name] = set()
        waiting = list(names)
        while waiting:
            if (name := waiting.pop()) not in seen and not name.text.endswith("__"):
                seen.add(name)
                waiting += [each for definition in self.definitions[name] for each in self._used_in(definition)]
                # A variable may hold a model, or a function.
                values = filter(None, map(value_bound_to, self.bindings[name]))
                waiting += [each for value in values for each in self.within(value) if self.definitions[each]]
        return {definition for name in seen for definition in self.definitions[name]}

    def _used_in(self, definition: Any) -> Iterator[Name]:
        nodes = (each for each in ast.walk(definition) if isinstance(getattr(each, "ctx", None), ast.Load))
        return filter(None, map(self.of, nodes))


def value_bound_to(target: Any) -> Any:
    """The expression that an assignment gives to a name, or None for a parameter, a loop's variable and the like."""
    parent = target.parent
    if isinstance(parent, (ast.Tuple, ast.List)):
        value = value_bound_to(parent)
        parts = getattr(value, "elts", ())
        return parts[parent.elts.index(target)] if len(parts) == len(parent.elts) else value
    return parent.value if isinstance(parent, (ast.Assign, ast.AnnAssign, ast.NamedExpr)) else None


def root_of(node: Any) -> str:
    """The first part of a dotted name."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return getattr(node, "id", "")


def _variables_of(function: Any) -> set[str]:
    nodes = [each for each in ast.walk(function) if each is not function]
    stored = {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    stored |= {each.arg for each in nodes if isinstance(each, ast.arg)}
    return stored.difference(*(each.names for each in nodes if isinstance(each, (ast.Global, ast.Nonlocal))))
