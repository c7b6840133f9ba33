"""Decides which calls `ONERANK_VERIFY` checks, and against what."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from onerank._torch import devices, dynamo
from onerank._torch.overrides import Overrides
from onerank.artifact import toolchain
from onerank.program.program import CUDA_GRAPHS, Program
from onerank.program.sources import GPU_SEED, SEED, MemoisedCall
from onerank.report import log
from onerank.runtime.binding import Binding, Progress
from onerank.runtime.loader import load
from onerank.runtime.resolver import Resolver
from onerank.signature import code
from onerank.signature.arguments import Arguments, parameters_of
from onerank.signature.call import Signature
from onerank.signature.topology import own_rank
from onerank.signature.walk import CompiledCallable
from onerank.verify.comparison import Reference, Trial, Verification
from onerank.verify.state import State

Prepare = Callable[[Arguments, Progress], tuple[Binding, Any]]
Run = Callable[[Arguments, Progress], Any]


def check(resolver: Resolver, prepare: Prepare, run: Run, arguments: Arguments, calls: int) -> None:
    """A step with branches on data counts as one program, and each new way through it starts the count anew."""
    binding, _ = prepare(arguments, Progress())
    if binding.entry.branch and binding.ways_verified != resolver.stats.compiled + resolver.stats.loaded:
        binding.calls_verified = 0
    is_wanted, binding.calls_verified = binding.calls_verified < calls, binding.calls_verified + 1
    if _may_repeat(binding) and _on_any_rank([binding], is_wanted):
        _compare(resolver, prepare, run, arguments)
    binding.ways_verified = resolver.stats.compiled + resolver.stats.loaded


def _may_repeat(binding: Binding) -> bool:
    if any(each.op == "exchange" for each in binding.program.collectives):
        _say_once(f"ONERANK_VERIFY leaves out `{binding.program.name}`: a message that it sends cannot be repeated.")
        return False
    return True


_say_once = functools.cache(log.warning)


def _on_any_rank(bindings: Iterable[Binding], is_so: bool) -> bool:
    """A check repeats each collective, so all that are connected by groups must check alike."""
    groups = {group: each.device for each in bindings for group in each.groups.values() if each.channels}
    for group, device in [*groups.items()] * len(groups):
        flag = torch.tensor([int(is_so)], device="cpu" if "cpu" in dist.get_backend_config(group) else device)
        dist.all_reduce(flag, dist.ReduceOp.MAX, group)
        is_so = bool(flag)
    return is_so


def _compare(resolver: Resolver, prepare: Prepare, run: Run, arguments: Arguments) -> None:
    def called(function: Run) -> Trial:
        def call(replaced: Callable[[Any], Any], progress: Progress) -> Any:
            kwargs = {name: replaced(each) for name, each in arguments.kwargs.items()}
            return function(Arguments(parameters_of(resolver.fn), replaced(arguments.args), kwargs), progress)

        return call

    bindings = _segments(resolver, prepare, arguments)
    programs, on_any_rank = [each.program for each in bindings], functools.partial(_on_any_rank, bindings)
    if not bindings or on_any_rank(any(map(_fills_a_cache, programs))):
        return
    if any(seed in entry.inputs for each in programs for entry in each.entries.values() for seed in (SEED, GPU_SEED)):
        reference = Reference("a fresh trace", called(functools.partial(_freshly_traced, resolver)), is_plain=False)
    else:
        reference = Reference("the plain function", called(functools.partial(_plainly, resolver)), is_plain=True)
    link = programs[-1].main.differentiable
    state = State(_signature(resolver, arguments, programs), link.rewritten if link else ())
    Verification(resolver.name, state, reference, called(run), link is not None, on_any_rank).run()


def _segments(resolver: Resolver, prepare: Prepare, arguments: Arguments) -> list[Binding]:
    """Only a run shows what a step's later segments are. Those before the last write tensors and nothing else.

    None are given for a call that cannot be checked.
    """
    progress, bindings, states = Progress(), list[Binding](), list[State]()
    with torch.random.fork_rng([device.index] if (device := devices.current_device()) else []):
        try:
            while True:
                binding, run_segment = prepare(arguments, progress)
                if not _may_repeat(binding):
                    return []
                bindings.append(binding)
                if not binding.entry.branch:
                    return bindings
                states.append(State(_signature(resolver, arguments, [each.program for each in bindings])))
                try:
                    run_segment(progress)
                except Exception:  # the real run will raise it, and keep the writes before it
                    return []
        finally:
            for state in reversed(states):
                state.restore()


def _signature(resolver: Resolver, arguments: Arguments, programs: list[Program]) -> Signature:
    reads = *programs[-1].guards.reads, *(read for each in programs for read in each.guards.reads[1:])
    return resolver.describe(arguments, version=programs[-1].version).extended(tuple(dict.fromkeys(reads)))[0]


def _fills_a_cache(program: Program) -> bool:
    """That cannot be undone. The next call finds the cache filled, and has a program of its own."""
    return any(isinstance(each, MemoisedCall) and not each.is_cached for each in program.guards.reads)


def _plainly(resolver: Resolver, arguments: Arguments, _: Progress) -> Any:
    """It takes the paths that a trace takes."""
    with Overrides() as overrides:
        overrides.method(CompiledCallable, "is_traced", lambda _: True)
        dynamo.override_is_compiling(overrides, code.called_by_user)
        return resolver.fn(*arguments.args, **arguments.kwargs)


def _freshly_traced(resolver: Resolver, arguments: Arguments, progress: Progress) -> Any:
    """Eager draws other values, so the reference is the step as it traces now, with no op fused."""
    while True:
        described = resolver.describe(arguments, progress)
        facts = {name: each for name, each in described.facts.items() if name != CUDA_GRAPHS}
        call = dataclasses.replace(described, facts=facts | {"backend": "eager"})
        artifact = resolver.compiler(progress).draft(call, own_rank()).lower(toolchain.target(True), lambda _: None)
        fit = call.fit(artifact.program)
        binding = Binding(artifact.program, load(artifact, fit.signature.accelerator), fit, [], None)
        result = binding.run_fit(fit, progress)
        if progress.is_finished:
            return result
