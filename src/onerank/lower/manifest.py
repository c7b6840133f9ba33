"""Describes a traced step as a `Program`: all that ranks need to tell whether it fits them."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from onerank.artifact import toolchain
from onerank.capture.session import Trace
from onerank.graph.ir import Formula, Graph, Op, Value
from onerank.program.program import MAIN, REVISION, CollectiveCall, Entry, Guards, NumberType, Program, TensorType
from onerank.program.sources import Number
from onerank.report import spans
from onerank.signature.code import running_script
from onerank.signature.fit import DescribedCall, served_ranks
from onerank.signature.topology import world_size


class StateMoved(Exception):
    """Another thread or a signal's handler changed something that the trace had read."""


def describe_program(
    name: str, call: DescribedCall, trace: Trace, entries: dict[str, Entry], constants: Iterable[Value]
) -> Program:
    signature, read_facts = call.extended(trace.reads)
    varying = {source.path for source in trace.symbols.values() if isinstance(source, Number)}
    pins = {path: repr(number) for path, number in signature.numbers.items() if path not in varying}
    traced = trace.signature
    moved = [
        path for path in traced.plain if signature.notes.get(path) != traced.notes[path] and path in signature.notes
    ]
    if moved := moved + [
        path for path in pins.keys() & traced.numbers.keys() if pins[path] != repr(traced.numbers[path])
    ]:
        raise StateMoved(moved[0])
    guards = Guards(trace.reads, read_facts, pins, trace.symbols, trace.conditions)
    return Program(
        name=name,
        key=call.key,
        backend=call.facts["backend"],
        world_size=world_size(),
        rank_spans=spans(served_ranks(guards, signature, trace.values)),
        toolchain=toolchain.software(),
        facts=call.facts,
        guards=guards,
        groups=trace.groups,
        flattened=trace.flattened,
        constants=tuple(map(_tensor_type, constants)),
        entries=entries,
        revision=REVISION,
        script=running_script(),
    )


def completed(entry: Entry, pruned: Graph, bucketed: Graph) -> Entry:
    # As in eager, a user's own kernel leaves version counters alone.
    written = {value.base for op in pruned.ops if op.traits for value in op.written}
    mutated = {path: value for path, value in pruned.inputs.items() if value in written}
    first_bucket = 0 if pruned.name == MAIN else 2**20  # no two entry points share a number
    joined = [op for op in bucketed.ops if op.collective and op.collective.kind.endswith("_bucket")]
    buckets = {result: number for number, op in enumerate(joined, first_bucket) for result in op.values}
    last_lines = {each: op.origin.line for op in pruned.ops for each in op.writes}
    tensors = mutated | {str(position): each for position, each in enumerate(pruned.outputs) if isinstance(each, Value)}
    touched = {value.base for op in pruned.ops for value in op.written}
    at_risk = tuple(path for path, value in pruned.inputs.items() if value in touched)
    return dataclasses.replace(
        entry,
        branch=entry.branch and dataclasses.replace(entry.branch, written=at_risk),
        inputs=tuple(pruned.inputs),
        mutated=(*mutated, *entry.mutated),
        collectives=tuple(_collective(op, buckets) for op in pruned.ops if op.collective),
        outputs=tuple(
            _tensor_type(each) if isinstance(each, Value) else NumberType(each.text) for each in pruned.outputs
        ),
        lines={name: line for name, value in tensors.items() if (line := last_lines.get(value.storage))},
    )


def _text(size: Any) -> str:
    return size.text if isinstance(size, Formula) else repr(size)


def _tensor_type(value: Value) -> TensorType:
    shape, strides = (tuple(map(_text, sizes)) for sizes in (value.shape, value.strides))
    return TensorType(str(value.dtype).removeprefix("torch."), value.device, shape, strides)


def _collective(op: Op, buckets: dict[Value, int]) -> CollectiveCall:
    assert op.collective
    sent = next(map(_tensor_type, op.tensor_operands), None)
    has_option = len(op.args) == 2 and not op.collective.is_point_to_point
    return CollectiveCall(
        op=op.collective.kind,
        group=op.collective.group,
        dtype=sent.dtype if sent else "none",
        shape=sent.shape if sent else (),
        option=_text(op.args[1] if has_option else None),
        bucket=buckets.get(op.values[0]) if op.values else None,
        line=op.origin.line,
    )
