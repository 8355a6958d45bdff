"""Connects the shadows to the dispatch mode and to torch, and stops them when memory runs out."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from dtype_autofix.context import dynamo
from dtype_autofix.core import engine
from dtype_autofix.diagnose import findings, mode, operators
from dtype_autofix.diagnose.precision import exits, following, ledger, turns, twins
from dtype_autofix.intercept import optimizers, rules, targets
from dtype_autofix.intercept.calls import BEFORE, Call, Plan
from dtype_autofix.intercept.guard import is_out_of_memory, warn_of_failure
from dtype_autofix.output.text import say

_LABEL = "diagnose --precision"
_READS = {
    "Tensor.tolist": "tolist()",
    "Tensor.numpy": "numpy()",
    "Tensor.__repr__": "the printed tensor",
    "save": "what is saved",
}
_STOPPED = f"{_LABEL} has stopped, because its shadows ran out of memory. The program goes on. Try a smaller batch."


class _Shadows:
    _hook: Any = None
    take_a_turn = staticmethod(turns.take)

    def hook_layers(self) -> None:
        if mode.shadows:
            self._hook = torch.nn.modules.module.register_module_forward_hook(_after_a_layer)

    def pause(self) -> Callable[[], Any]:
        """With a hook on all layers, dynamo would warn, and trace them in another way."""
        hook, self._hook = self._hook, None
        if hook is None:
            return lambda: None
        hook.remove()
        return self.hook_layers

    def prepare(self, function: Any, args: Any, kwargs: Any) -> Callable[[Any], Any] | None:
        if operator := operators.of(function):
            finish = _safely(following.prepare, operator, args, kwargs)
            return finish and functools.partial(_safely, finish)
        # A broadcast often brings the values that are there already. If it does not, their twin notices that.
        if "c10d" in getattr(function, "namespace", "") and "broadcast" not in function.name():
            _safely(exits.at_a_collective, args)
        return None

    def make_room(self, error: Exception) -> bool:
        if is_out_of_memory(error) and mode.shadows:
            mode.shadows = None
            self.pause()
            twins.drop_all()
            say(_STOPPED)
            findings.cannot_watch("precision after its shadows ran out of memory")
            return True
        return False


_SHADOWS = _Shadows()


def _safely(function: Callable[..., Any], *args: Any) -> Any:
    """After a failure, a twin may hold anything."""
    if not mode.shadows:
        return None
    try:
        with torch._C.DisableTorchFunction():
            return function(*args)
    except Exception as error:
        if not _SHADOWS.make_room(error):
            twins.drop_all()
            warn_of_failure(_LABEL, error)
            findings.cannot_watch("precision where it failed")
        return None


def _outside_the_mode(function: Callable[..., None], *args: Any) -> None:
    """A tracer would record the comparison, and a transform such as vmap would wrap it."""
    if mode.is_on() and not (torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()):
        resume, end_turn = mode.leave(), turns.take()
        try:
            _safely(function, *args)
        finally:
            end_turn()
            resume()


@dynamo.skip_frames_of
def _after_a_layer(layer: Any, args: Any, output: Any) -> None:
    if not dynamo.is_tracing():  # Another thread may have put the hook back.
        dynamo.call_without_dynamo(_outside_the_mode, exits.at_a_layers_end, layer, output)


def _show_first_argument(look: Callable[[Any], None], call: Call) -> None:
    _outside_the_mode(look, call.get(call.names[0]))


def _is_watched(*_: Any, **__: Any) -> bool:
    return mode.is_on()


def _pause_in_compiled_layers(module: ModuleType) -> None:
    if "__call__" in vars(layer := module.eval_frame.OptimizedModule):
        targets.add_internal_hook(layer, "__call__", BEFORE, lambda call: Plan(cleanup=_SHADOWS.pause()))


def _look_before(owner: Any, path: str, look: Callable[[Any], None]) -> None:
    table = {path: "self" if path.startswith("Tensor.") else ""}
    rules.before(owner, table, functools.partial(_show_first_argument, look), when=_is_watched).apply(_LABEL)


def _watch_safetensors(module: ModuleType) -> None:
    _look_before(module, "save_file", functools.partial(exits.at_a_read, _READS["save"]))


def start() -> None:
    mode.shadows = _SHADOWS
    _SHADOWS.hook_layers()
    engine.when_imported("torch._dynamo", _pause_in_compiled_layers)
    engine.when_imported("safetensors.torch", _watch_safetensors)
    for path, what in _READS.items():
        _look_before(torch, path, functools.partial(exits.at_a_read, what))
    _look_before(torch.autograd, "backward", exits.at_backward)
    optimizers.before_update(functools.partial(_show_first_argument, exits.at_a_step), when=_is_watched).apply(_LABEL)
    findings.at_the_end(ledger.close)
