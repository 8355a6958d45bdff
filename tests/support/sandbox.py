"""What the `sandbox` fixture gives to tests of the engine and the commands, which need no torch."""

import shutil
import textwrap

import dtype_autofix
from helpers import run_code

PATCH = """
from dtype_autofix.authoring import Advice, Patch

PATCH = Patch(
    "Doubles.", {"toy": ">=1.0,<2"}, {"toy": "1.5"}, ("toy.first", "toy.second"), "wrong",
    Advice(__name__, (), "it is halved.", "double it.", "never."),
)
"""
FIX = """
from dtype_autofix.authoring import Plan, Repair, after

def changes(module):
    return [after(module, "answer", double)]

def double(call):
    return Plan([Repair("the answer", "half", "whole")], finish=lambda answer: answer * 2)
"""


class Sandbox:
    """A copy of the package with one more patch folder, and the small library that this patch is for."""

    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(dtype_autofix.__path__[0], folder / "dtype_autofix")
        self.add_patch("toy_halved")
        self.write("toy/__init__.py", "")
        for module in "first", "second":
            self.write(f"toy/{module}.py", "def answer(): return 21")
        self.release("1.0")

    def write(self, path, text):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_text(textwrap.dedent(text))

    def add_patch(self, name, fix=FIX):
        self.write(f"dtype_autofix/patches/{name}/__init__.py", PATCH)
        self.write(f"dtype_autofix/patches/{name}/fix.py", fix)

    def release(self, version):
        self.write("toy.dist-info/METADATA", f"Name: toy\nVersion: {version}\n")

    def run(self, code, **variables):
        return run_code(code, PYTHONPATH=self.folder, **variables)

    def cli(self, *arguments, **variables):
        return self.run(f"import dtype_autofix.cli as cli; exit(cli.main({list(map(str, arguments))}))", **variables)
