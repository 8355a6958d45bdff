"""The fix for an operator or a function that the user's own statement called."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from types import FrameType
from typing import Any

from dtype_autofix.edits.casts import LONGEST_QUOTE, Cast, quoted
from dtype_autofix.source import expressions, stack
from dtype_autofix.source.statements import Statement


def fix_of_the_statement(casts: list[Cast]) -> str:
    """Empty unless every operand that was cast stands in the statement."""
    user = stack.users_frame()
    node, callee = expressions.running_in(Statement.of(user)), stack.callee_of(user)
    pairs = list(_operands(node, callee)) if callee else []
    codes = {id(cast.tensor): cast.code for cast in casts}
    odd = {written: codes[id(value)] for written, value in pairs if id(value) in codes}
    if not odd or len(codes) > len({id(value) for written, value in pairs if written in odd}):
        return ""
    keywords = {keyword.value: keyword.arg for keyword in getattr(node, "keywords", ())}
    if all(written in keywords and quoted(written) for written in odd):
        return f"pass {' and '.join(f'{keywords[each]}={quoted(each)}{code}' for each, code in odd.items())}."
    short = [f"{quoted(each)}{code} in place of {quoted(each)}" for each, code in odd.items() if quoted(each)]
    whole = ast.unparse(ast.fix_missing_locations(_with_casts(node, odd)))
    if len(whole) <= LONGEST_QUOTE + sum(map(len, odd.values())):
        return f"write {whole}."
    return f"write {', and '.join(short)}." if len(short) == len(odd) else ""


def _operands(node: Any, callee: FrameType) -> Iterator[tuple[Any, Any]]:
    """Pairs the parts of an expression with their values, if it is the expression that called `callee`."""
    name, values = callee.f_code.co_name.rpartition(".")[2], stack.variables_of(callee)
    names = callee.f_code.co_varnames[: callee.f_code.co_argcount]
    args = values.get("args", ()) if not names else [values.get(each) for each in names]
    kwargs = values.get("kwargs", {}) if not names else values
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult) and "matmul" in name:
        yield from zip((node.left, node.right), args)
    elif isinstance(node, ast.Assign) and name == "__setitem__":
        yield node.value, args[2]
    elif isinstance(node, ast.Call) and not any(isinstance(each, ast.Starred) for each in node.args):
        written = getattr(node.func, "attr", None) or getattr(node.func, "id", "?")
        if name.rpartition("linalg_")[2].rpartition("fft_")[2].rpartition("special_")[2] == written:
            is_a_method = names[:1] == ("self",) or callee.f_code.co_name.startswith("Tensor.")
            has_a_receiver = is_a_method and isinstance(node.func, ast.Attribute) and len(node.args) < len(args)
            yield from zip([node.func.value, *node.args] if has_a_receiver else node.args, args)  # type: ignore[attr-defined]
            yield from ((keyword.value, kwargs.get(keyword.arg or "")) for keyword in node.keywords)


def _with_casts(node: Any, codes: dict[Any, str]) -> Any:
    """A copy, since the file's tree serves every notice."""
    if isinstance(node, list):
        return [_with_casts(each, codes) for each in node]
    if not isinstance(node, ast.AST):
        return node
    if node in codes:
        return ast.parse(f"({ast.unparse(node)}){codes[node]}", mode="eval").body
    return type(node)(**{field: _with_casts(value, codes) for field, value in ast.iter_fields(node)})
