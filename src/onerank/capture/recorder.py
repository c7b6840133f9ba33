"""The dispatch mode that writes down each op on a local tensor, after autograd and DTensor have done their part."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from sys import settrace  # the stock one, since capture overrides it
from typing import Any, cast

import torch
from torch.distributed.tensor import DTensor

from onerank._torch import ambient, devices, flags, subclasses
from onerank._torch import symbols as symbolic
from onerank._torch.meshes import real_tensors
from onerank._torch.ops import DispatchMode, Operator, Traits, is_active, is_innermost, out_of_place, traits_of
from onerank._torch.tensors import storage_id
from onerank.capture.devices import real_kernels
from onerank.capture.origins import Origins
from onerank.capture.ranks.scalars import HiddenScalars
from onerank.capture.recording import KeyDraw, Recording
from onerank.capture.short_shards import run_shape_rule
from onerank.capture.symbols import SymbolTable
from onerank.errors import Refusal
from onerank.graph.ir import Formula, Op, Size, Symbol, Value, leaves, map_leaves
from onerank.graph.renamer import Renamer
from onerank.ops.basic import CHECK, SET_KERNEL_FLAGS
from onerank.signature.code import user_line

aten = torch.ops.aten
_strides_of = torch.Tensor.stride  # a fake's own method is watched, and looks at the stack

# Given an operator, its traits and its arguments; returns NotImplemented to leave the op to the next rule.
Rule = Callable[[Operator, Traits, tuple[Any, ...], dict[str, Any]], Any]


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """For work in which none of the step's code runs, since following calls is slow."""
    tracer = sys.gettrace()
    settrace(None)
    try:
        yield
    finally:
        settrace(tracer)


