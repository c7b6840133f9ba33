"""`onerank precompile`: runs a torchrun script as a few well-chosen ranks, so that every rank has its program."""

import argparse
import contextlib
import dataclasses
import importlib
import itertools
import json
import multiprocessing
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from onerank import settings
from onerank.artifact import toolchain
from onerank.cli import memory_report
from onerank.cli.probe import Outcome, RankProbe, Script
from onerank.errors import RANK_AS_INDEX, Error
from onerank.program.gpus import gpu_named
from onerank.program.program import Program
from onerank.program.sources import Environment, Gradients
from onerank.report import name_ranks

_MOST_FRUITLESS_PROBES = 3


def main(options: argparse.Namespace) -> int:
    script = _script(options)
    os.environ["ONERANK_COMPILE"] = "auto"
    os.environ["ONERANK_CACHE_DIR"] = str((options.cache_dir or settings.cache_dir()).absolute())
    os.environ.update({"ONERANK_ISA": options.isa} if options.isa else {})
    if script.gpu and not settings.instruction_set():  # this machine is then no guide to the job's hosts
        os.environ["ONERANK_ISA"] = toolchain.common_instruction_set()
    toolchain.target(must_run_here=False)
    importlib.import_module("onerank.lower.build")  # once, for all the probes that fork from this process

    search = _Search(script, options.max_programs)
    with _output_to_stderr() if options.json else contextlib.nullcontext():
        search.cover(options.probe)
        programs = search.programs_in_use()
    if not programs:
        raise Error(
            f"{script.target} never called a compiled step. Wrap its step with onerank.compile, and pass the "
            "arguments that the job will pass."
        )
    if missing := [path for path in programs if not path.is_file()]:
        raise Error(f"{missing[0]} could not be written. Make room, or name another folder with --cache-dir.")
    reports = [
        {
            "file": str(path),
            "step": program.name,
            "serves": search.served_by(path, program),
            "in_parts": program.verdict and program.verdict.cause,
            "memory": memory_report.as_json(program, script.gpu),
        }
        for path, program in programs.items()
    ]
    if options.calls is None and not any(map(_trains, programs.values())):
        print("No program takes a gradient. If the script trains later, reach that call with --calls.", file=sys.stderr)
    if options.json:
        print(json.dumps({"programs": reports, "probed": sorted(search.outcomes)}, indent=1))
    else:
        _print(reports, script.world_size, search.outcomes)
    return 0


def _trains(program: Program) -> bool:
    """One that runs in parts may."""
    return bool(program.verdict or program.main.differentiable or Gradients() in program.guards.reads)


