"""The session of `fix` in one process: a function mode that shows each call of torch to the graph of values."""

from __future__ import annotations

import ast
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dtype_autofix.context import dynamo, tracers
from dtype_autofix.core import events
from dtype_autofix.core.tensors import tensors_in
from dtype_autofix.edits.casts import Cast
from dtype_autofix.edits.scope import Scope
from dtype_autofix.fix.records import IndexingIsUnseen, TracingFailed
from dtype_autofix.fix.trace import layer_calls, processes
from dtype_autofix.fix.trace.graph import ValueGraph
from dtype_autofix.fix.trace.layer_calls import LayerCall
from dtype_autofix.fix.trace.repairs import RepairRecorder
from dtype_autofix.fix.trace.sampling import Sampler
from dtype_autofix.fix.trace.statements import ShadowOf, StatementRecorder
from dtype_autofix.fix.trace.traced_call import TracedCall
from dtype_autofix.fix.trace.trials import Trials
from dtype_autofix.intercept import faults, optimizers
from dtype_autofix.intercept.calls import BEFORE, Call, Function, Plan
from dtype_autofix.intercept.guard import FAILED, DeliberateError, guarded
from dtype_autofix.numerics import values
from dtype_autofix.recording.session import Session
from dtype_autofix.recording.sinks import Recorder, Sink
from dtype_autofix.source import layers

_METADATA = """
    size dim numel stride __len__ __hash__ __set__ is_contiguous is_floating_point is_complex is_pinned get_device
    ndimension nelement storage_offset requires_grad_ register_hook retain_grad _set_grad_enabled device
    _has_compatible_shallow_copy_type
"""
_READ_NO_NUMBERS = frozenset(["", *_METADATA.split()])
_PROPERTIES_THAT_ARE_VIEWS = ("T", "mT", "data")
_dispatch_depth = torch._C._len_torch_dispatch_stack
_functorch_level = torch._C._functorch.peek_interpreter_stack


def start(sink: Sink, lasts_until_exit: bool = False, shadow_of: ShadowOf | None = None) -> Session:
    """Trace this thread and all later ones, until the session that is returned is closed, or the process ends."""
    session, recorder = Session("fix"), Recorder(sink)
    tracer = Tracer(recorder, processes.Lifetime(session, recorder), shadow_of)
    if not tracers.MODES_SEE_INDEXING:
        recorder.write(IndexingIsUnseen())
    session.on_close(recorder.flush_counts)
    session.on_fork(recorder.forget_counts)
    session.subscribe(faults.repair_subscribers, tracer.on_repair)
    session.subscribe(events.fault_subscribers, tracer.repairs.on_announcement)
    if lasts_until_exit:  # The program's own `atexit` functions may run after the session's.
        session.on_close(events.fault_subscribers.append, lambda fault: tracer.repairs.on_announcement(fault))
    # No mode sees these.
    session.add_to_builtins(torch, {"from_numpy": "", "frombuffer": ""}, BEFORE, tracer.follow_a_constructor)
    session.add(torch.nn.Module, "__call__", BEFORE, tracer.follow_a_layer, tracer.is_a_layer_call_to_follow)
    session.add(torch.nn.Parameter, "__new__", BEFORE, tracer.lose_sight_of_the_arguments)
    for scripted in torch._C.ScriptFunction, torch._C.ScriptMethod:
        session.replace(scripted, "__call__", tracer.around_torchscript(scripted.__call__))
    if hasattr(torch.utils, "swap_tensors"):
        session.add(torch.utils, "swap_tensors", BEFORE, tracer.let_go_of_the_arguments)
    for kind in torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer, torch.nn.TransformerEncoder:
        session.add(kind, "forward", BEFORE, tracer.pause_for_a_fast_path, tracer.may_take_a_fast_path)
    session.around_stock_updates(tracer.pause, when=tracer.is_the_innermost_mode)
    optimizers.hook_before_update(session, tracer.sampler.stop, when=lambda _: tracer.sampler.is_on)
    session.on_new_threads(tracer.enter)
    session.on_close(tracer.enter())
    session.on_close(setattr, tracer, "is_open", False)
    session.close_at_exit()
    return session


