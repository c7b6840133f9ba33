"""The verdict that a call runs in parts. It is stored and shared as a program that has guards and no code.

Running in parts is right for any call, so its guards need not be complete. They only decide when to try again.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from onerank.artifact import toolchain
from onerank.artifact.format import CODE, GRAPH, Artifact
from onerank.errors import Error
from onerank.program.differences import differences
from onerank.program.program import MAIN, REVISION, Entry, Guards, Program, Verdict
from onerank.program.results import Constant
from onerank.program.sources import SourceFile
from onerank.report import log, spans
from onerank.signature.code import running_script
from onerank.signature.fit import DescribedCall, Fit, served_ranks
from onerank.signature.topology import world_size


def as_artifact(
    name: str, call: DescribedCall, verdict: Verdict, assumed: Guards, values: Mapping[str, Any]
) -> Artifact:
    """`assumed` has the reads, symbols and conditions of the trace as far as it came."""
    try:
        signature, read_facts = call.extended(assumed.reads)
    except Exception:  # one of the reads is what stopped the trace
        assumed = Guards(tuple(each for each in assumed.reads if isinstance(each, SourceFile)), {}, {}, {}, ())
        signature, read_facts = call.extended(assumed.reads)
    # A float or a size seldom decides a refusal, and often changes. Either may well decide an error.
    pins = {
        path: repr(number)
        for path, number in signature.numbers.items()
        if path not in assumed.varying and (verdict.is_error or (type(number) is int and path not in signature.sizes))
    }
    guards = dataclasses.replace(assumed, read_facts=read_facts, pins=pins)
    program = Program(
        name=name,
        key=call.key,
        backend=call.facts["backend"],
        world_size=world_size(),
        rank_spans=spans(served_ranks(guards, signature, values)),
        toolchain=toolchain.software(),
        facts=call.facts,
        guards=guards,
        groups={},
        flattened=(),
        constants=(),
        entries={MAIN: Entry((), (), (), (), Constant(None), ())},
        revision=REVISION,
        script=running_script(),
        verdict=verdict,
    )
    return without_code(program)


def without_code(program: Program) -> Artifact:
    return Artifact(program, {GRAPH: b"", CODE: b""})


def fit_of(call: DescribedCall, program: Program) -> Fit:
    """A verdict still fits where the call has more than it had, such as a list that has grown."""
    if program.verdict is None:
        return call.fit(program)
    signature, read_facts = call.extended(program.guards.reads)
    known = {path: fact for path, fact in read_facts.items() if path in program.guards.read_facts}
    if known != program.guards.read_facts:
        return Fit(signature, {}, differences(program.guards.read_facts, known), [])
    return call.fit(dataclasses.replace(program, guards=dataclasses.replace(program.guards, read_facts=read_facts)))


def describe_error(error: Exception) -> Verdict:
    """For an error that is no refusal, and may be the step's own or onerank's."""
    return Verdict(str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}", is_error=True)


def warn(name: str, verdict: Verdict) -> None:
    if verdict.is_error:
        log.warning(
            "`%s` runs in parts, because compiling it failed where running it does not. That is a fault in onerank, "
            "so please report it: %s",
            *(name, verdict.cause),
        )
    else:
        log.warning(
            "`%s` runs in parts: its Python runs on every call, with its modules and stock optimizers compiled. For a "
            "whole program, which is faster, change this: %s",
            *(name, verdict.cause),
        )
