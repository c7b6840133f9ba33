"""One trace of a step: sets up every override, runs the function, and gathers what a program needs."""

import contextlib
import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.distributed.tensor import DTensor

from onerank._torch import ambient, autograd, gpu_properties, modules, ops, packed, sharding, subclasses
from onerank._torch import symbols as symbolic
from onerank._torch.overrides import Overrides, log_with_stock_functions
from onerank.capture.attempts import Attempt, Request, TryAgain
from onerank.capture.blocks.sharing import Blocks, Unshared
from onerank.capture.calls.adam import fuse_adam
from onerank.capture.calls.attention import Attention
from onerank.capture.calls.backward import Backward, check_effects
from onerank.capture.calls.branches import Branches, Unanswered
from onerank.capture.calls.control_flow import ControlFlow
from onerank.capture.calls.updates import Updates
from onerank.capture.cases import Cases
from onerank.capture.devices.direct_access import DirectAccess
from onerank.capture.devices.streams import Streams
from onerank.capture.origins import Origins
from onerank.capture.python import numbers
from onerank.capture.python.describer import ResultDescriber
from onerank.capture.python.effects import Effects
from onerank.capture.python.fake_tensors import FakeInput
from onerank.capture.python.fakes import Fakes
from onerank.capture.python.handlers import Handlers
from onerank.capture.python.inspector import Inspector
from onerank.capture.python.leaks import check_for_leaks
from onerank.capture.python.library_reads import Operators, library_reads
from onerank.capture.python.output import PrintedOutput
from onerank.capture.python.reads import Reads
from onerank.capture.python.schedulers import Schedulers
from onerank.capture.python.text import Texts
from onerank.capture.python.write_only import WasRead
from onerank.capture.ranks.collectives import Collectives
from onerank.capture.ranks.ddp import Replicas
from onerank.capture.ranks.fsdp import ShardedModules
from onerank.capture.ranks.randomness import Randomness
from onerank.capture.ranks.rank_queries import RankQueries
from onerank.capture.recorder import Recorder
from onerank.capture.shape_rules import ShapeRules
from onerank.capture.short_shards import watch_layout_queries
from onerank.capture.symbols import ShortShards, SymbolTable
from onerank.errors import RANK_AS_INDEX, Error, Refusal
from onerank.graph.ir import Collective, Formula, Graph, Op, Symbol, Value, variables_of
from onerank.ops.aten import ZEROS
from onerank.ops.basic import SUSPEND
from onerank.program import results, sources
from onerank.program.program import Condition, Derivative, Entry, Guards
from onerank.signature.call import Signature
from onerank.signature.code import called_by_user, was_raised_on_purpose
from onerank.signature.position import RankPosition
from onerank.signature.walk import CompiledCallable
from onerank.spmd.redistribute import Redistributor

_MOST_WRONG_GUESSES = 3  # that a container is only written
_MOST_UNSHARED = 2  # kinds of block, each of which costs a trace


@dataclasses.dataclass(frozen=True)
class Trace:
    graph: Graph  # its inputs are named by their paths, and it may suspend once
    earlier: dict[str, Value | Symbol]  # what the segments before it have defined
    given: dict[str, Value | Symbol]  # by the caller's backward pass
    entries: list[Entry]  # but for what follows from the graph
    signature: Signature
    reads: tuple[sources.Read, ...]
    symbols: dict[str, sources.Source]
    values: dict[str, Any]
    conditions: tuple[Condition, ...]
    groups: dict[str, sources.GroupRef]
    flattened: tuple[sources.FlatMesh, ...]
    cases: Cases  # of the symbols that vary over the ranks
    upper_bounds: dict[str, int]  # of the sizes that depend on data, where they are known
    written: set[Value]  # by the call before it returns, in the segments before this one too
    ops_hash: str
    warnings: list[str]
    gpu_properties: frozenset[str]  # that it asked for


@dataclasses.dataclass
class _Part:
    """An entry point, while it is traced."""

    start: int
    end: int
    outputs: list[Value | Formula]
    entry: Entry


