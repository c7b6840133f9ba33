"""CUDA streams and events. A program runs its ops on its caller's stream, in order, and keeps every wait.

That order is one in which the step's streams could have run. A stream that the step makes holds only the step's work,
so it becomes the caller's. Any other stream waits for the caller's, and the caller's for it, around work meant for it.
The allocator is told of the tensors that this moves to another stream than in eager.
"""

from typing import Any, NoReturn, Self

import torch

from onerank._torch import devices
from onerank._torch.overrides import Overrides
from onerank._torch.symbols import FakeTensor
from onerank.capture.recorder import Recorder
from onerank.graph.ir import Formula, Op, Value
from onerank.ops.cuda import INVOKE, NEW_EVENT, SYNCHRONIZE
from onerank.ops.definition import Definition

_CALLERS = Formula("current_stream()")
_DEFAULT = Formula("default_stream()")
_STREAM, _EVENT = torch.Stream, torch.Event


class _Traced:
    """Passes for an instance of `kind`."""

    def __init__(self, streams: "Streams", kind: type, name: Formula, device: torch.device | None) -> None:
        self._streams, self._kind, self.name, self.device = streams, kind, name, device

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise self._streams.recorder.refuse(
            f"`{name}` of a stream or event cannot be compiled. Use it outside the step."
        )

    def synchronize(self) -> None:
        self._streams.call(self, "synchronize")


class _Event(_Traced):
    def record(self, stream: Any = None) -> None:
        self._streams.call(self, "record", stream or self._streams.current)

    def wait(self, stream: Any = None) -> None:
        self._streams.call(self, "wait", stream or self._streams.current)


class _Stream(_Traced):
    def wait_stream(self, stream: Any) -> None:
        self._streams.call(self, "wait_stream", stream)

    def wait_event(self, event: Any) -> None:
        self._streams.call(event, "wait", self)

    def record_event(self, event: Any = None) -> Any:
        event = event or self._streams.new_event(torch.cuda.Event)
        self._streams.call(event, "record", self)
        return event

    def is_capturing(self) -> bool:
        """Optimizers ask, to refuse a CUDA graph that would freeze their step count."""
        return torch.cuda.is_current_stream_capturing()

    def __enter__(self) -> Self:
        self._streams.entered.append(self._streams.current)
        self._streams.switch(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._streams.switch(self._streams.entered.pop())

    def __eq__(self, other: object) -> bool:
        if other is not self and isinstance(other, _STREAM):
            raise self._streams.recorder.refuse("streams cannot be compared in a compiled step. Compare them outside.")
        return other is self

    __hash__ = object.__hash__


class Streams:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.current = self._callers = _Stream(self, torch.cuda.Stream, _CALLERS, devices.current_device())
        self._default = _Stream(self, torch.cuda.Stream, _DEFAULT, self.current.device)
        self.entered: list[_Stream] = []
        self._switched_at = 0  # how many ops there were
        self._made_for: dict[Value, Formula] = {}  # a stream that is not the caller's

    def install(self, overrides: Overrides) -> None:
        if not torch.cuda.is_available():
            return
        self.recorder.must_see_ops.append(lambda _: self.current is not self._callers)
        for module in (torch.cuda, torch.accelerator):
            overrides.function(module, "current_stream", lambda *_, **__: self.current)
            overrides.function(module, "set_stream", self.switch)
            overrides.function(module, "synchronize", lambda *_, **__: self._synchronize())
        overrides.function(torch.cuda, "default_stream", lambda *_, **__: self._default)
        overrides.method(FakeTensor, "record_stream", lambda tensor, stream: self.call(tensor, "record_stream", stream))
        devices.override_stream_classes(overrides, self._new_stream, self.new_event, self._refuse_unseen)

    def stand_in(self, value: Any, path: str) -> Any:
        """For a stream or an event that the step can reach; any other value is returned as it is."""
        if not isinstance(value, _STREAM | _EVENT):
            return value
        kind, stem = (_Stream, "stream") if isinstance(value, _STREAM) else (_Event, "event")
        return kind(self, type(value), self.recorder.symbols.object(f"cuda_{stem}", path), value.device)

    def finish(self) -> None:
        if self.current is not self._callers:
            raise self.recorder.refuse("the step leaves another stream current. Use `with torch.cuda.stream(...)`.")
        live = self.recorder.live_values() if self._made_for else set()
        for value in filter(live.__contains__, self._made_for):  # the caller may go on using it there
            self._barrier(INVOKE, value, "record_stream", self._made_for[value])

    def new_event(self, kind: type) -> _Event:
        event = _Event(self, kind, self.recorder.symbols.variable("cuda_event"), self.current.device)
        self.recorder.append(Op(NEW_EVENT, (), results=[*event.name.symbols]))
        return event

    def switch(self, stream: Any) -> None:
        if stream is not None:
            self._leave()
            self.current, self._switched_at = stream, len(self.recorder.ops)
            self._order(self._callers, stream)

    def call(self, owner: Any, method: str, *args: Any) -> None:
        self._order(self.current, self._callers)
        self._barrier(INVOKE, self._operand(owner), method, *map(self._operand, args))
        self._order(self._callers, self.current)

    def _leave(self) -> None:
        if self.current.name == _CALLERS:
            return
        ops, inputs = self.recorder.ops[self._switched_at :], set(self.recorder.inputs.values())
        made = (value for op in ops for value in op.values if value.device == "cuda" and not value.view)
        self._made_for.update(dict.fromkeys(made, self.current.name))
        read = dict.fromkeys(each.base for op in ops for each in op.tensor_operands)
        for value in read:  # it may belong to that stream, and the backward pass reads it again on the caller's
            if value in inputs and value.device == "cuda":
                self._barrier(INVOKE, value, "record_stream", _CALLERS)
        self._order(self.current, self._callers)

    def _new_stream(self, kind: type) -> _Stream:
        return _Stream(self, kind, _CALLERS, self.current.device)

    def _synchronize(self) -> None:
        self._barrier(SYNCHRONIZE, self.current.device)

    def _order(self, later: Any, earlier: Any) -> None:
        if self._operand(later) != self._operand(earlier):
            self._barrier(INVOKE, later.name, "wait_stream", earlier.name)

    def _barrier(self, op: Definition, *args: Any) -> None:
        self.recorder.append(Op(op, args, is_barrier=True))

    def _operand(self, thing: Any) -> Any:
        if isinstance(thing, torch.Tensor):
            return self.recorder.value(thing)
        return thing.name if issubclass(type(thing), _Traced) else self._refuse_unseen()

    def _refuse_unseen(self, *_: Any, **__: Any) -> NoReturn:
        raise self.recorder.refuse(
            "a stream or event reaches the step by a way that onerank cannot see. Pass it as an argument."
        )
