"""Whether a program may run a call, and if not, why."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

from onerank._torch import meshes
from onerank.artifact.program import Difference, Program, Recipe, differences
from onerank.signature.call import Signature
from onerank.signature.place import Place, axis_from, evaluate, own_place
from onerank.signature.topology import Topology


@dataclasses.dataclass(frozen=True)
class Fit:
    signature: Signature  # extended by the program's reads
    values: dict[str, Any]  # of the program's symbols
    differences: list[Difference]
    loose: list[str]  # pinned numbers that differ, where nothing but numbers and conditions does

    def __bool__(self) -> bool:
        return not self.differences


def extended(signature: Signature, reads: Iterable[Recipe]) -> tuple[Signature, dict[str, str]]:
    """The signature with everything that a trace read, and the facts that this adds."""
    before, fork = signature.facts, signature.fork()
    for each in reads:
        fork.read(each)
    return fork, {path: fact for path, fact in fork.facts.items() if path not in before}


def fit(program: Program, signature: Signature) -> Fit:
    """`program` must have the signature's key."""
    signature, read_facts = extended(signature, program.reads)
    if read_facts != program.read_facts:
        return Fit(signature, {}, differences(program.read_facts, read_facts), [])
    if found := _flattened_otherwise(program, signature.topology):
        return Fit(signature, {}, found, [])
    found = differences(program.pins, {path: repr(signature.numbers[path]) for path in program.pins})
    loose = [each.field for each in found]
    values = own_place(signature.topology).values(program.symbols, signature)
    return Fit(signature, values, found + failed_conditions(program, values), loose)


def failed_conditions(program: Program, values: Mapping[str, Any]) -> list[Difference]:
    for name, value in values.items():
        if isinstance(value, float) and not math.isfinite(value):  # symbolic arithmetic takes floats to be finite
            return [Difference(program.symbols[name][1], "a finite number", repr(value))]
    for condition in program.conditions:
        if not holds(condition["test"], values):  # a later test may rely on this one, so stop here
            used = [name for name in compile(condition["test"], "", "eval").co_names if name in values]
            paths = [program.symbols[name][1] if program.symbols[name][0] == "number" else name for name in used]
            where = f" at {condition['line']}" if condition["line"] else ""
            return [Difference(", ".join(paths), condition["test"] + where, ", ".join(str(values[n]) for n in used))]
    return []


def holds(test: str, values: Mapping[str, Any]) -> bool:
    try:
        return bool(evaluate(test, values))
    except (ArithmeticError, ValueError):
        return False


def served_ranks(
    symbols: Mapping[str, Recipe], tests: list[str], signature: Signature, like: Mapping[str, Any]
) -> list[int]:
    """The ranks that pass `tests`, given this call's numbers. What cannot be known of a rank is taken from `like`."""
    served, known = [], {}  # type: ignore[var-annotated]
    for rank in signature.topology.peers():
        values = Place(signature.topology, rank, known).values(symbols, signature) if tests else {}
        if all(holds(test, {**like, **values}) for test in tests):
            served.append(rank)
    return served


def _flattened_otherwise(program: Program, topology: Topology) -> list[Difference]:
    found = []
    for _, name, axis in program.flattened:
        root, layout = axis_from(axis)
        existing = meshes.flattened_meshes(topology.meshes[root]).get(name)
        if existing is not None and meshes.layout_of(existing, 0) != layout:
            found.append(Difference(f"the flattened mesh {name!r}", str(layout), str(meshes.layout_of(existing, 0))))
    return found