class Recorder(DispatchMode):
    """A tensor is known by its storage and geometry, so aliases made outside dispatch need no special care."""

    def __init__(self, symbols: SymbolTable, origins: Origins) -> None:
        super().__init__()
        self.symbols, self.origins = symbols, origins
        self.rules: list[Rule] = []
        self.must_see_ops: list[Callable[[Sequence[torch.Tensor]], bool]] = []  # whether a rule must, on these tensors
        self.ops: list[Op] = []
        self.random_keys: set[Value] = set()  # and the seeds that they are made of
        self.constants: dict[Value, torch.Tensor] = {}
        self.inputs: dict[str, Value] = {}
        self.refusal: Refusal | None = None  # kept, in case the step swallows it
        self.may_share_storage: list[tuple[int, tuple[Value, Value]]] = []  # from which op on
        self.device: torch.device | None = None  # the accelerator, once the trace has met it
        self.follow: Callable[[], None] = lambda: None  # the step's calls, if it is running
        self.subclass_ops = 0  # that were left to a subclass
        self._flags = flags.kernel_flags()
        self._copies_in_background = False
        self._known: dict[int, dict[Any, Value]] = {}
        self._literals: set[int] = set()
        self._kept: list[Any] = []  # storage ids are unique only among live storages
        self._storages: dict[int, Any] = {}  # weak references
        self.lifted: list[tuple[torch.Tensor, torch.Tensor, Value]] = []  # a literal, its data then, and its copy
        self._paused = False
        self._operands_seen: dict[Value, torch.Tensor] | None = None
        self._recording: Recording | None = None
        self._last_writes: dict[Value, int] = {}  # among the first `_ops_seen` ops
        self._ops_seen = 0
        self._passed_on: Operator | None = None
        self._scalars = HiddenScalars()

    def refuse(self, message: str) -> Refusal:
        self.refusal = self.refusal or Refusal(message).at(user_line(quote=True))
        return self.refusal

    @property
    def is_recording(self) -> bool:
        """False while a shape rule runs, or DTensor plans."""
        return not self._paused and is_active(self)

    def live_values(self) -> set[Value]:
        """The bases that Python can still reach."""
        tables = (table for storage, table in self._known.items() if not self._storages[storage].expired())
        return {value.base for table in tables for value in table.values()}

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Record nothing. None of the user's code runs meanwhile, so stop following calls too."""
        paused, tracer, self._paused = self._paused, sys.gettrace(), True
        settrace(None)
        try:
            yield
        finally:
            self._paused = paused
            settrace(tracer)

    @contextlib.contextmanager
    def recording_apart(self, seen: dict[Value, torch.Tensor]) -> Iterator[list[Op]]:
        """Into a list of its own, past the step's dispatch modes. `seen` gets a tensor for each operand."""
        before, self.ops, self._operands_seen = (self.ops, self._operands_seen), [], seen
        try:
            with ambient.without_dispatch_modes(), self.symbols.env.fake_mode, self:
                yield self.ops
        finally:
            self.ops, self._operands_seen = before

    @contextlib.contextmanager
    def recording(self, recording: Recording) -> Iterator[None]:
        before = self.ops, self.origins.ranges
        self.ops, self.origins.ranges, self._recording = recording.ops, [], recording
        self._known.update(recording.known)
        try:
            yield
        finally:
            (self.ops, self.origins.ranges), self._recording = before, None
            for storage in recording.known:
                del self._known[storage]

    def may_copy_ops(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether ops on these tensors may be added without being dispatched."""
        is_plain = is_innermost(self) and not self._copies_in_background and not self.origins.batch
        return is_plain and not any(test(tensors) for test in self.must_see_ops)

    def draw_keys(
        self, make: Callable[[], Sequence[torch.Tensor]], shapes: Sequence[tuple[int, ...]], device: Any
    ) -> Sequence[torch.Tensor]:
        """`make` gives int32 tensors of these shapes. A recording leaves that to its copies."""
        start = len(self.ops)
        if self._recording is None:
            keys = make()
            operands = (each for op in self.ops[start:] for each in op.tensor_operands)
            self.random_keys.update(each.base for each in (*operands, *map(self.value, keys)))
        else:
            keys = [self.fake(shape, (1,) * len(shape), torch.int32, device) for shape in shapes]
            self._recording.draws.append(
                draw := KeyDraw(start, make, list(map(self._define, keys)), self.origins.now())
            )
            self.random_keys.update(draw.keys)
        return keys

    def last_write(self, bases: Iterable[Value]) -> int:
        """The place of the last op that writes to any of them, or -1."""
        for at, op in enumerate(self.ops[self._ops_seen :], self._ops_seen):
            self._last_writes.update((each.base, at) for each in op.written)
        self._ops_seen = len(self.ops)
        return max((self._last_writes.get(each, -1) for each in bases), default=-1)

    def fake(self, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype, device: Any) -> torch.Tensor:
        with self.paused():
            return self.symbols.env.empty(shape, strides, dtype, device)

    def add_input(self, path: str, tensor: torch.Tensor) -> None:
        if (device := symbolic.device_of(tensor)).type not in ("cpu", "meta"):
            self.device = self.device or device
        recording, self._recording = self._recording, None  # an input outlasts it
        self.inputs[path] = self._define(tensor)
        self._recording = recording

    def allow_literal(self, tensor: torch.Tensor) -> torch.Tensor:
        """Let a real tensor, whose values the program's condition fixes, take part in the trace."""
        self._literals.add(storage_id(tensor))
        self._kept.append(tensor)
        return tensor

    def value(self, tensor: torch.Tensor) -> Value:
        if not symbolic.is_fake(tensor) and storage_id(tensor) in self._literals:
            tensor = self._lift(tensor)
        if found := self._find(tensor):
            if self._operands_seen is not None:
                self._operands_seen[found] = tensor
            return found
        if subclasses.is_subclass(type(tensor)):
            raise self.refuse(f"a {type(tensor).__name__} cannot be used here. Pass the tensors that it holds.")
        raise self.refuse(
            f"a tensor of shape {tuple(tensor.shape)} reaches the step by a way that onerank cannot see, so its values "
            "would be frozen. Pass it as an argument, or keep it on a module as a buffer."
        )

    def values(self, tensor: torch.Tensor) -> list[Value]:
        """Of all that holds this rank's data of a tensor of any class."""
        return list(map(self.value, subclasses.plain_tensors(tensor)))

    def operands(self, tree: Any) -> Any:
        return map_leaves(lambda x: self.value(x) if isinstance(x, torch.Tensor) else self.symbols.formula(x), tree)

    def append(self, op: Op) -> None:
        op.origin = self.origins.now()
        self.ops.append(op)

    def record(self, op: Op, results: Any) -> None:
        """Add an op that has no shape rule, with the fake tensors or new symbols that stand for its results."""
        op.returns_many = isinstance(results, list)
        for each in leaves(results):
            if isinstance(each, torch.Tensor):
                new = self._name_sizes(each)
                op.results.append(value := self._define(each))
                op.sizes += tuple(Size(symbol, value, accessor) for symbol, accessor in new)
            else:
                op.results.append(self.symbols.bind_unbacked(each))
        self.append(op)

    def record_write(self, op: Op, tensors: Sequence[torch.Tensor]) -> None:
        """Add an op that has no shape rule and no result, and may write to `tensors`."""
        self.record_flags()
        op.written = tuple(map(self.value, tensors))
        for tensor in tensors:
            symbolic.forget_known_value(tensor)
        self.symbols.env.forget_values()
        self.append(op)

    def record_flags(self) -> None:
        """If the step has changed a flag such as `allow_tf32`, the program changes it at the same point."""
        if (now := flags.kernel_flags()) != self._flags:
            self._flags = now
            self.append(Op(SET_KERNEL_FLAGS, (), now, is_barrier=True))

    def define_elsewhere(self, tensor: torch.Tensor) -> Value:
        """For a tensor that an entry point takes over, and that no op makes."""
        return self._define(tensor)

    def know(self, tensor: torch.Tensor, value: Value) -> None:
        """Take a new fake tensor for the result of an op that was copied."""
        if storage_id(tensor) not in self._known:
            self._storages[storage_id(tensor)] = symbolic.watch_storage(tensor)
        self._known.setdefault(storage_id(tensor), {}).setdefault(_geometry(tensor), value)

    def rebind(self, old: torch.Tensor, new: torch.Tensor) -> None:
        """From now on take `old` and its views from `new`, an equal tensor, so that `old` can be freed."""
        twins = Renamer({self.value(old).base: self.value(new).base})
        self.value(new).base.twin = self.value(old).base.twin or self.value(old).base
        table = self._known[storage_id(old)]
        table.update({geometry: twins.operand(value) for geometry, value in table.items()})

    def finished_ops(self, start: int, end: int) -> list[Op]:
        """Some of the ops, with each assumption about data checked as soon as its symbols are known."""
        for at, pair in self.may_share_storage:
            if any(value.base in pair for op in self.ops[at:] for value in op.written):
                raise Refusal(
                    "The step writes to a tensor after `pin_memory()`, which may or may not copy it. Clone the result "
                    "first."
                )
        defined_at = {each: at for at, op in enumerate(self.ops) for each in op.writes if isinstance(each, Symbol)}
        checks: dict[int, list[Op]] = {}
        for test in self.symbols.run_time_checks():
            at = max(defined_at.get(symbol, 0) for symbol in test.symbols)
            checks.setdefault(max(at, start - 1), []).append(Op(CHECK, (test,), origin=self.ops[at].origin))
        return [
            *checks.get(start - 1, ()),
            *(each for at in range(start, end) for each in (self.ops[at], *checks.get(at, ()))),
        ]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        distributed = DTensor in types
        if any(map(subclasses.is_subclass, types)):
            return self._leave_to_subclass(args, kwargs)
        if self._paused or op is torch.ops.prim.device.default:
            return NotImplemented if distributed else op(*args, **kwargs)
        tracer = sys.gettrace()
        settrace(None)  # none of the step's code runs within an op, and following calls is slow
        try:
            return self._dispatch(op, distributed, args, kwargs)
        finally:
            settrace(tracer)

    def _leave_to_subclass(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Its `__torch_dispatch__` is the step's code, and the ops that it runs come back here."""
        for each in leaves((args, kwargs)) if not self._paused else ():
            if isinstance(each, torch.Tensor) and subclasses.is_subclass(type(each)):
                if obstacle := subclasses.obstacle(each):
                    raise self.refuse(f"it uses {obstacle}.")
                self._follow_subclass()
        return NotImplemented

    def _follow_subclass(self) -> None:
        """Whoever has stopped following calls did not expect the step's code, and puts its own setting back later."""
        self.subclass_ops += 1
        self.follow()

    def _dispatch(self, op: Operator, distributed: bool, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is self._passed_on:
            self._passed_on = None
            return NotImplemented
        traits = traits_of(op)
        # Before DTensor plans for a real tensor, since eager code would find that plan in its cache.
        for operand in leaves((args, kwargs)) if distributed else ():
            if isinstance(operand, DTensor):
                if subclasses.is_wrapped(operand):
                    self._follow_subclass()
                for each in subclasses.plain_tensors(operand):
                    self._refuse_outsider(each)
        if traits.namespace == "profiler":
            self.origins.ranges[:] = (
                [*self.origins.ranges, args[0]] if "enter" in traits.family else self.origins.ranges[:-1]
            )
            return op(*args, **kwargs)
        if _decomposes(traits, args):
            with self:
                return op.decompose(*args, **kwargs)
        for rule in self.rules:
            if (result := rule(op, traits, args, kwargs)) is not NotImplemented:
                return result
        if distributed:
            if _takes_scalars(traits):
                return self._scalars.dispatch(self._pass_on, op, args, kwargs)
            return self._pass_on(op, args, kwargs)
        if op is self._scalars.op:
            args, kwargs = map_leaves(self._scalars.restored, (args, kwargs))
        return self.run(op, args, kwargs)

    def _pass_on(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """To DTensor, from within the handler, where calls are not followed."""
        self._passed_on = op
        with self:
            return op(*args, **kwargs)

    def _refuse_outsider(self, tensor: torch.Tensor) -> None:
        if not symbolic.is_fake(tensor) and storage_id(tensor) not in self._literals:
            self.value(tensor)  # refuses

    def run(self, op: Operator, args: Any, kwargs: dict[str, Any], seed: torch.Tensor | None = None) -> Any:
        """Run an op on fake tensors, and record it."""
        traits = traits_of(op)
        if traits.family in ("lift_fresh", "lift_fresh_copy") and not symbolic.is_fake(args[0]):
            return self._lift(args[0])
        tensors = [each for each in leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if traits.is_view and not tensors:  # of a Python number, as in the gradient of `z * 1j`
            return self._fold(op, args, kwargs)
        if not all(map(symbolic.is_fake, tensors)):
            if all(storage_id(each) in self._literals for each in tensors) and traits.is_stock and not traits.written:
                return self._fold(op, args, kwargs)
            args, kwargs = map_leaves(self._fake_operand, (args, kwargs))
        return self._run(op, traits, args, kwargs, tensors, seed)

    def _run(self, op: Operator, traits: Traits, args: Any, kwargs: Any, tensors: list[Any], seed: Any) -> Any:
        if traits.family.startswith("_fused_rms_norm"):
            args = _with_normalized_shape(traits, args)
        node = Op(op, self.operands(args), self.operands(kwargs), seed=self.operands(seed))
        if not traits.is_stock:  # given only known values, its kernel would run now, and its result would be frozen
            for tensor in tensors:
                symbolic.forget_known_value(tensor)
        if not traits.is_view and not traits.is_pointwise:
            self.record_flags()
        if traits.written:
            node.written = self._written(traits, node)
            self.symbols.env.forget_values()
        if traits.family == "as_strided" and len(args) > 3 and node.args[0].base in self.inputs.values():
            self.append(Op(torch.ops.onerank.require_no_offset.default, (node.args[0].base,)))
        if _takes_scalars(traits) and not any(map(symbolic.has_known_value, tensors)):
            # A float never changes the result's shape, and PyTorch's shape rules would only put guards on it.
            args, kwargs = map_leaves(lambda x: 1.5 if isinstance(x, torch.SymFloat) else x, (args, kwargs))
        if not node.is_symbolic:
            result = op(*args, **kwargs)
        elif op is aten.copy_.default and not symbolic.has_known_value(args[0]):
            result = args[0]  # the stock rule asks whether the target is dense, which a padded shard is on some ranks
            args[1].expand((1,) * (args[1].ndim - result.ndim) + result.shape)
        else:
            with symbolic.symbolic_shape_rules():
                result = run_shape_rule(self.symbols, op, args, kwargs)
        self.symbols.env.forget_new_unbacked()
        is_in_place = traits.written and any(each is tensor for each in leaves(result) for tensor in tensors)
        if traits.returns_tensors and not traits.is_view and not is_in_place:
            result = real_kernels.corrected(op, traits, args, kwargs, result)
        if result is None or traits.returns_tensors or not traits.is_stock or traits.family == "_local_scalar_dense":
            return self._add(node, traits, result)
        return result

    def _written(self, traits: Traits, node: Op) -> tuple[Value, ...]:
        if traits.changes_view:  # the tensor becomes another view of its storage, and the storage is untouched
            if traits.family.startswith(("resize", "set_")):
                raise self.refuse(f"`{traits.family}` changes a tensor's storage. Make a new tensor instead.")
            node.target = out_of_place(cast(Operator, node.target))
            return ()
        named = traits.bind(node.args, node.kwargs)
        return tuple(each for each in leaves([named.get(name) for name in traits.written]) if isinstance(each, Value))

    def _add(self, node: Op, traits: Traits, result: Any) -> Any:
        node.returns_many = isinstance(result, list | tuple)
        is_view = traits.is_view or traits.changes_view
        if not is_view and not traits.written:
            result = map_leaves(self._unshared, result)
        sizes = []
        for each in result if node.returns_many else [result]:
            entry: Value | Symbol | None = None
            if isinstance(each, torch.Tensor) and self._find(each) is None:
                if not is_view and storage_id(each) in self._known:
                    raise self.refuse(f"`{traits.name}` resizes its `out` tensor. Assign its result instead.")
                new = self._name_sizes(each)
                entry = self._define(each, node if is_view else None)
                sizes += [Size(symbol, entry, accessor) for symbol, accessor in new]
            elif isinstance(each, symbolic.SYMBOLIC):
                entry = self.symbols.bind_unbacked(each)
            elif isinstance(each, list):
                raise self.refuse(f"`{traits.name}` returns nested lists, which a graph cannot hold.")
            node.results.append(entry)
        node.sizes = tuple(sizes)
        if self.device:
            self._order_around_copies(node, traits)
        if node.sizes or not is_view:
            self.append(node)
        return result

    def _order_around_copies(self, node: Op, traits: Traits) -> None:
        """After a non-blocking copy, a step may rely on any op that waits for the GPU, so those keep their places."""
        kinds = {each.device for each in (*node.operands, *node.values) if isinstance(each, Value)}
        crosses = traits.family in ("_to_copy", "copy_") and len(kinds) > 1
        if crosses and traits.bind(node.args, node.kwargs)["non_blocking"]:
            self._copies_in_background |= (
                node.args[0].device == "cpu" if node.written else node.values[0].device == "cpu"
            )
        elif self._copies_in_background and "cuda" in kinds:
            node.is_barrier = crosses or bool(node.sizes) or traits.family == "_local_scalar_dense"

    def _unshared(self, result: Any) -> Any:
        """A shape rule may hand back its input where the real kernel makes a new tensor."""
        if isinstance(result, torch.Tensor) and storage_id(result) in self._known:
            return self.fake(result.shape, result.stride(), result.dtype, result.device)
        return result

    def _name_sizes(self, tensor: torch.Tensor) -> list[tuple[Symbol, str]]:
        found: list[tuple[Any, str]] = [(size, f"size({dim})") for dim, size in enumerate(tensor.shape)]
        found.append((tensor.storage_offset(), "storage_offset()"))
        named = [(self.symbols.bind_unbacked(size), how) for size, how in found if isinstance(size, torch.SymInt)]
        return [(name, how) for name, how in named if name]

    def _find(self, tensor: torch.Tensor) -> Value | None:
        table = self._known.get(storage_id(tensor))
        return table.get(_geometry(tensor)) if table else None

    def _define(self, tensor: torch.Tensor, view: Op | None = None) -> Value:
        shape: tuple[int | Formula, ...] = tuple(map(self.symbols.formula, tensor.shape))
        strides = tuple(map(self.symbols.formula, _strides_of(tensor)))
        if (device := symbolic.device_of(tensor)).type not in ("cpu", "meta"):
            self.device = self.device or devices.current_device() or device
            if device != self.device:
                raise self.refuse(
                    f"this tensor is on {device}, and this rank uses {self.device}. Use one device a rank."
                )
        value = Value(shape, strides, tensor.dtype, device.type, view, is_negated=tensor.is_neg())
        value.is_aligned = device.type != "cuda" or symbolic.is_aligned(tensor)
        if view is None:
            self._storages[storage_id(tensor)] = symbolic.watch_storage(tensor)
        (table := self._known.setdefault(storage_id(tensor), {}))[_geometry(tensor)] = value
        if self._recording and view is None:
            self._recording.known[storage_id(tensor)] = table
            self._recording.sizes[value] = tensor.shape, tensor.stride()
        return value

    def _fake_operand(self, operand: Any) -> Any:
        if not isinstance(operand, torch.Tensor) or symbolic.is_fake(operand):
            return operand
        self._refuse_outsider(operand)
        return self._lift(operand)

    def _fold(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if any(isinstance(each, symbolic.SYMBOLIC) for each in leaves((args, kwargs))):
            args, kwargs = map_leaves(self._fake_operand, (args, kwargs))
            return self.run(op, args, kwargs)
        with real_tensors():
            result = op(*args, **kwargs)
        return map_leaves(lambda x: self.allow_literal(x) if isinstance(x, torch.Tensor) else x, result)

    def _lift(self, real: torch.Tensor) -> torch.Tensor:
        """Each run starts from a copy of a literal, since the step may write to it."""
        with real_tensors():
            data, seen = (real.detach().clone(memory_format=torch.contiguous_format) for _ in range(2))
        with self.paused():
            fake = aten.lift_fresh.default(seen)
        constant = Value(tuple(data.shape), data.stride(), data.dtype, data.device.type)
        self.constants[constant] = data
        self.record(Op(aten.clone.default, (constant,)), fake)
        self.lifted.append((real, data, self.value(fake)))
        return fake


def _decomposes(traits: Traits, args: Any) -> bool:
    """Only where eager would, so that an op keeps the kernel that it has on a GPU."""
    if not traits.is_composite or (traits.has_gpu_kernel and args[0].is_cuda):
        return False
    return traits.returns_tensors or traits.family in ("item", "is_nonzero")


def _with_normalized_shape(traits: Traits, args: Any) -> tuple[Any, ...]:
    """The schema has plain ints there, so a symbolic size arrives as its address."""
    at = traits.arguments.index("normalized_shape")
    return *args[:at], list(map(int, args[at - 1].shape[-len(args[at]) :])), *args[at + 1 :]


def _takes_scalars(traits: Traits) -> bool:
    """Whether a number among its arguments is only an operand, and has no bearing on shapes."""
    return traits.is_pointwise or (traits.family.startswith("_foreach_") and "norm" not in traits.family)


def _geometry(tensor: torch.Tensor) -> Any:
    sizes = map(symbolic.identity, (*tensor.shape, *_strides_of(tensor), tensor.storage_offset()))
    return *sizes, tensor.dtype, tensor.is_conj(), tensor.is_neg()
