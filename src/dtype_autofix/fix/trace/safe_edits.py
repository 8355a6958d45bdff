"""Writes a repair as edits that do nothing wherever the call worked before, also for callers that have not run.

A cast is made safe in one of three ways. It goes to the dtype of another operand, where torch takes no mix anyway. Or
it goes to the dtype of a layer's weight, with a test of the layer's class. Or it tests for the dtype that was refused.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from dtype_autofix.core.events import dtype_name
from dtype_autofix.core.tensors import is_layer, is_tensor
from dtype_autofix.edits import casts, references
from dtype_autofix.edits.arguments import Argument
from dtype_autofix.edits.casts import Cast
from dtype_autofix.edits.edit import Edit
from dtype_autofix.edits.refused_call import RefusedCall
from dtype_autofix.fix.records import Form
from dtype_autofix.fix.trace import dtype_code
from dtype_autofix.fix.trace.traced_call import INTEGERS_TO_TRY
from dtype_autofix.numerics import casting
from dtype_autofix.source import layers

TAKES_ONE_DTYPE = re.compile(
    r"(linalg_)?(r?matmul|b?mm|mv|v?dot|einsum|tensordot|addb?mm|addmv|baddbmm|(bi)?linear|conv(_transpose)?\dd"
    r"|(lstm|gru|rnn_tanh|rnn_relu)(_cell)?|scaled_dot_product_attention|multi_head_attention_forward"
    r"|setitem|index_(put|add|copy)|(masked_)?scatter|scatter_(add|reduce))"
)
"""These refuse every mix of floats, or cast to one dtype themselves, as under autocast. A loss or a norm takes some."""
_MAY_BE_NONE = re.compile(r"mask|bias|^(pos_)?weight$|^hx$|embeds|labels|_ids$|_values$")
_TAKES_A_NUMBER = re.compile(r"setitem|where|clamp.*|clip|lerp|masked_fill|scatter|index_fill")
_IS_A_TENSOR = "isinstance({owner}, {torch}.Tensor)"
_LONGEST_TO_SAY_TWICE = 24
_MINIMUM = "{torch}.finfo({dtype}).min"
_PROMOTED = "{torch}.promote_types({operand_dtype}, {torch}.float32)"
_HOLDS_AN_EXPRESSION = (ast.Call, ast.keyword, ast.List, ast.Tuple, ast.Assign)


class _Recipe(NamedTuple):
    """A cast, and when it is made. Besides `{}` and `{torch}`, its parts may hold `{operand_dtype}`.

    `{owner}` is the tensor from which that dtype is read.
    """

    template: str
    dtype: str = ""
    """The code for the template's `{dtype}`."""
    tests: tuple[str, ...] = ()


