"""One trace of a step: sets up every override, runs the function, and gathers what a program needs."""

import contextlib
import dataclasses
import functools
import re
import traceback
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from onerank._torch import ambient, explaining_moved_names, modules, ops, sharding
from onerank._torch import symbols as symbolic
from onerank._torch.overrides import Overrides, log_with_stock_functions
from onerank.artifact.program import Recipe
from onerank.capture import numbers
from onerank.capture.collectives import Collectives
from onerank.capture.doors import Doors
from onerank.capture.effects import Effects, StateChange
from onerank.capture.fsdp import ShardedModules
from onerank.capture.memory import DirectAccess
from onerank.capture.position import Position
from onerank.capture.randomness import Randomness
from onerank.capture.reads import Reads
from onerank.capture.recorder import Recorder
from onerank.capture.results import Results
from onerank.capture.stand_ins import StandIns
from onerank.capture.streams import Streams
from onerank.errors import Error, Refusal, error_like, kind_of
from onerank.graph.ir import Graph
from onerank.signature.arguments import Arguments
from onerank.signature.code import definition_line, quoted_line, user_line_of
from onerank.signature.place import Place
from onerank.signature.walk import Wrapper
from onerank.spmd.grouped import grouped_mm
from onerank.spmd.redistribute import Redistributor


@dataclasses.dataclass(frozen=True)
class Request:
    fn: Callable[..., Any]
    arguments: Arguments
    dynamic: Mapping[str, frozenset[int]]
    symbolic: Collection[str]  # numbers to take as inputs, beyond those that always are
    rank: int  # to trace as, which need not be this process's


@dataclasses.dataclass(frozen=True)
class Trace:
    graph: Graph  # its inputs are named by their paths
    reads: list[Recipe]
    symbols: dict[str, Recipe]
    values: dict[str, Any]
    conditions: list[dict[str, str]]
    groups: dict[str, Recipe]
    flattened: list[Recipe]
    result: Recipe
    effects: list[Recipe]


def trace(request: Request) -> Trace:
    """Code that cannot take a symbol is traced again with plain numbers, which costs programs but is never wrong."""
    concrete: list[type] = []
    while True:
        try:
            with explaining_moved_names():
                return _Session(request, concrete).run()
        except StateChange as change:
            raise Refusal(f"{_line_of(change, request, concrete)}: {change}") from None
        except Error:
            raise
        except symbolic.NEEDS_DATA as error:
            raise Refusal(f"{user_line_of(error) or definition_line(request.fn)}: {_needs_data(error)}") from error
        except Exception as error:
            kind = float if "SymFloat" in str(error) and float not in concrete else int
            if kind in concrete or not re.search(r"Sym(Int|Float|Bool)|symbolic", str(error)):
                message = traceback.format_exception_only(error)[-1].strip() if not str(error) else str(error)
                where = user_line_of(error) or definition_line(request.fn)
                raise error_like(kind_of(error), f"{where}: {type(error).__name__}: {message}") from error
            concrete.append(kind)


def _needs_data(error: BaseException) -> str:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if isinstance(owner := frame.f_locals.get("self"), torch.optim.Optimizer):
            return (
                f"{type(owner).__name__} branches on its tensors' values, so it cannot be compiled. Step it outside "
                "the compiled function, or use Adam, AdamW or SGD."
            )
    return (
        "the step needs a tensor's value in Python here, to branch on it or convert it, and a compiled step has no "
        "values until it runs. Choose with `torch.where`, or return the tensor and decide outside the step."
    )


def _line_of(change: StateChange, request: Request, concrete: list[type]) -> str:
    """Trace again, looking after every line of the user's code for the change."""
    session = _Session(request, concrete)
    culprit = previous = definition_line(request.fn)
    had_happened = False

    def on_line(frame: types.FrameType) -> None:
        nonlocal culprit, previous, had_happened
        has_happened = session.effects.has_happened(change.mark)
        if has_happened and not had_happened:
            culprit = previous
        previous, had_happened = quoted_line(frame), has_happened

    session.reads.on_line = on_line
    with contextlib.suppress(Error):
        session.run()
    return culprit


