"""An edit changes its expression and no other byte, and only in a file that may be edited."""

import ast
import codecs
import os
import random
import subprocess
import time

import pytest

from dtype_autofix.edits import syntax
from dtype_autofix.fix import splicing
from dtype_autofix.fix.sources import Sources

pytestmark = pytest.mark.no_torch
ATOMS = ["x", "été", "1", "2.5", "'é'", '"#("', "self.w", "f()", "[]"]
FORMS = [
    *("{} + {}", "{} @ {}", "-{}", "not {}", "{} ** {}", "({})", "( {} )", "{} if {} else {}", "{} < {}", "{} and {}"),
    *("f({})", "f({}, key={})", "f(*{})", "({}).T", "x[{}]", "x[{}:, {}]", "({}, {})", "[{}, {}]", "(lambda: {})"),
    *(
        "(y := {})",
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
            tree, edits = edits_in(text, lambda nodes: rng.sample(nodes, min(3, len(nodes))))
        except SyntaxError:  # Such as `x + not x`.
            continue
        source = text.replace("\n", line_end).encode(encoding)
        result, _ = splicing.edited(source, edits.values())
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
    result, added = splicing.edited(
        codecs.BOM_UTF8 + source.encode(), [each._replace(needs_torch=True) for each in edits.values()]
    )
    lines = source.replace("x\r", "y\r").replace("x\n", "y\n").splitlines(keepends=True)
    lines.insert(line - 1, "import torch" + ("\r\n" if "\r" in source else "\n"))
    assert added == line and result == codecs.BOM_UTF8 + "".join(lines).encode()


def edit_for(path):
    (edit,) = edits_in("x", list)[1].values()
    return edit._replace(file=str(path))


def file_in(folder, name):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"x")
    return path


def test_a_link_and_a_mode_stay_and_git_takes_the_diff(tmp_path):
    (real := file_in(tmp_path, "my code/réel.py")).chmod(0o751)
    (link := tmp_path / "link.py").symlink_to(real)
    sources = Sources(tmp_path)
    edit = edit_for(link)
    assert sources.can_edit(edit)
    sources.write(texts := {path: text for path, (text, _) in sources.edited([edit]).items()})
    assert link.is_symlink() and real.read_bytes() == b"x.cast()" and real.stat().st_mode & 0o777 == 0o751
    subprocess.run(["git", "apply", "--reverse"], input=sources.diff(texts), cwd=tmp_path, check=True)
    assert real.read_bytes() == b"x" and os.listdir(real.parent) == [real.name]


def test_files_that_are_left_alone(tmp_path):
    reasons = {
        "../outside.py": "not a .py file under",
        "notebook.ipynb": "not a .py file under",
        "env/src/library.py": "installed",
        "lib/site-packages/library.py": "installed",
        "locked.py": "read-only",
        "linked.py": "hard links",
        "changed.py": "has changed",
    }
    paths = {name: file_in(tmp_path / "project", name).resolve() for name in reversed(reasons)}
    file_in(tmp_path / "project", "env/pyvenv.cfg")
    paths["locked.py"].chmod(0o444)
    os.link(paths["linked.py"], tmp_path / "other")
    sources = Sources(tmp_path / "project")
    time.sleep(0.05)
    paths["changed.py"].write_bytes(b"x # saved meanwhile")
    for name, reason in reasons.items():
        assert not sources.can_edit(edit_for(paths[name])) and reason in sources.left_alone[paths[name]]


def test_a_file_that_is_saved_during_the_proof_is_not_overwritten(tmp_path):
    path = file_in(tmp_path, "train.py").resolve()
    sources = Sources(tmp_path)
    assert sources.can_edit(edit_for(path))
    sources.write({path: b"x.cast()"})
    path.write_bytes(b"x.cast() # mine")
    sources.write({path: b"x"})
    assert path.read_bytes() == b"x.cast() # mine" and "unproven" in sources.left_alone[path]
