"""Running a script only to compile its steps, as `onerank precompile` does. No program runs, and results are zeros."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import torch

from onerank.artifact.program import Program
from onerank.signature.call import Signature
from onerank.signature.place import evaluate


class Listener(Protocol):
    in_step: bool  # true while onerank, and not the script, is at work

    def compiled(self, folder: Path, program: Program) -> None: ...

    def called(self, folder: Path, program: Program, signature: Signature, is_new: bool) -> None: ...


listener: Listener | None = None  # set for a rehearsal


@contextlib.contextmanager
def in_step() -> Iterator[None]:
    if listener is None or listener.in_step:
        yield
        return
    listener.in_step = True
    try:
        yield
    finally:
        listener.in_step = False


def stand_in_for(program: Program, device: torch.device | None) -> Callable[..., list[Any]]:
    def step(*arguments: Any) -> list[Any]:
        values = collections.defaultdict(int, zip(program.symbols, arguments[len(program.inputs) :]))
        return [made_up(output, values) for output in program.outputs]

    def made_up(output: dict[str, Any], values: dict[str, Any]) -> Any:
        formulas = output.get("shape") or [output.get("number", "0")]
        for name in (name for formula in formulas for name in compile(formula, "", "eval").co_names):
            if name.startswith(("data", "real")):
                values[name] = 1.0 if name.startswith("real") else 1
        if "number" in output:
            return evaluate(output["number"], dict(values))
        shape, strides = ([evaluate(each, dict(values)) for each in output[part]] for part in ("shape", "strides"))
        storage = torch.zeros(
            1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides)),
            dtype=getattr(torch, output["dtype"]),
            device=device if output["device"] == "cuda" else output["device"],
        )
        return storage.as_strided(shape, strides)

    return step
