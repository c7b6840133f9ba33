"""Whether a program may run a call, and if not, why."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from onerank._torch import meshes
from onerank.program.differences import Difference, differences
from onerank.program.program import Guards, Program
from onerank.program.sources import Derived, FlatMesh, Number, RankSource, Read
from onerank.signature.arguments import Arguments
from onerank.signature.call import Signature
from onerank.signature.legacy import guards_of
from onerank.signature.position import Columns, evaluate, evaluate_columns, own_position, value_on_each
from onerank.signature.topology import Topology
from onerank.signature.values import may_be_a_symbol


@dataclasses.dataclass(frozen=True)
class Fit:
    signature: Signature  # extended by the program's reads
    values: dict[str, Any]  # of the program's symbols
    differences: list[Difference]
    changed_numbers: list[str]  # the paths of pinned ones that differ

    def __bool__(self) -> bool:
        return not self.differences


@dataclasses.dataclass(frozen=True)
class DescribedCall:
    """One call, described. Each list of reads is walked once, however many programs have it."""

    arguments: Arguments
    signature: Signature
    facts: dict[str, str]
    key: str
    _extended: dict[tuple[Read, ...], tuple[Signature, dict[str, str]]] = dataclasses.field(default_factory=dict)

    def extended(self, reads: tuple[Read, ...]) -> tuple[Signature, dict[str, str]]:
        """The signature with everything that a trace read, and the facts that this adds."""
        if reads not in self._extended:
            before, fork = self.signature.facts, self.signature.fork()
            for each in reads:
                fork.read(each)
            self._extended[reads] = fork, {path: fact for path, fact in fork.facts.items() if path not in before}
        return self._extended[reads]

    def fit(self, program: Program) -> Fit:
        """`program` must have this call's key."""
        guards = guards_of(program)
        signature, read_facts = self.extended(guards.reads)
        if list(read_facts.items()) != list(guards.read_facts.items()):
            numbers = self.signature.numbers  # one that differs, such as a block's index, may be why the reads do
            settings = (numbers.keys() & guards.pins.keys()) - self.signature.sizes
            changed = sorted(path for path in settings if repr(numbers[path]) != guards.pins[path])
            return Fit(signature, {}, differences(guards.read_facts, read_facts), changed)
        if found := _flattened_otherwise(program.flattened, signature.topology):
            return Fit(signature, {}, found, [])
        found = differences(guards.pins, {path: repr(signature.numbers[path]) for path in guards.pins})
        values = own_position(signature.topology).values(guards.symbols, signature)
        return Fit(signature, values, found + failed_conditions(guards, values), [each.field for each in found])


def failed_conditions(guards: Guards, values: Mapping[str, Any]) -> list[Difference]:
    def field(name: str) -> str:
        return source.path if isinstance(source := guards.symbols[name], Number) else name

    for name, value in values.items():
        if not may_be_a_symbol(value):
            return [Difference(field(name), "a finite number" if value else "a number other than -0.0", repr(value))]
    for condition in guards.conditions:
        if not holds(condition.test, values):  # a later test may rely on this one, so stop here
            used = [name for name in _names_in(condition.test) if name in values]
            wanted = condition.test + (f" at {condition.line}" if condition.line else "")
            return [Difference(", ".join(map(field, used)), wanted, ", ".join(str(values[name]) for name in used))]
    return []


def holds(test: str, values: Mapping[str, Any]) -> bool:
    try:
        return bool(evaluate(test, values))
    except (ArithmeticError, ValueError):
        return False


def served_ranks(guards: Guards, signature: Signature, like: Mapping[str, Any]) -> list[int]:
    """The ranks that pass the conditions, given this call's numbers. What cannot be known is taken from `like`."""
    peers, columns = signature.topology.peers(), dict[str, Sequence[Any]]()

    def columns_for(formulas: Iterable[str]) -> Columns:
        names = [name for each in formulas for name in _names_in(each) if name in guards.symbols]
        for name in (name for name in names if name not in columns):
            source = guards.symbols[name]
            if isinstance(source, Derived):
                columns[name] = evaluate_columns(source.formula, columns_for([source.formula]))
            elif isinstance(source, RankSource):
                columns[name] = value_on_each(signature.topology, peers, source, like[name])
            else:
                columns[name] = [like[name]] * len(peers)
        return {name: columns[name] for name in names}

    tests = [each.test for each in guards.conditions]
    used = columns_for(tests)
    is_served = functools.cache(lambda *row: all(holds(test, dict(zip(used, row))) for test in tests))
    return list(itertools.compress(peers, map(is_served, *used.values()))) if used else peers


def _names_in(formula: str) -> tuple[str, ...]:
    return compile(formula, "", "eval").co_names


def _flattened_otherwise(flattened: Iterable[FlatMesh], topology: Topology) -> list[Difference]:
    found = []
    for each in flattened:
        existing, layout = (
            meshes.flattened_meshes(topology.meshes[each.axis.root]).get(each.name),
            (each.axis.sizes, each.axis.strides),
        )
        if existing is not None and meshes.layout_of(existing, 0) != layout:
            found.append(
                Difference(f"the flattened mesh {each.name!r}", str(layout), str(meshes.layout_of(existing, 0)))
            )
    return found
