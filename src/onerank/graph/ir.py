"""A step as a list of ops on local tensors.

Ops keep eager's meaning: they may write in place, and views share their base's storage. Until waits are placed, a view
is not an op in the list: it remembers how it was taken, so that passes need not move it.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from onerank._torch.ops import Operator, Traits, traits_of
from onerank.ops.capturable import MASKS, TAKE_MASKS, definition_of
from onerank.ops.definition import Definition
from onerank.ops.flex import ATTENTION, ATTENTION_BACKWARD

_BRANCHES = (list, tuple, dict)
EXCHANGE = "exchange"  # the collective that is a batch of sends and receives


@dataclasses.dataclass(frozen=True)
class Symbol:
    """A variable that is no tensor: an input of the graph, or the result of an op."""

    name: str
    kind: type = int  # or bool, float or object
    typical: int | None = dataclasses.field(default=None, compare=False, repr=False)  # where no call gives it a value


@dataclasses.dataclass(frozen=True)
class Formula:
    """Something computed from symbols, as Python text."""

    text: str
    symbols: frozenset[Symbol] = dataclasses.field(default=frozenset(), repr=False)
    is_float: bool = False

    @staticmethod
    def of(symbol: Symbol) -> Formula:
        return Formula(symbol.name, frozenset([symbol]), symbol.kind is float)

    @property
    def names(self) -> set[str]:
        return {symbol.name for symbol in self.symbols}


class Handle:
    """A collective that is under way."""


@dataclasses.dataclass(eq=False)
class Value:
    shape: tuple[int | Formula, ...]
    strides: tuple[int | Formula, ...]
    dtype: torch.dtype
    device: str
    view: Op | None = None  # takes this value from its first argument
    alias: str | None = None  # shared by inputs that may overlap in memory
    twin: Value | None = None  # an earlier value with the same elements
    is_aligned: bool = True  # it starts a multiple of 16 bytes into its storage
    is_negated: bool = False  # its elements are minus what its memory holds, as in `z.conj().imag`

    @functools.cached_property
    def base(self) -> Value:
        return self.view.args[0].base if self.view else self

    @property
    def storage(self) -> Hashable:
        return self.base.alias or self.base

    @functools.cached_property
    def needs(self) -> frozenset[Hashable]:
        """The storage and symbols that must be ready before this value can be used."""
        return self.view.reads if self.view else frozenset([self.storage])

    @functools.cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(each.symbols for each in (*self.shape, *self.strides) if isinstance(each, Formula)))

    @property
    def is_contiguous(self) -> bool:
        """False too if any size but the first varies."""
        extent: int | None = 1
        for size, stride in zip(self.shape[::-1], self.strides[::-1]):
            if size != 1 and stride != extent:
                return False
            extent = extent * size if extent and isinstance(size, int) else None
        return True

    @property
    def nbytes(self) -> int | None:
        """None unless the size is the same on every rank and call."""
        total = self.dtype.itemsize
        for size in self.shape:
            if isinstance(size, Formula):
                return None
            total *= size
        return total


@dataclasses.dataclass(frozen=True)
class Collective:
    """Once waits are placed it only starts, and its result is a handle."""

    kind: str  # a method of `runtime.groups.Group`
    group: str

    @property
    def is_point_to_point(self) -> bool:
        return self.kind == EXCHANGE


class Role(enum.Enum):
    REGION = "lowering fuses it into kernels"
    BLOCK = "several of a model's blocks, or of an optimizer's updates, have these ops"
    CUDA_GRAPH = "a rank captures its launches once, and then replays them"
    SUBGRAPH = "an op takes it as an argument, as `cond` does its two sides"
    PER_SCORE = "a subgraph that works on scalars, within an attention kernel"


@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    """A graph that ops share. It takes its inputs, then its symbols, and uses its caller's groups."""

    graph: Graph
    role: Role

    @property
    def name(self) -> str:
        return self.graph.name

    @functools.cached_property
    def definition(self) -> Definition:
        """Of a call of it."""
        ops, written = self.graph.ops, {value.base for op in self.graph.ops for value in op.written}
        return Definition(
            self.name,
            is_pure=not any(op.must_run for op in ops),
            keeps_order=any(op.is_opaque or op.communicates for op in ops),
            is_capturable=all(op.is_capturable for op in ops),
            writes=tuple(at for at, value in enumerate(self.graph.inputs.values()) if value in written),
        )

    @functools.cached_property
    def communicates(self) -> bool:
        return any(op.communicates for op in self.graph.ops)

    @functools.cached_property
    def runs_a_custom_op(self) -> bool:
        return any(op.runs_a_custom_op for op in self.graph.ops)