def _print(reports: list[dict[str, Any]], world_size: int, probed: Iterable[int]) -> None:
    print(f"{len(reports)} program{'s' * (len(reports) > 1)} for {world_size} ranks:")
    for each in reports:
        print(f"  {each['step']}: {each['serves']}\n    {each['file']}")
        if each["in_parts"]:
            print(f"    runs in parts: {each['in_parts']}")
        if each["memory"]:
            print(f"    {memory_report.summary(each['memory'])}")
    if most := max((each for each in reports if each["memory"]), key=lambda e: e["memory"]["total"], default=None):
        print(f"The most memory goes to `{most['step']}`, for {most['serves']}:")
        print(memory_report.details(most["memory"], "  "))
    print(f"Probed {name_ranks(probed, most=64)}.")


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Also that of native code, and of the processes that start meanwhile."""
    with open(os.dup(1), "w") as own:
        os.dup2(2, 1)
        try:
            yield
        finally:
            os.dup2(own.fileno(), 1)


def _script(options: argparse.Namespace) -> Script:
    words = [*(options.module or ()), *options.script]
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise Error("Name the script to run, or a module with -m.")
    if options.module is None and not Path(words[0]).is_file():
        raise Error(f"The script {words[0]} does not exist. Give its path, or a module's name with -m.")
    if outside := [rank for rank in options.probe if rank >= options.world_size]:
        raise Error(f"--probe {outside[0]} is outside the job. Ranks run from 0 to {options.world_size - 1}.")
    per_node = options.nproc_per_node or min(8, options.world_size)
    return Script(
        target=words[0],
        arguments=words[1:],
        is_module=options.module is not None,
        world_size=options.world_size,
        ranks_per_node=per_node,
        calls=options.calls,
        most_paths=options.max_paths,
        gpu=None if options.gpu is None else gpu_named(options.gpu),
    )


class _Search:
    def __init__(self, script: Script, most_programs: int) -> None:
        self._script, self._most_programs = script, most_programs
        self.outcomes: dict[int, Outcome] = {}
        self._programs: dict[Path, Program] = {}
        self._compiled: set[Path] = set()

    def cover(self, chosen: list[int]) -> None:
        everyone = list(range(self._script.world_size))
        for rank in (0, *chosen):
            self._probe(rank)
        first = self.outcomes[0]
        if first.reads_position or not first.programs or self._reads_environment():
            for line in (*first.lines, everyone):
                self._search_line(line)
        done: set[int] = set()
        while fresh := sorted(self.outcomes.keys() - done):  # a probe may turn up tests and conditions of its own
            done.update(fresh)
            for rank in fresh:
                for side in self.outcomes[rank].sides:
                    self._probe(side)
            self._cover_conditions()

    def programs_in_use(self) -> dict[Path, Program]:
        """Drops each program of this run that a later one, with more of its numbers as inputs, has superseded."""
        for rank, outcome in list(self.outcomes.items()):
            if any(self._is_superseded(program) for program in outcome.programs.values()):
                self.outcomes[rank] = self._run(rank)
        used = {path: program for outcome in self.outcomes.values() for path, program in outcome.programs.items()}
        for path in self._compiled - used.keys():
            path.unlink(missing_ok=True)
        return used

    def served_by(self, path: Path, program: Program) -> str:
        """A condition gives the ranks exactly. Where stored values decide, only the probed ones are known."""
        allowed = set(program.ranks)
        users = {rank for rank, outcome in self.outcomes.items() if path in outcome.programs}
        if allowed & self.outcomes.keys() <= users:
            return program.summary()
        return f"ranks whose modules and stored values are like those of {name_ranks(users)}"

    def _is_superseded(self, program: Program) -> bool:
        return any(
            each.key == program.key and {*program.guards.varying} < {*each.guards.varying}
            for each in self._programs.values()
        )

    def _reads_environment(self) -> bool:
        reads = [read for program in self._programs.values() for read in program.guards.reads]
        return any(isinstance(read, Environment) and read.name.endswith("RANK") for read in reads)

    def _kind(self, rank: int) -> frozenset[str]:
        """Equal for ranks that need the same programs, whichever numbers those take as inputs."""
        return frozenset(
            f"{each.key} {each.guards.read_facts} {each.rank_spans}" for each in self._probe(rank).programs.values()
        )

    def _search_line(self, line: list[int]) -> None:
        """Try the first ranks while they are new, and the last; then bisect each range whose ends differ."""
        kinds, position = {self._kind(line[0])}, 0
        while position + 1 < len(line):
            position += 1
            if self._kind(line[position]) in kinds:
                break
            kinds.add(self._kind(line[position]))
        kinds.add(self._kind(line[-1]))
        ranges, patience = [(position, len(line) - 1)], len(line).bit_length()
        fruitless = 0
        while ranges and fruitless <= len(kinds) * patience:
            low, high = ranges.pop(0)
            if high - low > 1 and self._kind(line[low]) != self._kind(line[high]):
                middle = (low + high) // 2
                fruitless = fruitless + 1 if self._kind(line[middle]) in kinds else 0
                kinds.add(self._kind(line[middle]))
                ranges += [(low, middle), (middle, high)]

    def _cover_conditions(self) -> None:
        """Run as each rank that the conditions of some step's programs all leave out."""
        fruitless = 0
        while fruitless < _MOST_FRUITLESS_PROBES:
            ordered = sorted(self._programs.values(), key=lambda program: program.key)
            left: set[int] = set()
            for _, programs in itertools.groupby(ordered, key=lambda program: program.key):
                served = {rank for program in programs for rank in program.ranks}
                left |= set(range(self._script.world_size)) - served
            left -= self.outcomes.keys() | self._explained(left)
            if not left:
                return
            known = len(self._programs)
            self._probe(min(left))
            fruitless = fruitless + 1 if len(self._programs) == known else 0

    def _explained(self, ranks: set[int]) -> set[int]:
        """Those that every program of some probed rank serves."""
        alike = {frozenset(outcome.programs) for outcome in self.outcomes.values() if outcome.programs}
        return {rank for paths in alike for rank in ranks.intersection(*(self._programs[path].ranks for path in paths))}

    def _probe(self, rank: int) -> Outcome:
        if rank not in self.outcomes:
            self.outcomes[rank] = self._run(rank)
        return self.outcomes[rank]

    def _run(self, rank: int) -> Outcome:
        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)
        sys.stdout.flush()
        process = context.Process(target=lambda: RankProbe(self._script, rank, sender).run())
        process.start()
        sender.close()
        outcome = None
        with contextlib.suppress(EOFError):
            outcome = receiver.recv()
        process.join()
        if outcome is None or outcome.error:
            problem = outcome.error if outcome else f"The script died with exit code {process.exitcode}."
            raise Error(f"As rank {rank}: {problem}")
        messages = outcome.messages | self._script.messages
        self._script = dataclasses.replace(self._script, gpus=outcome.gpus, messages=messages)
        self._programs |= outcome.programs
        self._compiled |= outcome.compiled
        if len(whole := [each for each in self._programs.values() if not each.main.branch]) > self._most_programs:
            splits = (each for program in whole[::-1] if len(program.ranks) == 1 for each in program.guards.conditions)
            why = next((f"{each.line}: {RANK_AS_INDEX} " for each in splits if each.line), "")
            raise Error(
                f"The job needs over {self._most_programs} programs. {why}To compile them all the same, raise "
                "--max-programs."
            )
        return outcome
