"""Decides how each call of a block is traced.

A first call runs in place, to see whether a copy of its ops would do all that it does. The next one becomes a
template, and later calls with the same key are copies. Where that goes wrong, the step is traced again.
"""

import collections
import contextlib
import contextvars
import dataclasses
import decimal
import functools
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from onerank._torch import ambient, autograd, flags, meshes, modules
from onerank._torch.overrides import Overrides
from onerank._torch.tensors import local_of
from onerank.capture.blocks.block_copy import BlockCopy, Services
from onerank.capture.blocks.inputs import BlockCall, BlockInputs, Names, Unshareable
from onerank.capture.blocks.template import Template, TracedCall, check_ops
from onerank.capture.blocks.watcher import BlockWatcher
from onerank.capture.origins import is_block
from onerank.capture.python import handlers
from onerank.capture.python.fakes import Fakes
from onerank.capture.python.reads import Reads
from onerank.capture.python.snapshots import Snapshot
from onerank.capture.recorder import untraced
from onerank.graph.ir import Op, Value
from onerank.signature.holders import attributes_of

_FEWEST_BLOCKS = 3  # of one class: with fewer, none would be a mere copy
_CHANCES = 3  # calls in a row that may fail to be shared
_NUMBER = re.compile(r"(?<=[.\[])\d+(?=[.\]]|$)")
_SHOW_NODES = frozenset({"grad_fn", "get_gradient_edge", "output_nr"})  # of which a copy has other ones
_PER_TENSOR = re.compile(r"\.state\[| hooks (before|after) accumulation$")


@dataclasses.dataclass
class _Shared:
    template: Template
    inputs: BlockInputs  # which keeps alive what the key knows by its id
    found: list[tuple[torch.Tensor, bool]]  # the step's inputs that it finds by itself, and whether they need gradients


@dataclasses.dataclass
class _Kind:
    """The blocks of one class in one list."""

    label: str
    services: Services
    chances: int = _CHANCES
    has_passed: bool = False
    names: Names = dataclasses.field(default_factory=Names)
    templates: dict[Hashable, _Shared] = dataclasses.field(default_factory=dict)


