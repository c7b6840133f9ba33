"""Compiling a script's steps without running them, as `onerank precompile` does. Their results are zeros."""

import collections
import contextlib
import sys
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch

from onerank.artifact.cache import file_name
from onerank.artifact.format import Artifact
from onerank.job.in_parts import InParts
from onerank.program.program import NumberType, Program, TensorType
from onerank.runtime import verdicts
from onerank.runtime.binding import Code, Progress
from onerank.runtime.resolver import Resolution, Resolver
from onerank.signature.arguments import Arguments
from onerank.signature.position import FORMULA_NAMES, evaluate
from onerank.signature.tensors import FirstState


class Listener(Protocol):
    most_paths: int

    def onerank_at_work(self) -> contextlib.AbstractContextManager[None]: ...

    def needs(self, path: Path, resolution: Resolution, is_new: bool) -> None: ...

    def called(self, resolver: "DryResolver", is_repeat: bool) -> None: ...


class DryResolver(Resolver):
    runs_programs = False
    listener: ClassVar[Listener]
    all: ClassVar[list["DryResolver"]] = []

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.seen: set[Path] = set()
        self._paths, self._seen_by_all = 1, -1
        self.all.append(self)

    @property
    def has_been_called(self) -> bool:
        return self.is_part or self._seen_by_all >= 0

    def resolve(self, arguments: Arguments, progress: Progress) -> Resolution:
        known = len(self.seen)
        try:
            found = self._resolve(arguments, progress)
            if (refused := self._with_both_sides(arguments, progress, found)) is not found:  # on every way through it
                found = self._keep(arguments, refused.binding.program)
        except InParts:
            self._note_call(progress, is_repeat=None)
            raise
        self._note_call(progress, is_repeat=None if found.binding.program.verdict else len(self.seen) == known)
        for each in map(found.fit.signature.objects.get, found.binding.entry.inputs):
            if isinstance(each, FirstState):
                each.create(is_used=False)
        return found

    def _keep(self, arguments: Arguments, verdict: Program) -> Resolution:
        with self.listener.onerank_at_work():
            self.cache().save(file_name(verdict), verdicts.without_code(verdict).to_bytes())
        self._memory.loaded.clear()  # so that the verdict is found before the program that led up to it
        return self._resolve(arguments, Progress())

    def _note_call(self, progress: Progress, is_repeat: bool | None) -> None:
        """A call in parts, for which `is_repeat` is None, shows only by the next whether its parts were all known."""
        before, self._seen_by_all = self._seen_by_all, sum(len(each.seen) for each in self.all)
        if not progress.answers and not self.is_part:
            self.listener.called(self, before == self._seen_by_all if is_repeat is None else is_repeat)

    def _resolve(self, arguments: Arguments, progress: Progress, is_taken: bool = True) -> Resolution:
        before = set(self.cache().paths(self.name))
        with self.listener.onerank_at_work():
            found = super().resolve(arguments, progress)
        program = found.binding.program
        if program.verdict and not is_taken:  # the job may never come this way
            self.forget(program)
        else:
            path = self.cache().folder / file_name(program)
            self.listener.needs(path, found, is_new=path not in before)
        return found

    def _with_both_sides(self, arguments: Arguments, progress: Progress, found: Resolution) -> Resolution:
        """Where the program ends at a branch, also compile what follows, and choose a side that does not raise."""
        program = found.binding.program
        path, branch = self.cache().folder / file_name(program), program.main.branch
        is_new = path not in self.seen
        self.seen.add(path)
        refused = None
        for answer in (0, 1) if branch and is_new else ():
            assert branch
            if not (branch.has_two_sides and (answer == 0 or self._paths < self.listener.most_paths)):
                print(
                    f"Left to the job: the other ways from the branch at {branch.line}, after {progress.answers}.",
                    file=sys.stderr,
                )
                _answers.setdefault(program.key, 1)
                break
            self._paths += answer
            later = Progress(
                (*progress.answers, answer), branch.ops_hash, program, lines=(*progress.lines, branch.line)
            )
            side = self._with_both_sides(arguments, later, self._resolve(arguments, later, is_taken=False))
            if side.binding.program.verdict:
                refused = refused or side
            elif not side.binding.entry.raises:
                _answers.setdefault(program.key, answer)
        return refused if refused and program.key not in _answers else found

    def _code(self, artifact: Artifact, device: torch.device | None) -> Code:
        program = artifact.program

        def run(*arguments: Any, entry: str) -> list[Any]:
            symbols = dict(zip(program.guards.symbols, arguments[len(program.entries[entry].inputs) :]))
            outputs = [_made_up(output, symbols, device) for output in program.entries[entry].outputs]
            return [_answers.get(program.key, 0), *outputs[1:]] if program.entries[entry].branch else outputs

        return run


_answers: dict[str, int] = {}  # that the script is given at each branch


def _made_up(output: TensorType | NumberType, symbols: dict[str, Any], device: torch.device | None) -> Any:
    """A symbol that depends on data is taken to be 1."""
    values = collections.ChainMap(symbols, FORMULA_NAMES, collections.defaultdict(lambda: 1))
    if isinstance(output, NumberType):
        return evaluate(output.formula, values)
    shape, strides = ([evaluate(each, values) for each in sizes] for sizes in (output.shape, output.strides))
    extent = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides))
    storage = torch.zeros(
        extent, dtype=getattr(torch, output.dtype), device=device if output.device == "cuda" else output.device
    )
    return storage.as_strided(shape, strides)