class Session:
    def __init__(self, request: Request, attempt: Attempt) -> None:
        self._request, self._attempt, self._overrides = request, attempt, Overrides()
        self._signature = signature = Signature()
        signature.varying.update(attempt.symbolic)
        position = RankPosition(signature.topology, request.rank)
        short_shards = ShortShards.APART if request.answers else attempt.short_shards
        self._symbols = SymbolTable(
            position, attempt.concrete, short_shards, lambda way: self._try_again(short_shards=way)
        )
        self._origins = Origins(signature.path_of)
        self._recorder = recorder = Recorder(self._symbols, self._origins)
        self._fakes = fakes = Fakes(signature, recorder, self._overrides)
        self._ranks = RankQueries(signature.topology, recorder)
        self._collectives = Collectives(recorder, self._ranks)
        self._rules = Redistributor(self._symbols, self._collectives)
        self._sharded = ShardedModules(
            fakes, self._rules, self._collectives, lambda: self._is_callers_pass, request.fullgraph
        )
        self._replicas = Replicas(fakes, self._collectives, lambda: self._is_callers_pass, request.fullgraph)
        self._streams, self._memory = Streams(recorder), DirectAccess(recorder, fakes)
        self._branches = Branches(recorder, request.answers, attempt.branches_within_ops)
        self._texts = Texts(recorder, attempt.concrete, self._retry_with_plain)
        self._inspector = Inspector(fakes, self._texts, self._retry_with_plain)
        self._output = output = PrintedOutput(self._texts, self._overrides)
        self.reads = reads = Reads(fakes, self._ranks, self._inspector)
        self._operators = Operators(recorder, reads.read_now)
        self.effects = Effects(fakes, output.log, reads.read_now, self._are_zeros_plain)
        reads.caches.effects_so_far = self.effects.so_far
        schedulers = Schedulers(fakes, output.log, self._overrides)
        reads.on_lazy, reads.before_attribute = schedulers.note, schedulers.check_read
        output.read, output.path_of, self._ranks.read = reads.read, fakes.path_of, reads.read_now
        fakes.on_wrapper = functools.cache(self._watch_wrappers)
        fakes.stand_ins = self._streams.stand_in, output.stand_in
        self.blocks = Blocks(fakes, reads, output.log, attempt.unshared, lambda: self._is_callers_pass)
        self._callers_hooks = autograd.saved_tensor_hooks()
        self._hooks_left_out = not attempt.keeps_saved_tensor_hooks and self._callers_hooks is not None
        self._is_callers_pass = self._checks_for_nans = False
        self._used_roots: list[Any] = []
        self._gpu_properties: set[str] = set()

    @property
    def interruption(self) -> BaseException | None:
        return self._fakes.interception.interruption

    @property
    def sizes(self) -> set[str]:
        return self._signature.sizes

    @property
    def has_branched(self) -> bool:
        return bool(self._request.answers) and self._branches.are_all_used

    @property
    def has_communicated(self) -> bool:
        return any(isinstance(op.target, Collective) for op in self._recorder.ops)

    def symbolic_kinds(self) -> set[type]:
        return set(map(type, self._symbols.values.values()))

    def assumed(self) -> tuple[Guards, dict[str, Any]]:
        """After `run` has failed: what the trace had read and assumed by then, and its symbols' values."""
        conditions = self._symbols.finish()
        return Guards(tuple(self.reads.found), {}, {}, self._symbols.sources, conditions), self._symbols.values

    def run(self) -> Trace:
        """A trace that fails, or stops at a branch, counts only if it has run every block on this rank's own shards."""
        try:
            trace = self._run()
            stops = self._symbols.shares_short_shards and trace.entries[0].branch
            if stops or not self._symbols.serves_own_rank(trace.conditions):
                self._try_again(short_shards=ShortShards.APART)
            if not self.blocks.failed:
                return trace
        except (Exception, Unshared) as error:
            if error is self.interruption or not (self.blocks.are_shared or self._symbols.shares_short_shards):
                raise
            if not self.blocks.are_shared:
                self._try_again(short_shards=ShortShards.APART)
        if self.blocks.failed and len(self._attempt.unshared) < _MOST_UNSHARED:
            self._try_again(unshared=self._attempt.unshared | {self.blocks.failed})
        self._try_again(shares_blocks=False)

    def _run(self) -> Trace:
        contents = sources.Contents(tuple(sorted(self._attempt.unread)))
        with self._overrides as stack, ambient.isolated():
            stack.enter_context(ambient.without_dispatch_modes())
            if self._hooks_left_out:
                stack.enter_context(autograd.without_saved_tensor_hooks())
            with ambient.without_modes():
                self._install()
            self.reads.found[contents] = None
            call = self._fakes.call(self._request.fn, self._request.arguments, contents)
            with ops.plain_eager(), self._symbols.env.faking(), self._recorder:
                try:
                    parts = self._parts(call)
                except WasRead:  # once the step has ended, as where a wrapper's attributes are searched for tensors
                    self._retry_if_read()
                    raise
                except BaseException as error:  # the step's finalizers must run while their effects go nowhere
                    with contextlib.suppress(Exception):
                        traceback.clear_frames(error.__traceback__)
                    raise
            self.reads.finish()
            self._memory.finish()
        with ambient.without_modes():
            trace = self._gather(*parts)
            check_for_leaks(trace.entries, trace.graph.ops, self._fakes, self._inspector.passing_ids)
        return trace

    def _install(self) -> None:
        overrides, recorder = self._overrides, self._recorder
        as_python = functools.partial(self._try_again, has_python_control_flow=True)
        overrides.method(CompiledCallable, "is_traced", lambda _: True)
        overrides.method(torch, "set_anomaly_enabled", self._note_anomaly_mode)
        log_with_stock_functions(overrides)
        numbers.install(overrides, recorder)
        watch_layout_queries(overrides, self._symbols)
        symbolic.allow_symbolic_products(overrides)
        autograd.watch_gradients(overrides, self._before_grad, symbolic.FakeTensor, DTensor)
        autograd.watch_backward(overrides, self._before_backward)
        packed.override_packed_sequences(overrides, self._refuse_packed)
        gpu_properties.watch(overrides, self._gpu_properties, called_by_user)
        self._sharded.install(overrides, self._read_gradients, self._output.log)
        for part in (
            self._origins,
            self._ranks,
            self._collectives,
            self._streams,
            self._memory,
            self._branches,
            self._texts,
            Handlers(recorder),
            self._replicas,
            Randomness(recorder, self._ranks, self._collectives),
            ShapeRules(recorder),
            Attention(recorder),
            ControlFlow(recorder, self.effects.so_far, None if self._attempt.has_python_control_flow else as_python),
        ):
            part.install(overrides)
        if self._attempt.shares_blocks and not (self._request.answers or self._request.derivatives):
            self.blocks.install(overrides)
        self._output.install()
        sharding.isolate_propagation(overrides, recorder.paused)
        sharding.override_shard_rules(overrides, self._rules)
        modules.update_one_tensor_at_a_time(overrides, Updates(recorder).run)
        if self._request.fuses:
            modules.override_foreach_adam(overrides, functools.partial(fuse_adam, recorder))
        self._fakes.interception.wrap_signal_handlers()

    def _refuse_packed(self) -> NoReturn:
        raise self._recorder.refuse("how many ops a packed sequence takes depends on data. Pad it, and use a mask.")

    def _note_anomaly_mode(self, is_on: bool, checks_nans: bool = True) -> None:
        self._checks_for_nans |= is_on and checks_nans

    def _read_gradients(self) -> None:
        if not self._signature.has_gradients:
            with autograd.without_saved_tensor_hooks(self._callers_hooks):  # the step's own are no part of the call
                self.reads.read_now(sources.Gradients())

    def _before_grad(self, tensor: torch.Tensor) -> None:
        if self._is_callers_pass and not self._fakes.path_of(tensor):  # as a reentrant checkpoint has them
            return
        if self._is_callers_pass and called_by_user() and (path := self._fakes.path_of(tensor)):
            raise self._recorder.refuse(
                f"it uses `{path}.grad`, which may change after the forward pass. Return the gradient instead."
            )
        self._read_gradients()
        self._sharded.before_grad(tensor)

    def _watch_wrappers(self) -> None:
        """On the base class, so that the user's classes stay as they are."""

        def before_grad(tensor: torch.Tensor) -> None:
            if subclasses.is_subclass(type(tensor)):
                self._before_grad(tensor)

        autograd.watch_gradients(self._overrides, before_grad, torch.Tensor)

    def _are_zeros_plain(self, wrapper: torch.Tensor) -> bool:
        """Only its class can tell. If they are not, no trace may keep what asking has done."""
        if not self._attempt.expects_plain_zeros:
            return False
        effects, ops, start = self.effects.so_far(), self._recorder.ops, len(self._recorder.ops)
        zeros = torch.zeros_like(wrapper, memory_format=torch.preserve_format)
        is_plain = not subclasses.is_wrapped(zeros) and zeros.dtype == wrapper.dtype and ops[-1].target in ZEROS
        has_effect = self.effects.so_far() != effects or any(op.written or op.must_run for op in ops[start:])
        if has_effect or not is_plain or ops[-1].values != self._recorder.values(zeros):
            self._try_again(expects_plain_zeros=False)
        del ops[start:]  # a later trace, for which the state exists, must have the same ops
        return True

    def _before_backward(self, roots: list[Any], keeps_graph: bool) -> None:
        if not self._is_callers_pass:
            if self._hooks_left_out:
                self._try_again(keeps_saved_tensor_hooks=True)
            self._read_gradients()
            self._used_roots += [] if keeps_graph else roots

    def _try_again(self, **changes: Any) -> NoReturn:
        raise TryAgain(dataclasses.replace(self._attempt, **changes))

    def _retry_with_plain(self, numbers: set[Any]) -> NoReturn:
        if numbers <= self._attempt.concrete:
            raise self._recorder.refuse("this code needs the plain value of a number that varies. Pass it in.")
        self._try_again(concrete=self._attempt.concrete | numbers)

    @contextlib.contextmanager
    def _running_the_step(self) -> Iterator[None]:
        """What the step's own `except` swallows is raised all the same."""
        try:
            with self._origins.watching_optimizers(), self.reads.following():
                yield
        except (Unanswered, WasRead):
            pass
        except SystemExit:  # unless a signal's handler raised it, which `interruption` tells
            self._recorder.refuse("the step exits. Return a flag, and exit outside the step.")
        self._retry_if_read()
        if error := self.interruption or self._recorder.refusal or self.reads.swallowed:
            raise error

    def _retry_if_read(self) -> None:
        if path := self.effects.was_read:
            unread = self._attempt.unread - {path} if self._attempt.wrong_guesses < _MOST_WRONG_GUESSES else frozenset()
            self._try_again(unread=unread, wrong_guesses=self._attempt.wrong_guesses + 1)

    def _parts(self, call: Callable[[], Any]) -> tuple[_Part, _Part | None, Backward | None]:
        returned, raises = None, False
        with self._running_the_step():
            try:
                returned = call()
            except (Exception, SystemExit) as error:
                is_the_steps = self._attempt.keeps_errors or was_raised_on_purpose(error) or type(error) is SystemExit
                has_acted = self.has_branched or (self._attempt.keeps_errors and self.has_communicated)
                if not (has_acted and is_the_steps) or isinstance(error, (Error, *symbolic.NEEDS_DATA)):
                    raise
                returned, raises = error.with_traceback(None), True
        with ambient.without_function_modes():
            branches = self._branches
            if branches.branch and self.blocks.are_shared:
                raise Unshared
            if branches.branch and branches.end is not None:
                self._guess(only_counters=True)
                return _Part(branches.start, branches.end, branches.outputs, _entry(branch=branches.branch)), None, None
            self._guess()
            describer = ResultDescriber(self._fakes, self._ranks, self._texts)
            main = self._finish(
                branches.start, describer, returned, raises=raises, no_backward=self._attempt.no_backward
            )
            inputs = dict(self._fakes.tensors)
            for order, wanted in enumerate(self._request.derivatives):
                main, describer = self._derive(self._backward_of(main, describer, inputs), wanted, order, inputs)
            if raises or self._attempt.no_backward:
                return main, None, None
            backward = self._backward_of(main, describer, inputs)
            if not self._request.fullgraph:
                backward.check_boundary(self._signature, self._request.is_part)
            return (main, self._trace_backward(main, backward), backward) if backward.outputs else (main, None, None)

    def _backward_of(self, main: _Part, describer: ResultDescriber, inputs: dict[str, FakeInput]) -> Backward:
        used_up = autograd.nodes_behind(self._used_roots if describer.computed else ())
        return Backward(self._fakes, inputs, describer, used_up, (main.entry.result, main.entry.effects))

    @contextlib.contextmanager
    def _callers_pass(self) -> Iterator[None]:
        """For a backward pass that is the caller's."""
        self._is_callers_pass = True
        with contextlib.ExitStack() as stack, self._running_the_step():
            for each in self._fakes.tensors.values():
                stack.enter_context(each.without_hooks())
            yield

    def _derive(
        self, backward: Backward, wanted: Derivative, order: int, inputs: dict[str, FakeInput]
    ) -> tuple[_Part, ResultDescriber]:
        gradients = None
        with self._callers_pass():
            gradients = backward.derive(wanted, order, inputs)
        if gradients is None:
            raise Refusal("its backward pass branches on data.")
        self._finish(0, ResultDescriber(self._fakes, self._ranks, self._texts), None)  # its effects are dropped
        describer = ResultDescriber(self._fakes, self._ranks, self._texts)
        return self._finish(0, describer, gradients, no_backward=self._attempt.no_backward), describer

    def _guess(self, only_counters: bool = False) -> None:
        """A counter that is pinned, or a growing list that is looked into, would cost a program for each call."""
        if self._attempt.may_guess and int not in self._attempt.concrete:
            counters, grown = self.effects.counters(), set() if only_counters else self._grown()
            if counters or grown:
                self._try_again(
                    symbolic=self._attempt.symbolic | counters, unread=self._attempt.unread | grown, may_guess=False
                )

    def _grown(self) -> set[str]:
        """A derivative's trace may only find fewer outputs than the call's did, so that their count shows a change."""
        return set() if self._request.derivatives else self.effects.grown()

    def _finish(self, start: int, describer: ResultDescriber, returned: Any, **details: Any) -> _Part:
        for each in (self._collectives, self._sharded, self._replicas, self._streams, self.blocks):
            each.finish()
        self._recorder.record_flags()
        with subclasses.without_own_functions():  # no subclass may take these uses for the step's
            effects = self.effects.describe(describer, self._origins.stepped)
            result = describer.describe(returned, "The step's result")
        return _Part(
            start, len(self._recorder.ops), describer.outputs, _entry(result=result, effects=tuple(effects), **details)
        )

    def _trace_backward(self, main: _Part, backward: Backward) -> _Part:
        """If it fails, the step still compiles: nobody may want that pass."""
        start, gradients, ran_before = len(self._recorder.ops), None, set(self.reads.users_code)
        try:
            with self._callers_pass():
                gradients = backward.run()
            if gradients is None:
                raise Refusal("it branches on data. Call `backward()` inside the step.")
            if self._attempt.may_guess_in_backward and (grown := self._grown() - self._attempt.unread):
                self._try_again(unread=self._attempt.unread | grown, may_guess_in_backward=False)
            later = self._finish(start, ResultDescriber(self._fakes, self._ranks, self._texts), gradients)
            backward.narrow_sources(gradients, self._recorder.ops[start:])
        except Exception as error:
            may_be_a_symbols = not isinstance(error, Error) and self.symbolic_kinds() - self._attempt.concrete
            if (
                error is self.interruption
                or may_be_a_symbols
                or self.blocks.are_shared
                or self._symbols.shares_short_shards
            ):
                raise
            raise TryAgain(dataclasses.replace(self._attempt, no_backward=str(error))) from None
        ran = [each for each in self.reads.users_code if each not in ran_before]
        check_effects(main.entry, later.entry, len(backward.outputs), ran, self._signature, self._request.fullgraph)
        return later

    def _gather(self, main: _Part, later: _Part | None, backward: Backward | None) -> Trace:
        recorder, symbols, ranks, reads = self._recorder, self._symbols, self._ranks, self.reads
        for path, first in self._signature.shared.items():
            recorder.inputs[path].alias = f"storage of {first}"
        if recorder.device and reads.names_a_device:
            symbols.pin_device(recorder.device.index)
        ops, outputs = recorder.finished_ops(main.start, main.end), main.outputs
        if later and backward:
            ops.append(Op(SUSPEND, (outputs,), results=list(backward.given.values()), is_barrier=True))
            traced = recorder.finished_ops(later.start, later.end)
            ops, outputs = ops + backward.with_absent_gradients_cleared(traced, recorder.inputs.values()), later.outputs
            main.entry = dataclasses.replace(main.entry, differentiable=backward.description())
        tensors = self._fakes.tensors
        written = (path for path in self._signature.wrappers if autograd.version_of(tensors[path].tensor))
        main.entry = dataclasses.replace(main.entry, mutated=tuple(written))
        conditions = symbols.finish()
        if recorder.device:
            self._gpu_properties |= gpu_properties.asked_natively(self._operators.met)
        warnings = []
        if line := self._branches.rank_as_index:
            warnings.append(f"{line}: {RANK_AS_INDEX}")
        return Trace(
            graph=Graph(recorder.inputs, symbols.parameters(), list(ranks.groups), recorder.constants, ops, outputs),
            earlier=variables_of(recorder.ops[: main.start]),
            given=backward.given if backward else {},
            entries=[
                dataclasses.replace(part.entry, checks_for_nans=self._checks_for_nans) for part in (main, later) if part
            ],
            signature=self._signature,
            reads=(
                *reads.found,
                *library_reads(self._signature, reads.users_code, reads.library_code),
                *self._operators.sharding_reads(self._signature),
                sources.Settings(),
            ),
            symbols=symbols.sources,
            values=symbols.values,
            conditions=conditions,
            groups=ranks.groups,
            flattened=tuple(ranks.flattened),
            cases=symbols.cases,
            upper_bounds=symbols.upper_bounds(),
            written={each.base for op in recorder.ops[: main.end] for each in op.written},
            ops_hash=self._branches.ops_hash,
            warnings=warnings,
            gpu_properties=frozenset(self._gpu_properties),
        )


def _entry(result: results.Result | None = None, effects: tuple[results.Effect, ...] = (), **details: Any) -> Entry:
    return Entry((), (), (), (), result or results.Constant(None), effects, **details)
