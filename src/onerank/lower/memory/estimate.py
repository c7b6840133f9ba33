"""Sums a program's allocations up: its peak, what holds the memory then, and its course over a call."""

import collections
import itertools
import re
from collections.abc import Callable, Sequence

import torch

from onerank._torch.fsdp import UNREDUCED
from onerank.capture.session import Trace
from onerank.graph.ir import Graph, Origin, Phase, Value
from onerank.lower.memory.allocations import Allocation, Allocations, Lowered, Variables, as_gradients
from onerank.lower.memory.sizes import Sizes
from onerank.ops.basic import TAKE
from onerank.program.program import Memory, MemoryKind
from onerank.signature.call import Signature

_MOST_HOLDERS = 5
_MOST_POINTS = 120
_NUMBER = re.compile(r"(?<=[.\[])\d+\b")


class Estimate:
    def __init__(self, lowered: Lowered, sizes: Sizes, trace: Trace) -> None:
        signature, run = trace.signature, Allocations(lowered, sizes)
        used = {path: value for graph in lowered.entries for path, value in graph.inputs.items()}
        kinds, origins = {}, {}
        for path, value in (trace.graph.inputs | used).items():
            # The model and its state take their memory even from a program that stops short of the update.
            if (kind := _kind_of_input(path, signature)) is not MemoryKind.ACTIVATIONS or path in used:
                kinds[value], origins[value] = kind, Origin(module=_owner(path, signature))
        variables = run.of_inputs(kinds, origins)
        self._inputs = sum(each.nbytes for each in run.all)
        handed: list[list[Allocation]] = []
        for graph, later in itertools.zip_longest(lowered.entries, lowered.entries[1:]):
            outputs = run.run(graph, dict(variables), handed)
            as_gradients(each for kept in outputs for each in kept)
            handed = _handed_on(dict(zip(graph.outputs, outputs)), later, run) if later else []
        self._allocations, self._end = [each for each in run.all if each.is_likely], run.now + 1
        self.most = max(self._course(run.all))  # however the ranks are timed

    def _course(self, allocations: Sequence[Allocation]) -> list[int]:
        changes = [0] * (self._end + 1)
        for each in allocations:
            changes[each.start] += each.nbytes
            changes[self._end if each.end is None else each.end + 1] -= each.nbytes
        return list(itertools.accumulate(changes[:-1]))

    def memory(self) -> Memory:
        totals = self._course(self._allocations)
        peak = totals.index(max(totals))
        live = [each for each in self._allocations if each.start <= peak and (each.end is None or peak <= each.end)]
        step = -(-self._end // _MOST_POINTS)
        spans = (range(start, min(start + step, self._end)) for start in range(0, self._end, step))
        points = [max(span, key=totals.__getitem__) for span in spans]
        courses = {kind: self._course([each for each in self._allocations if each.kind is kind]) for kind in MemoryKind}
        return Memory(
            inputs=self._inputs,
            peak=totals[peak] - self._inputs,
            kinds={kind.value: course[peak] for kind, course in courses.items()},
            modules=_largest(live, lambda origin: _NUMBER.sub("*", origin.module)),
            lines=_largest(live, lambda origin: origin.line.partition(" or ")[0]),
            course={kind.value: tuple(map(course.__getitem__, points)) for kind, course in courses.items()},
        )


def _handed_on(outputs: Variables, backward: Graph, run: Allocations) -> list[list[Allocation]]:
    """What a backward pass takes over: what the forward pass has saved, and its results' gradients."""
    taken = backward.ops[0].results if backward.ops and backward.ops[0].target is TAKE else []
    given = [each for each in taken if isinstance(each, Value) and each not in outputs]
    new = run.of_inputs(dict.fromkeys(given, MemoryKind.ACTIVATIONS), dict.fromkeys(given, Origin(phase=Phase.FORWARD)))
    return [(outputs | new).get(each, []) for each in taken]


def _largest(allocations: list[Allocation], name_of: Callable[[Origin], str]) -> dict[str, int]:
    totals = collections.Counter[str]()
    for each in allocations:
        totals[name_of(each.origin)] += each.nbytes
    totals.pop("", None)
    return dict((+totals).most_common(_MOST_HOLDERS))


def _kind_of_input(path: str, signature: Signature) -> MemoryKind:
    """A wrapper's tensors are of its kind."""
    if any(path.startswith(f"{each}.state[") for each in signature.optimizers):
        return MemoryKind.STATE
    while path in signature.infos:
        outer = path.rpartition(".")[0]
        if signature.gradients.get(outer) == path or path.endswith(UNREDUCED):
            return MemoryKind.GRADIENTS
        if signature.infos[path].is_parameter:
            return MemoryKind.PARAMETERS
        path = outer
    return MemoryKind.ACTIVATIONS


def _owner(path: str, signature: Signature) -> str:
    """The module of a parameter or a buffer, or of the parameter whose gradient or state this is."""
    for each in signature.optimizers:
        path = path.removeprefix(f"{each}.state[").rpartition("][")[0] if path.startswith(f"{each}.state[") else path
    while path in signature.infos:
        path = path.rpartition(".")[0]
    return path if isinstance(signature.objects.get(path), torch.nn.Module) else ""