class _Session:
    def __init__(self, request: Request, concrete: Collection[type]) -> None:
        self._request, self._overrides = request, Overrides()
        self._stand_ins = stand_ins = StandIns(request.dynamic, request.symbolic, self._overrides)
        self._position = Position(Place(stand_ins.topology, request.rank), concrete)
        self._recorder = stand_ins.recorder = Recorder(self._position)
        self._streams = stand_ins.streams = Streams(self._recorder)
        self._doors = Doors(stand_ins.topology, self._recorder)
        self._collectives = Collectives(self._recorder, self._doors)
        self._rules = Redistributor(self._position, self._collectives)
        self._sharded = ShardedModules(self._recorder, self._rules, self._collectives)
        self.reads = Reads(stand_ins, self._doors, self._overrides)
        self.effects = Effects(stand_ins, self.reads, self._overrides)

    def run(self) -> Trace:
        with self._overrides, ambient.isolated():
            self._install()
            with self._stand_ins.walking():
                fn, leaves = self._stand_ins.walk(self._request.fn, self._request.arguments)
            args, kwargs = self._request.arguments.rebuilt(leaves, self._stand_ins.opened)
            with ops.plain_eager(), self._position.symbols.faking(), self._recorder:
                with self.effects.watching_optimizers():
                    returned = self.reads.follow(lambda: fn(*args, **kwargs))
                self._collectives.finish()
                self._sharded.finish()
                self._streams.finish()
                self._recorder.record_flags()
                results = Results(self._stand_ins, self._doors)
                effects = self.effects.recipes(results)
                result = results.recipe(returned, "The step's result")
            if self._recorder.refusal:
                raise self._recorder.refusal
            return self._gather(results, result, effects)

    def _install(self) -> None:
        overrides, product = self._overrides, functools.partial(grouped_mm, self._position)
        overrides.method(Wrapper, "is_traced", lambda _: True)
        log_with_stock_functions(overrides)
        numbers.install(overrides)
        symbolic.allow_symbolic_dtensors(overrides)
        self._doors.install(overrides)
        self._collectives.install(overrides)
        self._sharded.install(overrides)
        self._streams.install(overrides)
        DirectAccess(self._recorder, self._stand_ins).install(overrides)
        Randomness(self._recorder, self._doors, self._collectives).install(overrides)
        sharding.isolate_propagation(overrides, self._recorder.paused)
        sharding.override_shard_rules(overrides, self._rules)
        modules.update_one_tensor_at_a_time(overrides)

        def checked_product(input: Any, mat2: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return product(input, mat2, *args, **kwargs)
            except Refusal as refusal:
                raise self._recorder.refuse(str(refusal)) from None

        def as_operator(op: Any, traits: ops.Traits, args: Any, kwargs: Any) -> Any:
            if traits.name != "aten._grouped_mm.default":  # reached by a name imported before the trace
                return NotImplemented
            with self._recorder, torch.no_grad():
                return checked_product(*args, **kwargs)

        ops.override_grouped_mm(overrides, checked_product)
        self._recorder.rules.append(as_operator)

    def _gather(self, results: Results, result: Recipe, effects: list[Recipe]) -> Trace:
        recorder, position, doors = self._recorder, self._position, self._doors
        for path, first in self._stand_ins.shared.items():
            recorder.inputs[path].alias = f"storage of {first}"
        if recorder.device and self.reads.names_a_device:
            position.pin_device(recorder.device.index)
        ops, conditions = recorder.finished_ops(), position.finish()
        graph = Graph(
            recorder.inputs, list(position.recipes), list(doors.groups), recorder.constants, ops, results.outputs
        )
        return Trace(
            graph,
            [*self.reads.found, ["settings"]],
            position.recipes,
            position.values,
            conditions,
            doors.groups,
            doors.flattened,
            result,
            effects,
        )
