"""Compiling a script's steps without running them, as `onerank precompile` does. Their results are zeros."""

import collections
import contextlib
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch

from onerank.artifact.cache import file_name
from onerank.artifact.format import Artifact
from onerank.lower.build import Draft
from onerank.program.program import NumberType, TensorType
from onerank.runtime.binding import Function
from onerank.runtime.resolver import Resolution, Resolver
from onerank.signature.arguments import Arguments
from onerank.signature.fit import Call
from onerank.signature.position import FORMULA_NAMES, evaluate


class Listener(Protocol):
    def onerank_at_work(self) -> contextlib.AbstractContextManager[None]: ...

    def called(self, path: Path, resolution: Resolution, was_compiled: bool) -> None: ...


class DryResolver(Resolver):
    runs_programs = False
    listener: ClassVar[Listener]

    def resolve(self, arguments: Arguments) -> Resolution:
        compiled = self.stats.compiled
        with self.listener.onerank_at_work():
            found = super().resolve(arguments)
        self.listener.called(
            self.cache().folder / file_name(found.binding.program), found, self.stats.compiled > compiled
        )
        return found

    def draft(self, call: Call, rank: int) -> Draft:
        with self.listener.onerank_at_work():
            return super().draft(call, rank)

    def _function(self, artifact: Artifact, device: torch.device | None) -> Function:
        program = artifact.program

        def step(*arguments: Any) -> list[Any]:
            symbols = dict(zip(program.guards.symbols, arguments[len(program.main.inputs) :]))
            return [_made_up(output, symbols, device) for output in program.main.outputs]

        return step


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