@dataclasses.dataclass(frozen=True)
class Call:
    function: Function

    def __str__(self) -> str:
        return self.function.name


Target = Operator | Definition | Collective | Call
_COLLECTIVE = Definition("a collective", keeps_order=False, is_continuous=True, is_capturable=True)


class Phase(enum.StrEnum):
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    OPTIMIZER = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """One run of code that is likely to be repeated: a call of a numbered module, or the update of one parameter."""

    path: str = ""  # of the module


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where an op came from. One in a backward pass has the line and the module of its forward op."""

    line: str = ""  # such as `train.py:12`
    module: str = ""  # such as `model.layers.0`
    phase: Phase = Phase.FORWARD
    ranges: tuple[str, ...] = ()  # the `record_function` blocks around it
    block: Block | None = None  # the innermost

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.line, self.module, self.phase * (self.phase != Phase.FORWARD))))


@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """The collectives of one call into PyTorch, which every program that makes that call issues alike."""

    most_bytes: float  # of one that is worth joining to others
    prepares_a_gather: bool = False  # as the scales of float8 weights do

    @property
    def is_of_block(self) -> bool:
        """Whether it gathers the parameters of a part of the model, or reduces their gradients."""
        return self.most_bytes == math.inf


@dataclasses.dataclass(frozen=True)
class Size:
    """A symbol that is read off an op's result."""

    symbol: Symbol
    value: Value
    accessor: str


@dataclasses.dataclass(eq=False)
class Op:
    target: Target
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    results: list[Value | Symbol | Handle | None] = dataclasses.field(default_factory=list)  # None is unused
    returns_many: bool = False
    written: tuple[Value, ...] = ()
    sizes: tuple[Size, ...] = ()
    seed: Value | None = None  # for a stock random op, which runs from this key
    is_barrier: bool = False  # no other op may move past it
    keeps_kernel: bool = False  # a later op relies on a check that only PyTorch's own kernel makes
    batch: Batch | None = None
    region: object = None  # shared by the neighbouring ops that will be fused
    awaited: tuple[Value, ...] = ()  # the results of a collective that only starts
    origin: Origin = Origin()

    @property
    def collective(self) -> Collective | None:
        return self.target if isinstance(self.target, Collective) else None

    @property
    def callee(self) -> Function | None:
        return self.target.function if isinstance(self.target, Call) else None

    @property
    def functions(self) -> list[Function]:
        """The one that it calls, or those that it is given."""
        given = self.args if isinstance(self.target, Definition) else ()
        return [each for each in (self.callee, *given) if isinstance(each, Function)]

    @property
    def definition(self) -> Definition:
        match self.target:
            case Operator():
                return definition_of(self.target)
            case Call(function):
                return function.definition
        return self.target if isinstance(self.target, Definition) else _COLLECTIVE

    @property
    def traits(self) -> Traits | None:
        return traits_of(self.target) if isinstance(self.target, Operator) else None

    @property
    def is_opaque(self) -> bool:
        """Whether it may use state that is not among its operands, such as a generator. Such ops keep their order."""
        return self.definition.keeps_order

    @property
    def runs_a_custom_op(self) -> bool:
        return not self.traits.is_stock if self.traits else any(each.runs_a_custom_op for each in self.functions)

    @property
    def communicates(self) -> bool:
        return isinstance(self.target, Collective) or (
            isinstance(self.target, Call) and self.target.function.communicates
        )

    @property
    def must_run(self) -> bool:
        """Even if nothing uses what it makes. An operator that makes and writes nothing is an assertion."""
        is_assertion = isinstance(self.target, Operator) and not self.writes
        return not self.definition.is_pure or is_assertion or self.is_barrier or self.runs_a_custom_op

    @property
    def is_capturable(self) -> bool:
        """Whether a CUDA graph can replay it, as long as the numbers that it reads stay the same."""
        if not self.definition.is_capturable or self.seed or self.sizes or self.is_barrier:
            return False
        if self.callee:
            return True
        if self.collective and self.collective.is_point_to_point:
            return False
        if self.is_attention and not self.region:  # its dense form copies from the host
            return False
        named = self.traits.bind(self.args, self.kwargs) if self.traits else {}
        if self.definition.name in TAKE_MASKS and any(each and each.dtype in MASKS for each in named["indices"]):
            return False
        # Attention that draws nothing has its unused seed on the host.
        tensors = [each for each in self.tensors if each.shape or named.get("dropout_p") != 0]
        is_on_gpu = bool(tensors) and all(each.device == "cuda" for each in tensors)
        makes_a_number = any(isinstance(each, Symbol) for each in self.results)
        return is_on_gpu and not makes_a_number and all(each.definition.is_capturable for each in self.functions)

    @property
    def is_attention(self) -> bool:
        return self.target is ATTENTION or self.target is ATTENTION_BACKWARD

    @functools.cached_property
    def operands(self) -> list[Value | Formula]:
        return [each for each in leaves((self.args, self.kwargs, self.seed)) if isinstance(each, Value | Formula)]

    @property
    def tensor_operands(self) -> list[Value]:
        return [each for each in self.operands if isinstance(each, Value)]

    @property
    def tensors(self) -> list[Value]:
        """Its operands and its results."""
        return [each for each in (*self.operands, *self.results) if isinstance(each, Value)]

    @functools.cached_property
    def reads(self) -> frozenset[Hashable]:
        """Also the symbols in its tensors' sizes, unless it defines them."""
        in_sizes = frozenset().union(*(each.symbols for each in self.tensors))
        return in_sizes.difference(self.results, (each.symbol for each in self.sizes)).union(*map(needs, self.operands))

    @property
    def is_symbolic(self) -> bool:
        """Whether an int that varies is among its arguments, or among their sizes."""
        sizes = (size for each in self.operands for size in (each.shape if isinstance(each, Value) else [each]))
        return any(isinstance(size, Formula) and not size.is_float for size in sizes)

    @property
    def values(self) -> list[Value]:
        return [each for each in self.results if isinstance(each, Value)]

    @functools.cached_property
    def writes(self) -> frozenset[Hashable]:
        """The storage that it changes or creates, and the symbols that it defines."""
        created = [each for each in self.results if each is not None and getattr(each, "view", None) is None]
        return frozenset([*(value.storage for value in self.written), *created, *(each.symbol for each in self.sizes)])


