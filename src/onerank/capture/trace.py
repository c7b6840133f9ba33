"""One trace of a step: sets up every override, runs the function, and gathers what a program needs."""

import contextlib
import dataclasses
import functools
import traceback
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from onerank._torch import ambient, explaining_moved_names, modules, ops, sharding
from onerank._torch import symbols as symbolic
from onerank._torch.overrides import Overrides, log_with_stock_functions
from onerank.capture import numbers
from onerank.capture.collectives import Collectives
from onerank.capture.effects import Effects, StateChange
from onerank.capture.fakes import Fakes
from onerank.capture.fsdp import ShardedModules
from onerank.capture.memory import DirectAccess
from onerank.capture.origins import Origins
from onerank.capture.randomness import Randomness
from onerank.capture.rank_queries import RankQueries
from onerank.capture.reads import Reads
from onerank.capture.recorder import Recorder
from onerank.capture.results import ResultDescriber
from onerank.capture.streams import Streams
from onerank.capture.symbol_table import SymbolTable
from onerank.errors import Error, Refusal, error_like, kind_of
from onerank.graph.ir import Graph
from onerank.program.program import Condition
from onerank.program.results import Effect, Result
from onerank.program.sources import FlatMesh, GroupRef, Read, Settings, Source
from onerank.signature.arguments import Arguments
from onerank.signature.call import Signature
from onerank.signature.code import definition_line, quoted_line, user_line_of
from onerank.signature.position import RankPosition
from onerank.signature.walk import CompiledCallable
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
    reads: tuple[Read, ...]
    symbols: dict[str, Source]
    values: dict[str, Any]
    conditions: tuple[Condition, ...]
    groups: dict[str, GroupRef]
    flattened: tuple[FlatMesh, ...]
    result: Result
    effects: tuple[Effect, ...]


def trace(request: Request) -> Trace:
    """Code that cannot take a symbol is traced again with plain numbers, which costs programs but is never wrong."""
    attempts: list[Collection[type]] = [()]
    for concrete in attempts:  # which grows meanwhile
        session = _Session(request, concrete)
        try:
            with explaining_moved_names():
                return session.run()
        except StateChange as change:
            raise Refusal(f"{_line_of(change, request, concrete)}: {change}") from None
        except Error:
            raise
        except symbolic.NEEDS_DATA as error:
            raise Refusal(f"{user_line_of(error) or definition_line(request.fn)}: {_needs_data(error)}") from error
        except Exception as error:
            failure, kinds = error, {*concrete, *session.symbolic_kinds()}
            attempts += [each for each in ({float}, {int}, {float, int}) if each <= kinds and each not in attempts]
    message = str(failure) or traceback.format_exception_only(failure)[-1].strip()
    where = user_line_of(failure) or definition_line(request.fn)
    raise error_like(kind_of(failure), f"{where}: {type(failure).__name__}: {message}") from failure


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


def _line_of(change: StateChange, request: Request, concrete: Collection[type]) -> str:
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
        self._signature = signature = Signature(request.dynamic)
        signature.varying.update(request.symbolic)
        self._symbols = SymbolTable(RankPosition(signature.topology, request.rank), concrete)
        self._origins = Origins(signature.path_of)
        self._recorder = Recorder(self._symbols, self._origins)
        self._streams = Streams(self._recorder)
        self._fakes = Fakes(signature, self._recorder, self._streams, self._overrides)
        self._ranks = RankQueries(signature.topology, self._recorder)
        self._collectives = Collectives(self._recorder, self._ranks)
        self._rules = Redistributor(self._symbols, self._collectives)
        self._sharded = ShardedModules(self._recorder, self._rules, self._collectives)
        self.reads = Reads(self._fakes, self._ranks, self._overrides)
        self.effects = Effects(self._fakes, self.reads, self._overrides)

    def symbolic_kinds(self) -> set[type]:
        return set(map(type, self._symbols.values.values()))

    def run(self) -> Trace:
        with self._overrides, ambient.isolated():
            self._install()
            call = self._fakes.call(self._request.fn, self._request.arguments)
            with ops.plain_eager(), self._symbols.env.faking(), self._recorder:
                with self._origins.watching_optimizers():
                    returned = self.reads.follow(call)
                self._collectives.finish()
                self._sharded.finish()
                self._streams.finish()
                self._recorder.record_flags()
                describer = ResultDescriber(self._fakes, self._ranks)
                effects = self.effects.describe(describer, self._origins.stepped)
                result = describer.describe(returned, "The step's result")
            if self._recorder.refusal:
                raise self._recorder.refusal
            return self._gather(describer, result, effects)

    def _install(self) -> None:
        overrides, product = self._overrides, functools.partial(grouped_mm, self._symbols)
        overrides.method(CompiledCallable, "is_traced", lambda _: True)
        log_with_stock_functions(overrides)
        numbers.install(overrides)
        symbolic.allow_symbolic_dtensors(overrides)
        self._origins.install(overrides)
        self._ranks.install(overrides)
        self._collectives.install(overrides)
        self._sharded.install(overrides)
        self._streams.install(overrides)
        DirectAccess(self._recorder, self._fakes).install(overrides)
        Randomness(self._recorder, self._ranks, self._collectives).install(overrides)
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

    def _gather(self, describer: ResultDescriber, result: Result, effects: list[Effect]) -> Trace:
        recorder, symbols, ranks = self._recorder, self._symbols, self._ranks
        for path, first in self._signature.shared.items():
            recorder.inputs[path].alias = f"storage of {first}"
        if recorder.device and self.reads.names_a_device:
            symbols.pin_device(recorder.device.index)
        ops, conditions = recorder.finished_ops(), symbols.finish()
        return Trace(
            graph=Graph(
                recorder.inputs, symbols.parameters(), list(ranks.groups), recorder.constants, ops, describer.outputs
            ),
            reads=(*self.reads.found, Settings()),
            symbols=symbols.sources,
            values=symbols.values,
            conditions=conditions,
            groups=ranks.groups,
            flattened=tuple(ranks.flattened),
            result=result,
            effects=tuple(effects),
        )