class SafeEdits:
    def __init__(self, call: RefusedCall, operator: str, form: Form, also: Collection[Any] = ()) -> None:
        """`also` has the dtypes that the edit may cast besides the one that was refused."""
        self._call, self._scope, self._operator, self._form = call, call.scope, operator.strip("_"), form
        self._also = also
        self._result: _Recipe | None = None
        self.layer_classes: tuple[str, ...] = ()
        """Those of the called layer and of the one whose weight is read, once an edit reads one."""

    def edits(self) -> tuple[Edit, ...]:
        """There are none unless each operand has one."""
        edits = [argument and self._edit_of(cast, argument) for cast, argument in self._call.odd]
        if self._call.odd[0][0].repair.result_cast:
            result, node = self._result, self._scope.node
            edits.append(
                self._scope.wrap(node, _as_a_method(result)) if result and isinstance(node, ast.expr) else None
            )
        return tuple(dict.fromkeys(filter(None, edits))) if all(edits) else ()

    def _edit_of(self, cast: Cast, argument: Argument) -> Edit | None:
        if not (template := cast.template()):
            return None
        if isinstance(cast.new, (int, float, torch.dtype)):
            return self._edit_of_a_setting(cast, argument, template)
        if not (recipe := self._recipe_for(cast, argument, template)):
            return None
        recipe = recipe._replace(tests=(*self._tests_for_a_tensor(cast, argument, recipe), *recipe.tests))
        return self._written(recipe, argument, cast)

    def _recipe_for(self, cast: Cast, argument: Argument, template: str) -> _Recipe | None:
        found, target = cast.old.dtype, _code_for(cast.dtype)
        was_refused = f"{{operand_dtype}} == {_code_for(found)}"
        if found in casting.HALVES and {found, *self._also}.issuperset(casting.HALVES):
            was_refused = "{operand_dtype} in ({torch}.float16, {torch}.bfloat16)"
        is_plain = template in (casts.RELATIVE, casts.plain(cast.dtype))
        if is_plain and {found, *self._also}.issuperset([*casting.HALVES, *INTEGERS_TO_TRY]):
            return _Recipe(casts.RELATIVE, _PROMOTED)
        is_a_float = cast.dtype.is_floating_point or cast.dtype.is_complex
        if not (cast.repair.is_a_mismatch and is_a_float):
            is_always_refused = isinstance(argument.node, ast.Compare)
            return _Recipe(self._scriptable(template, cast), target, () if is_always_refused else (was_refused,))
        partner = self._dtype_of_a_partner(cast.dtype)
        if not is_plain:
            tests = was_refused, f"{partner} == {target}"
            return _Recipe(self._scriptable(template, cast), target, tests) if partner else None
        # A mask may be bool, and a norm's weight float32.
        takes_one_dtype = TAKES_ONE_DTYPE.fullmatch(self._operator) and not _MAY_BE_NONE.search(cast.name)
        tests = () if takes_one_dtype and found.is_floating_point else (was_refused,)  # type: ignore[assignment]
        if self._has_weights_in(cast.dtype):
            # A hook may give a layer other weights as it runs, so only a stock layer's dtype is trusted by itself.
            recipe = self._to_the_layers_dtype(cast.dtype)
            first = tests if self._form is Form.STOCK_LAYER else (was_refused,)
            return recipe and recipe._replace(tests=(*first, *recipe.tests))
        if not partner:
            return None if found.is_floating_point else _Recipe(template, target, (was_refused,))
        # Another caller's partner may be narrower, or an integer, and a cast to that would be a silent loss.
        if torch.promote_types(found, cast.dtype) is cast.dtype and not cast.repair.is_of_a_write:
            return _Recipe(casts.RELATIVE, f"{{torch}}.promote_types({{operand_dtype}}, {partner})", tests)
        is_no_integer = f"{partner.removesuffix('.dtype')}.is_floating_point()"
        return _Recipe(casts.RELATIVE, partner, (*tests, is_no_integer))

    def _scriptable(self, template: str, cast: Cast) -> str:
        """TorchScript has no `torch.finfo` and no `.bool()`."""
        if self._form is not Form.SCRIPTABLE:
            return template
        lowest = repr(torch.finfo(cast.dtype).min) if _MINIMUM in template else ""
        return casts.RELATIVE if template == casts.plain(torch.bool) else template.replace(_MINIMUM, lowest)

    def _dtype_of_a_partner(self, dtype: torch.dtype) -> str:
        """Code for the dtype of another operand that has the one which is needed."""
        node, odd = self._scope.node, [argument for _, argument in self._call.odd]
        if isinstance(node, ast.Assign):
            return dtype_code.of(self._scope, node.targets[0].value)  # type: ignore[attr-defined]
        if isinstance(node, ast.AugAssign):
            return dtype_code.of(self._scope, node.target)
        others = [each for each in self._call.arguments if each.node and not any(each is other for other in odd)]
        partners = [each for each in others if is_tensor(each.value) and each.value.dtype is dtype]
        codes = (dtype_code.of(self._scope, each.node) for each in partners if not each.container_template)
        return next(filter(None, codes), "")

    def _has_weights_in(self, dtype: torch.dtype) -> bool:
        return self._call.layer is not None and any(each.dtype is dtype for each in self._call.layer.parameters())

    def _to_the_layers_dtype(self, dtype: torch.dtype) -> _Recipe | None:
        """Another caller may have nn.Identity there, a function, or a layer whose weight is quantized."""
        layer, node = self._call.layer, self._scope.node.func
        if not is_layer(self._scope.value_of(node)) and getattr(node, "attr", "") in ("forward", "generate"):
            node = node.value
        is_self = ast.unparse(node) == "super()"
        if not (is_self or dtype_code.can_be_repeated(self._scope, node)):
            return None
        text, refuser = (
            "self" if is_self else self._scope.text_of(node),
            next(map(layers.layer_of, layers.calls()), layer),
        )
        code = references.dtype_of_model(text, layer, dtype, refuser)
        self.layer_classes = (type(layer).__name__,)
        if code == f"{text}.dtype":
            return _Recipe(
                casts.RELATIVE, code if self._form is Form.STOCK_LAYER else f'getattr({text}, "dtype", None)'
            )
        tests = [] if is_self else [_test_of_the_class(text, layer)]
        if code.startswith(text) and (path := code.rsplit(".", 2)[0]) != text:
            owner = self._scope.value_of(ast.parse(path, mode="eval").body)
            if is_layer(owner):
                tests.append(_test_of_the_class(path, owner))
                self.layer_classes += (type(owner).__name__,)
        return _Recipe(casts.RELATIVE, code, () if self._form is Form.STOCK_LAYER else tuple(tests)) if code else None

    def _tests_for_a_tensor(self, cast: Cast, argument: Argument, recipe: _Recipe) -> tuple[str, ...]:
        if self._form is Form.SCRIPTABLE and any(not test.startswith("type(") for test in recipe.tests):
            return (_IS_A_TENSOR,)  # torch.fx cannot branch on a dtype, and its proxies are no tensors.
        if dtype_code.is_surely_a_tensor(argument.node) or argument.item == "each":
            return ()
        takes_a_number = _TAKES_A_NUMBER.fullmatch(self._operator) and cast.old.is_floating_point()
        takes_an_array = self._operator == "array" or not isinstance(self._scope.node, ast.Call)
        if self._call.is_direct and (takes_a_number or takes_an_array):
            return (_IS_A_TENSOR,)
        is_by_keyword = not self._call.is_direct and isinstance(argument.node.parent, ast.keyword)
        is_optional = is_by_keyword or _MAY_BE_NONE.search(cast.name) or _MAY_BE_NONE.search(argument.name)
        return ("{owner} is not None",) if is_optional else ()

    def _written(self, recipe: _Recipe, argument: Argument, cast: Cast) -> Edit | None:
        scope, node = self._scope, argument.node
        operand = argument.item or (scope.text_of(node) if dtype_code.can_be_repeated(scope, node) else "")
        operand_dtype = f"{operand}.dtype" if argument.item else dtype_code.of(scope, node)
        all_parts = " ".join([recipe.template, recipe.dtype, *recipe.tests])
        is_tested_itself = "{owner}" in all_parts and not (operand_dtype and dtype_code.is_surely_a_tensor(node))
        is_one_cast = recipe.template in (casts.RELATIVE, casts.plain(cast.dtype)) and not is_tested_itself
        needs_a_name = ("{operand_dtype}" in all_parts and not operand_dtype) or not (operand or is_one_cast)
        if needs_a_name:
            if self._form is Form.SCRIPTABLE:  # It has no `:=`.
                return None
            operand = self._unused_name()
            operand_dtype = f"{operand}.dtype"
        elif operand and not argument.item and not isinstance(node, (ast.Name, ast.Attribute, ast.Subscript, ast.Call)):
            operand = f"({operand})"

        def filled_in(text: str) -> str:
            return text.replace("{operand_dtype}", operand_dtype).replace(
                "{owner}", operand_dtype.removesuffix(".dtype") or operand
            )

        recipe = _Recipe(recipe.template, filled_in(recipe.dtype), tuple(map(filled_in, recipe.tests)))
        back = operand_dtype if "{dtype}" in cast.repair.result_cast else "{torch}.float32"
        self._result = self._result or _Recipe(casts.RELATIVE, back, recipe.tests)
        if needs_a_name:
            code = _as_a_choice(recipe, operand, self._form).replace("{}", operand)
            # The test runs first, so its first use of the name binds it.
            start = code.index(operand, code.index(" if ") if recipe.tests else 0)
            template = f"{code[:start]}({operand} := {{}}){code[start + len(operand) :]}"
        elif is_one_cast and not 0 < len(operand) <= _LONGEST_TO_SAY_TWICE:
            template = _as_a_method(recipe, self._form)
        else:
            template = _as_a_choice(recipe, operand, self._form)
        return self._wrapped(argument, template)

    def _wrapped(self, argument: Argument, template: str) -> Edit | None:
        node = argument.node
        if argument.container_template:
            template = argument.container_template.replace("{cast}", template.replace("{}", argument.item))
            if template.startswith("dict("):
                text = self._scope.text_of(node)
                template = f'({template} if "{argument.name}" in {text} else {text})'
        elif _is_a_choice(template) and not isinstance(node.parent, _HOLDS_AN_EXPRESSION):
            template = f"({template})"
        return self._scope.wrap(node, template)

    def _edit_of_a_setting(self, cast: Cast, argument: Argument, template: str) -> Edit | None:
        """Edit a number or a dtype, for the one dtype of the result with which it was refused."""
        scope, node = self._scope, argument.node
        dtype = cast.old if isinstance(cast.old, torch.dtype) else cast.repair.used
        given = (scope.text_of(each.node) for each in self._call.arguments if each.node and each.value is dtype)
        subject, text = next(given, "") or self._dtype_of_a_partner(dtype), scope.text_of(node)
        if not (subject and dtype_code.can_be_repeated(scope, node)):
            return None
        tests, new = [f"{subject} == {_code_for(dtype)}"], template.replace("{}", text)
        if self._form is Form.SCRIPTABLE and not any(each.value is dtype for each in self._call.arguments):
            tests.insert(0, _IS_A_TENSOR.replace("{owner}", subject.removesuffix(".dtype")))
        is_a_constant = not any(isinstance(each, ast.Name) for each in ast.walk(node))
        if template == _MINIMUM:
            new = repr(int(cast.new) if type(cast.old) is int else cast.new)
            tests += [] if is_a_constant else [f"{text} < {new}", f'{text} != -float("inf")']
        elif not (is_a_constant or isinstance(cast.old, torch.dtype)):
            tests.append(f"isinstance({text}, float)")
        self._result = _Recipe(casts.RELATIVE, subject)
        return self._wrapped(argument, f"{new} if {' and '.join(tests)} else {{}}")

    def _unused_name(self) -> str:
        words = set(re.findall(r"\w+", "\n".join(self._scope.lines)))
        return next(name for name in ("uncast", *(f"uncast_{number}" for number in range(2, 999))) if name not in words)