@dataclasses.dataclass
class Graph:
    inputs: dict[str, Value]  # by a name to print
    symbols: list[Symbol]
    groups: list[str]
    constants: dict[Value, torch.Tensor]
    ops: list[Op]
    outputs: list[Value | Formula]
    name: str = "step"

    @property
    def uses_gpu(self) -> bool:
        values = (*self.inputs.values(), *(value for op in self.ops for value in op.values))
        return any(value.device == "cuda" for value in values)


class Footprint:
    """What a set of ops touches, to tell whether another op may move past them."""

    def __init__(self) -> None:
        self.reads: set[Hashable] = set()
        self.writes: set[Hashable] = set()
        self._is_opaque = False

    def add(self, op: Op) -> None:
        self.reads |= op.reads
        self.writes |= op.writes
        self._is_opaque |= op.is_opaque

    def conflicts(self, op: Op) -> bool:
        is_apart = self.writes.isdisjoint(op.reads) and self.reads.isdisjoint(op.writes)
        return not is_apart or (self._is_opaque and op.is_opaque)


def needs(operand: Value | Formula) -> frozenset[Hashable]:
    return operand.needs if isinstance(operand, Value) else operand.symbols


def leaves(tree: Any) -> list[Any]:
    if not isinstance(tree, _BRANCHES):
        return [tree]
    found = []
    for child in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(child, _BRANCHES):
            found += leaves(child)
        else:
            found.append(child)
    return found


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, _BRANCHES):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_leaves(function, child) for key, child in tree.items()}
    mapped = [map_leaves(function, child) for child in tree]
    return tuple(mapped) if isinstance(tree, tuple) else mapped


def variables_of(ops: Iterable[Op]) -> dict[str, Value | Symbol]:
    """What the ops define, under names that any trace of the same ops gives them."""
    found: dict[str, Value | Symbol] = {}
    for at, op in enumerate(ops):
        for position, each in enumerate((*op.results, *(size.symbol for size in op.sizes))):
            if isinstance(each, Symbol) or (isinstance(each, Value) and not each.view):
                found[f"{at}.{position}"] = each
    return found


def functions_of(graphs: Iterable[Graph]) -> dict[str, Function]:
    """By name, each after those that it uses."""
    found = {each.name: each for graph in graphs for op in graph.ops for each in op.functions}
    return found and functions_of(each.graph for each in found.values()) | found


def as_output(variable: Value | Symbol) -> Value | Formula:
    return Formula.of(variable) if isinstance(variable, Symbol) else variable