class _ThreadState(threading.local):
    call: TracedCall | None = None


class Tracer(TorchFunctionMode):
    """torch turns a mode off while the mode makes a call, so a repair's own casts are never seen."""

    def __init__(self, recorder: Recorder, lifetime: processes.Lifetime, shadow_of: ShadowOf | None) -> None:
        self._graph, self._trials, self._thread = ValueGraph(recorder), Trials(), _ThreadState()
        self.repairs, self.sampler, self.is_open = RepairRecorder(self._graph), Sampler(recorder, shadow_of), True
        self._lifetime, self._statements = lifetime, shadow_of and StatementRecorder(recorder, shadow_of)

    def enter(self) -> Callable[[], None]:
        """Trace this thread, and return a function that undoes that."""
        self.__enter__()
        return self._leave

    def is_the_innermost_mode(self) -> bool:
        return torch.overrides._get_current_function_mode() is self

    def pause(self, call: Call) -> Plan:
        """Leave out a call that has only weights and gradients, which no edit reaches."""
        self._leave()
        return Plan(cleanup=self.__enter__)

    def may_take_a_fast_path(self, layer: Any, *_: Any, **__: Any) -> bool:
        return not layer.training and self.is_the_innermost_mode()

    def pause_for_a_fast_path(self, call: Call) -> Plan:
        """Under a mode, torch's transformer layers leave out their fused kernel, which gives other numbers."""
        self.lose_sight_of_the_arguments(call)
        return self.pause(call)

    def let_go_of_the_arguments(self, call: Call) -> None:
        """torch refuses to swap a tensor that has a weak reference."""
        self.lose_sight_of_the_arguments(call)
        self._graph.forget(call.args)

    def _leave(self) -> None:
        if self.is_the_innermost_mode():  # Below a mode of the program's, it stays, inert.
            self.__exit__(None, None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
            if name == "dtype" and self._may_follow():
                self._hidden(self._check_a_read_of_the_dtype, args[0])
            if name not in _PROPERTIES_THAT_ARE_VIEWS:
                return func(*args)
        elif name == "__set__" and self._may_follow():  # As in `weight.data = x`.
            self._hidden(self._graph.rule_out_all_in, args[1:])
        return (
            func(*args, **(kwargs or {}))
            if name in _READ_NO_NUMBERS
            else self._follow(Call(func, args, kwargs or {}), name)
        )

    def follow_a_constructor(self, call: Call) -> Plan:
        return Plan(call=call._replace(function=functools.partial(self._construct, call.function)))

    def is_a_layer_call_to_follow(self, *_: Any, **__: Any) -> bool:
        return self._may_follow() and self._graph.locator.callers()[1] is None

    def follow_a_layer(self, call: Call) -> Plan | None:
        if isinstance(call.args[0], torch.jit.ScriptModule):
            self.lose_sight_of_the_arguments(call)
            return None
        (call_id, user), repairs = self._graph.running_call(layer_calls.FUNCTION), self.repairs.count
        offset, layer_call = user.f_lasti, self._hidden(LayerCall, self._graph, call, call_id)

        is_a_model = self._statements and not layers.calls()
        if self._statements:
            self._hidden(self._statements.before_call, call_id, call.args)
            if is_a_model:
                self._hidden(self._statements.note_a_model, call_id, call.args[0])

        def finish(result: Any) -> Any:
            if self._statements:
                self._hidden(self._statements.after_call, call_id, result)
                if is_a_model:
                    self._hidden(self.sampler.after_a_model, call_id, result)
            if self.repairs.count == repairs:
                self._graph.note_unrepaired(call_id, offset)
            self._hidden(layer_call.follow_the_result, result)
            return result

        if layer_call is FAILED:
            return None
        return Plan(cleanup=functools.partial(self._hidden, layer_call.restore_the_arguments), finish=finish)

    def lose_sight_of_the_arguments(self, call: Call) -> None:
        self._hidden(self._graph.rule_out_all_in, [*call.args, *call.kwargs.values()])

    def around_torchscript(self, function: Function) -> Function:
        """The usual wrapper cannot stand in for a method of pybind11."""

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            self.lose_sight_of_the_arguments(Call(function, args, kwargs))
            return function(*args, **kwargs)

        return call

    def on_repair(self, fault: events.Fault, changed: list[Cast]) -> None:
        if self._trials.is_running():
            raise DeliberateError("a trial is not repaired")
        self._hidden(self.repairs.on_repair, fault, changed, self._thread.call)

    def _construct(self, function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Any:
        return self._follow(Call(function, args, kwargs), function.__name__)

    def _may_follow(self) -> bool:
        """Not inside another call or a trial, and not under a tracer, whose tensors may have no values."""
        if self._thread.call or self._trials.is_running() or torch._C._is_tracing() or not self.is_open:
            return False
        return not _dispatch_depth() or _is_under_diagnose_alone()

    def _follow(self, call: Call, name: str) -> Any:
        if not self._may_follow():
            if self.is_open and not (self._thread.call or self._trials.is_running()):
                self.lose_sight_of_the_arguments(call)
            return call.run()
        if self._graph.locator.is_in_a_repair():
            return call.run()
        if self._lifetime.is_a_new_fork:
            self._lifetime.begin()
        if _functorch_level() is not None:  # vmap and grad hand their functions wrappers of the program's tensors.
            self._hidden(self._graph.rule_out_all_in, _unwrapped([*call.args, *call.kwargs.values()]))
        if (traced := self._hidden(TracedCall, self._graph, self._trials, call, name)) is FAILED:
            return call.run()
        if self._statements:
            self._hidden(self._statements.before_call, traced.id, traced.tensors)
        self._thread.call = traced
        try:
            result = call.run()
        finally:
            self._thread.call = None
        self._hidden(traced.after_call, result, self.sampler)
        if self._statements and not traced.id.location.library:
            self._hidden(self._statements.after_call, traced.id, result)
        return result

    def _hidden(self, function: Function, *args: Any) -> Any:
        """Run a part of `fix` where no mode sees it, and where its failure does not reach the program."""
        with values.unobserved() if _dispatch_depth() else torch._C.DisableTorchFunction():
            result = guarded("fix", function, *args)
        if result is FAILED:
            self._graph.recorder.write(TracingFailed())
        return result

    def _check_a_read_of_the_dtype(self, tensor: Tensor) -> None:
        """A cast to that dtype follows an edit. Anything else that the user's code does with it may depend on it."""
        if (value := self._graph.value_for(tensor)) and not self._graph.locator.is_in_a_repair():
            call, user = self._graph.running_call("dtype")
            if not call.location.library and self._graph.recorder.is_new((call, value)):
                parent = getattr(Scope(user).node, "parent", None)
                is_cast_to = getattr(getattr(parent, "func", None), "attr", "") in ("to", "type", "finfo")
                if not (is_cast_to or isinstance(parent, (ast.keyword, ast.Assign))):
                    self._graph.rule_out(value)


dynamo.skip_frames_of(Tracer.__torch_function__)


def _is_under_diagnose_alone() -> bool:
    """Whether the only dispatch mode is that of a `diagnose` block in the program."""
    return _dispatch_depth() == 1 and type(torch._C._get_dispatch_stack_at(0)).__module__.startswith("dtype_autofix.")


def _unwrapped(arguments: list[Any]) -> Iterator[Tensor]:
    for tensor in tensors_in(arguments):
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        yield tensor