def _code_for(dtype: torch.dtype) -> str:
    return f"{{torch}}.{dtype_name(dtype)}"


def _test_of_the_class(code: str, layer: Any) -> str:
    """Not `isinstance`: a 4-bit layer is a subclass of nn.Linear."""
    name = type(layer).__name__
    is_torchs = getattr(torch.nn, name, None) is type(layer)
    return f"type({code}) is {{torch}}.nn.{name}" if is_torchs else f'type({code}).__name__ == "{name}"'


def _as_a_method(recipe: _Recipe, form: Form = Form.GUARDED) -> str:
    """Such as `{}.to(torch.float32 if ... else None)`. With None, `to` returns the tensor itself."""
    if not recipe.tests:
        return recipe.template.replace("{dtype}", recipe.dtype)
    return f"{{}}.to({_unless_scripting('None', recipe, form)}{recipe.dtype} if {' and '.join(recipe.tests)} else None)"


def _as_a_choice(recipe: _Recipe, operand: str, form: Form) -> str:
    """Such as `{}.float() if ... else x`."""
    before, _, after = recipe.template.replace("{dtype}", recipe.dtype).partition("{}")
    code = f"{before}{{}}{after.replace('{}', operand)}"
    if not recipe.tests:
        return code
    return f"{_unless_scripting(operand, recipe, form)}{code} if {' and '.join(recipe.tests)} else {operand}"


def _unless_scripting(otherwise: str, recipe: _Recipe, form: Form) -> str:
    """TorchScript cannot compile `type(layer)`, and leaves out a branch that has this test before it."""
    is_needed = form is Form.SCRIPTABLE and any(test.startswith("type(") for test in recipe.tests)
    return f"{otherwise} if {{torch}}.jit.is_scripting() else " if is_needed else ""


def _is_a_choice(template: str) -> bool:
    code = template.replace("{}", "x").replace("{torch}", "torch")
    return isinstance(ast.parse(code, mode="eval").body, ast.IfExp)
