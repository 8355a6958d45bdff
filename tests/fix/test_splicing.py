"""An edit changes its expression and no other byte."""

import ast
import codecs
import random

import pytest

from dtype_autofix.edits import syntax
from dtype_autofix.fix import splicing

pytestmark = pytest.mark.no_torch
ATOMS = ["x", "été", "1", "2.5", "'é'", '"#("', "self.w", "f()", "[]"]
FORMS = [
    *("{} + {}", "{} @ {}", "-{}", "not {}", "{} ** {}", "({})", "( {} )", "{} if {} else {}", "{} < {}", "{} and {}"),
    *("f({})", "f({}, key={})", "f(*{})", "({}).T", "x[{}]", "x[{}:, {}]", "({}, {})", "[{}, {}]", "(lambda: {})"),
    *(
        "(w := {})",
        "f({} for y in z)",
        "[{} for y in z]",
        "({}  # é, (\n\t+ {})",
        "f(\n  {},\n)",
        "f'{{x + 1}} {{x!r}}'",
    ),
]


def expression(rng, depth):
    form = rng.choice(FORMS if depth else ATOMS)
    return form.format(*(expression(rng, rng.randrange(depth)) for _ in range(form.count("{}"))))


def edits_in(text, choose, template="{}.cast()"):
    """The tree, and the edit for each of the chosen expressions that has one."""
    tree = ast.parse(text)
    for node in ast.walk(tree):
        for child in ast.iter_child_nodes(node):
            child.parent = node
    nodes = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.expr) and not isinstance(node, (ast.Starred, ast.Slice, ast.FormattedValue))
        if isinstance(getattr(node, "ctx", ast.Load()), ast.Load) and not isinstance(node.parent, ast.JoinedStr)
    ]
    edits = {node: syntax.edit_of("train.py", text.split("\n"), node, template) for node in choose(nodes)}
    return tree, {node: edit for node, edit in edits.items() if edit}


class WithCasts(ast.NodeTransformer):
    def __init__(self, nodes):
        self.nodes = nodes

    def visit(self, node):
        self.generic_visit(node)
        return ast.Call(ast.Attribute(node, "cast", ast.Load()), [], []) if node in self.nodes else node


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_an_edit_of_any_expression_parses_keeps_its_meaning_and_changes_no_other_byte():
    rng, edited = random.Random(0), 0
    for _ in range(1500):
        encoding, line_end = rng.choice(["utf-8", "utf-8-sig", "latin-1"]), rng.choice(["\n", "\r\n"])
        header = "# coding: latin-1\n" if encoding == "latin-1" else ""
        text = f"{header}# é\x0c\nif x:\n\tà = 'ü'; y = {expression(rng, 4)}  # end" + rng.choice(["", "\n"])
        try:
            compile(text, "", "exec")
            tree, edits = edits_in(text, lambda nodes: rng.sample(nodes, min(3, len(nodes))))
        except SyntaxError:  # Such as `x + not x`.
            continue
        source = text.replace("\n", line_end).encode(encoding)
        result, _ = splicing.apply(source, edits.values())
        assert ast.dump(ast.parse(result)) == ast.dump(WithCasts(edits).visit(tree)), result
        rest = iter(result)
        assert all(byte in rest for byte in source)
        assert len(result) - len(source) == sum(len(each.before + each.after) for each in edits.values())
        edited += len(edits)
    assert edited > 3000


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ('"""Doc."""\r\nfrom __future__ import annotations\r\n@wraps\r\ndef f(): x\r\n', 3),
        ("import os\nos.environ['A'] = '1'\nfrom torch import nn\nx\n", 3),
    ],
)
def test_torch_is_imported_where_it_changes_nothing(source, line):
    _, edits = edits_in(
        source.replace("\r", ""), lambda nodes: [each for each in nodes if ast.unparse(each) == "x"], "y"
    )
    result, added = splicing.apply(
        codecs.BOM_UTF8 + source.encode(), [each._replace(needs_torch=True) for each in edits.values()]
    )
    lines = source.replace("x\r", "y\r").replace("x\n", "y\n").splitlines(keepends=True)
    lines.insert(line - 1, "import torch" + ("\r\n" if "\r" in source else "\n"))
    assert added == [line] and result == codecs.BOM_UTF8 + "".join(lines).encode()