class Blocks:
    def __init__(
        self,
        fakes: Fakes,
        reads: Reads,
        log: Sequence[Any],
        unshared: Collection[str],
        is_callers_pass: Callable[[], bool],
    ) -> None:
        """`log` has the step's effects so far, and `unshared` the labels of the kinds that are traced call by call."""
        self._fakes, self._recorder, self._reads, self._effects = fakes, fakes.recorder, reads, log
        self._unshared, self._is_callers_pass = unshared, is_callers_pass
        self._kinds: dict[str, _Kind] = {}
        self._copies: list[BlockCopy] = []  # autograd holds them weakly, since no cycle through its nodes is collected
        self._is_watching = self._has_hooked_a_node = False
        decimal.getcontext()  # which sets a context variable when it is first used, as within SymPy
        self._variables = dict(contextvars.copy_context())
        self._snapshots: list[Snapshot] = []  # of what a block can reach without a use of a module or an optimizer
        self._tables: dict[str, list[Snapshot]] = collections.defaultdict(list)  # the others, by their owner's path
        self._hidden: set[int] = set()  # the ids of those
        self._snapshots_seen = self._objects_seen = 0
        self._cached_casts: list[tuple[Value, _Kind]] = []  # the leaves that blocks have used under autocast
        self._autocast_start = 0
        self.reasons: list[str] = []
        self.are_shared = False
        self.failed: str | None = None  # the label of the kind that this trace should not have shared

    def install(self, overrides: Overrides) -> None:
        def clear_cache() -> None:
            self._check_casts()
            stock_clear()

        modules.around_module_calls(overrides, self._within)
        stock_clear = overrides.method(torch, "clear_autocast_cache", clear_cache)

    def finish(self) -> None:
        self._check_casts()
        names = (name for each in self._reads.users_code for name in each.co_names)
        if self.are_shared and (self._has_hooked_a_node or not _SHOW_NODES.isdisjoint(names)):
            self.reasons.append("each block is traced by itself: the step looks at autograd's nodes")
            raise Unshared

    def _check_casts(self) -> None:
        """Autocast casts a weight once until its cache is cleared, and a copy knows nothing of that cache.

        It raises nothing, since it runs while autocast's settings are being put back.
        """
        ops = self._recorder.ops[self._autocast_start :] if self._cached_casts and not self._is_watching else ()
        casts = collections.Counter(op.args[0] for op in ops if op.traits and op.traits.family == "_to_copy")
        if kind := next((kind for value, kind in self._cached_casts if casts[value] > 1), None):
            self._fail(kind.label, Unshareable("autocast would cast a weight once for several uses"))
        if not self._is_watching:
            self._cached_casts, self._autocast_start = [], len(self._recorder.ops)

    @contextlib.contextmanager
    def _within(self, module: torch.nn.Module) -> Iterator[None]:
        wrappers, path = self._fakes.interception.around_forward, self._fakes.path_of(module)
        with self._recorder.paused():
            self._has_hooked_a_node |= modules.hooks_a_node(module)
        if path and not self._is_watching and (kind := self._kind_of(module, path)) and kind.chances:
            wrappers[id(module)] = functools.partial(self._call, kind, module, path)
        try:
            yield
        finally:
            wrappers.pop(id(module), None)

    def _kind_of(self, module: torch.nn.Module, path: str) -> _Kind | None:
        if not is_block(module, path):
            return None
        if (label := f"{type(module).__name__} at {_NUMBER.sub('*', path)}") not in self._kinds:
            parent = self._fakes.signature.objects.get(re.sub(r"(\.\w+|\[\d+])$", "", path))
            siblings = (
                attributes_of(parent)[modules.CHILDREN].values() if isinstance(parent, torch.nn.Module) else parent
            )
            count = sum(type(each) is type(module) for each in siblings) if isinstance(siblings, Collection) else 0
            give_up = functools.partial(self._give_up, label)
            services = Services(self._recorder, self._new_watcher, self._is_callers_pass, self._check_modes, give_up)
            is_worthwhile = count >= _FEWEST_BLOCKS and label not in self._unshared
            self._kinds[label] = _Kind(label, services, _CHANCES * is_worthwhile)
        return self._kinds[label]

    def _call(self, kind: _Kind, module: Any, path: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = BlockCall(module, path, forward, args, kwargs)
        try:
            if autograd.current_pass() != self._recorder.origins.callers_pass or handlers.is_caught():
                raise Unshareable("it runs in a backward pass, or within a `try`")
            inputs = self._inputs(call, kind.names)
            self._check_modes(inputs.operands)
        except Unshareable as reason:
            self._miss(kind, path, reason)
            inputs = None
        if inputs is None:
            return call.run()
        self._recorder.record_flags()
        if not kind.has_passed:
            return self._try_in_place(kind, call, inputs)
        shared = kind.templates.get(inputs.key)
        if shared and all(tensor.requires_grad == needed for tensor, needed in shared.found):
            kind.chances = _CHANCES
        else:
            kind.chances -= 1
            shared = self._new_template(kind, call, inputs)
        if ambient.caches_casts():
            leaves = (each for each in inputs.operands if each.is_leaf and each.requires_grad)
            self._cached_casts += [(self._recorder.value(local_of(each)), kind) for each in leaves]
        with untraced():
            self._copies.append(BlockCopy(kind.services, shared.template, inputs.operands))
            return self._copies[-1].forward()

    def _try_in_place(self, kind: _Kind, call: BlockCall, inputs: BlockInputs) -> Any:
        start, first_node, watcher = len(self._recorder.ops), autograd.next_node_number(), self._new_watcher()
        with self._watching(watcher, call, inputs):
            result = call.run()
        try:
            self._checked(kind, call, inputs, watcher, self._recorder.ops[start:], result, first_node)
            kind.has_passed, kind.chances = True, _CHANCES
        except Unshareable as reason:
            self._miss(kind, call.path, reason)
        return result

    def _new_template(self, kind: _Kind, call: BlockCall, inputs: BlockInputs) -> _Shared:
        self.are_shared = True
        template, watcher = Template(self._fakes, call, inputs), self._new_watcher()
        try:
            with template.tracing() as twin:
                given, first_node = self._inputs(twin, kind.names), autograd.next_node_number()
                with self._watching(watcher, twin, given):
                    result = twin.run()
                template.run = self._checked(kind, twin, given, watcher, template.forward.ops, result, first_node)
            after = self._inputs(call, kind.names)  # the code may have asked for more names
            if not after.has_operands_of(inputs):
                raise Unshareable("it can find one of its tensors elsewhere too")
        except Exception as reason:  # the step must not catch an error that eager would not raise
            self._give_up(kind.label, reason)
        found = (
            self._fakes.tensors[path].tensor
            for path, each in self._recorder.inputs.items()
            if each in template.shared
            if path in self._fakes.tensors
        )
        kind.templates[after.key] = _Shared(template, after, [(each, each.requires_grad) for each in found])
        return kind.templates[after.key]

    @contextlib.contextmanager
    def _watching(self, watcher: BlockWatcher, call: BlockCall, inputs: BlockInputs) -> Iterator[None]:
        recorder = self._recorder
        before, lifted = (
            (len(self._effects), self._reads.caches.uses, len(recorder.may_share_storage)),
            len(recorder.lifted),
        )
        self._is_watching, subclass_ops = True, recorder.subclass_ops
        try:
            with watcher.forward(call, inputs):
                yield
        finally:
            self._is_watching = False
        if before != (len(self._effects), self._reads.caches.uses, len(recorder.may_share_storage)):
            watcher.problem = "it has an effect"
        if recorder.subclass_ops != subclass_ops:
            watcher.problem = "it uses a tensor subclass"
        if not all(real.untyped_storage().resizable() for real, _, _ in recorder.lifted[lifted:]):
            watcher.problem = "it makes a tensor of an array"

    def _checked(
        self,
        kind: _Kind,
        call: BlockCall,
        inputs: BlockInputs,
        watcher: BlockWatcher,
        ops: Sequence[Op],
        result: Any,
        first_node: int,
    ) -> TracedCall:
        recorder, names = self._recorder, kind.names
        kind.names |= watcher.names
        if watcher.problem:
            raise Unshareable(watcher.problem)
        if kind.has_passed and kind.names.modules != names.modules:
            raise Unshareable("it uses a module that the others do not")
        after = self._inputs(call, names)
        if after.key != inputs.key or not after.has_operands_of(inputs):
            raise Unshareable("it changes what it was given")
        with recorder.paused():
            run = TracedCall(self._fakes, inputs, ops, result, first_node)
            bases = {id(each): recorder.value(local_of(each)).base for each in (*inputs.operands, *inputs.fixed)}
            states = (
                each for each in inputs.operands if not each.requires_grad and not isinstance(each, torch.nn.Parameter)
            )
            own = {*run.made, *(bases[id(each)] for each in states)}
            shared = {*bases.values(), *recorder.inputs.values(), *recorder.constants, *recorder.random_keys}
            check_ops(recorder, ops, own, shared.__contains__)
        return run

    def _inputs(self, call: BlockCall, names: Names) -> BlockInputs:
        fakes = self._fakes
        with self._recorder.paused():
            if fakes.snapshots.changed_arrays() or fakes.changed_objects():
                raise Unshareable("the step has changed an object that cannot be looked into")
            reachable = self._reachable()
            used = [each for path in sorted(names.modules) for each in self._tables[path]]
            changed = [
                (id(each), *changes)
                for each in (*reachable, *used)
                if (changes := (*each.changes(), *each.new_order()))
            ]
            variables = (
                pair for pair in contextvars.copy_context().items() if self._variables.get(pair[0]) is not pair[1]
            )
            settings = *ambient.ambient_state().values(), *flags.kernel_flags().values()
            settings += ambient.caches_casts(), torch.is_autocast_cache_enabled()
            counts = fakes.snapshots.untracked_writes, len(self._effects) if fakes.signature.unread else 0
            surroundings = *settings, *counts, *meshes.entered_meshes(), str(self._recorder.origins.here().phase)
            return BlockInputs(
                fakes, call, names, (*changed, *((id(key), each) for key, each in variables), surroundings)
            )

    def _reachable(self) -> list[Snapshot]:
        """All snapshots would make each block's cost grow with the model."""
        walk, snapshots = self._fakes.signature, self._fakes.snapshots.by_holder
        for each in list(snapshots.values())[self._snapshots_seen :] if len(snapshots) > self._snapshots_seen else ():
            path, (owner, _, name) = self._fakes.path_of(each.holder), each.path.rpartition(".")
            owner = owner if name in modules.HOOK_TABLES else each.path
            is_table = not path and isinstance(walk.objects.get(owner), torch.nn.Module | torch.optim.Optimizer)
            if is_table:
                self._tables[owner].append(each)
                self._hidden.add(id(each))
            elif not (_PER_TENSOR.search(each.path) and each.path not in walk.revisited):
                self._snapshots.append(each)
        for value in (
            list(walk.objects.values())[self._objects_seen :] if len(walk.objects) > self._objects_seen else ()
        ):
            if id(table := self._fakes.snapshot_of(value)) in self._hidden and table:  # as `vars(module)` is
                self._snapshots.append(table)
        self._snapshots_seen, self._objects_seen = len(snapshots), len(walk.objects)
        return self._snapshots

    def _check_modes(self, tensors: Sequence[torch.Tensor]) -> None:
        recorder = self._recorder
        if autograd.saved_tensor_hooks() or autograd.is_transforming() or torch.is_inference_mode_enabled():
            raise Unshareable("it runs under a checkpoint, a transform or inference mode")
        if ambient.function_modes() or not recorder.may_copy_ops(list(map(local_of, tensors))):
            raise Unshareable("each of its ops must be seen")

    def _new_watcher(self) -> BlockWatcher:
        return BlockWatcher(self._fakes, self._reads)

    def _miss(self, kind: _Kind, path: str, reason: Exception) -> None:
        kind.chances -= 1
        self.reasons.append(f"`{path}` is traced by itself: {reason}")

    def _fail(self, label: str, reason: Exception) -> None:
        self.reasons.append(f"each {label} is traced by itself: {reason}")
        self.failed = self.failed or label

    def _give_up(self, label: str, reason: Exception) -> NoReturn:
        self._fail(label, reason)
        raise Unshared


class Unshared(BaseException):
    """Ends a trace that should not have shared some blocks."""
