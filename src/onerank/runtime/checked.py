"""Decides which calls `ONERANK_VERIFY` checks, and against what."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from onerank._torch import devices
from onerank._torch.overrides import Overrides
from onerank.artifact import toolchain
from onerank.program.program import Program
from onerank.program.sources import GPU_SEED, SEED
from onerank.report import log
from onerank.runtime.binding import Binding, Progress
from onerank.runtime.loader import load
from onerank.runtime.resolver import Resolver
from onerank.runtime.state import State
from onerank.runtime.verify import any_rank_wants, verify
from onerank.signature.arguments import Arguments
from onerank.signature.topology import own_rank
from onerank.signature.walk import CompiledCallable

Prepare = Callable[[Arguments, Progress], tuple[Binding, Any]]
Run = Callable[[Arguments, Progress], Any]


def check(resolver: Resolver, prepare: Prepare, run: Run, arguments: Arguments, calls: int) -> None:
    """A step with branches on data counts as one program, and each new way through it starts the count anew."""
    binding, _ = prepare(arguments, Progress())
    if binding.entry.branch and binding.ways_verified != resolver.stats.compiled + resolver.stats.loaded:
        binding.calls_verified = 0
    is_wanted, binding.calls_verified = binding.calls_verified < calls, binding.calls_verified + 1
    if any(each.op == "exchange" for each in binding.program.collectives):
        if binding.calls_verified == 1:
            log.warning("ONERANK_VERIFY leaves out `%s`: a message that it sends cannot be repeated.", resolver.name)
        return
    groups = list(binding.groups.values()) if resolver.job() else []
    if any_rank_wants(is_wanted, groups, binding.device):
        _compare(resolver, prepare, run, arguments)
    binding.ways_verified = resolver.stats.compiled + resolver.stats.loaded


def _compare(resolver: Resolver, prepare: Prepare, run: Run, arguments: Arguments) -> None:
    """Only a run shows what a step's later stretches reach. Those before the last write tensors and nothing else."""
    progress, programs, states = Progress(), list[Program](), list[State]()
    with torch.random.fork_rng([device.index] if (device := devices.current_device()) else []):
        try:
            while True:
                binding, run_stretch = prepare(arguments, progress)
                programs.append(program := binding.program)
                call = resolver.describe(arguments, version=program.version)
                signature = call.extended(
                    tuple(
                        dict.fromkeys(
                            (*program.guards.reads, *(read for each in programs for read in each.guards.reads[1:]))
                        )
                    )
                )[0]
                if not program.main.branch:
                    break
                states.append(State(signature, is_differentiable=False))
                run_stretch(progress)
        finally:
            for state in reversed(states):
                state.restore()
    state, compiled = State(signature, program.main.differentiable is not None), functools.partial(run, arguments)
    if any(seed in entry.inputs for each in programs for entry in each.entries.values() for seed in (SEED, GPU_SEED)):
        verify(resolver.name, state, lambda: _freshly_traced(resolver, arguments), compiled, "a fresh trace")
    else:
        verify(resolver.name, state, lambda: _plainly(resolver, arguments), compiled, "the plain function")


def _plainly(resolver: Resolver, arguments: Arguments) -> Any:
    with Overrides() as overrides:
        overrides.method(CompiledCallable, "is_traced", lambda _: True)
        return resolver.fn(*arguments.args, **arguments.kwargs)


def _freshly_traced(resolver: Resolver, arguments: Arguments) -> Any:
    """Eager draws other values, so the reference is the step as it traces now, with no op fused."""
    progress = Progress()
    while True:
        described = resolver.describe(arguments, progress)
        call = dataclasses.replace(described, facts=described.facts | {"backend": "eager"})
        artifact = resolver.compiler(progress).draft(call, own_rank()).lower(toolchain.target(True), lambda _: None)
        fit = call.fit(artifact.program)
        result = Binding(artifact.program, load(artifact, fit.signature.accelerator), fit, [], None).run_fit(
            fit, progress
        )
        if progress.is_finished:
            return result
