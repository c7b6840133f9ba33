"""The last check of every trace: no stand-in lives on, in the program or in a real object."""

import gc
import re
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from onerank._torch import subclasses
from onerank._torch import symbols as symbolic
from onerank._torch import tensors as torch_tensors
from onerank.capture.python.fakes import Fakes
from onerank.capture.python.text import TRACES_OF_TOKENS
from onerank.errors import Refusal
from onerank.graph.ir import Op, leaves
from onerank.program import results
from onerank.program.program import Entry

_TEXT_OF_STAND_INS = re.compile(r"FakeTensor\(\.\.\.|<onerank\.capture\.[\w.]+ object")
_NOT_ENTERED = (type, types.ModuleType, types.FunctionType, types.FrameType, types.CodeType, types.TracebackType)
_MOST_ITEMS = 1000  # of one container, from its end, where a step adds to it
_DEPTH = 4  # beyond what the walk has met


def check_for_leaks(entries: Iterable[Entry], ops: Iterable[Op], fakes: Fakes, passing_ids: Collection[int]) -> None:
    """Call it once every override is undone."""
    constants = [part.value for part in results.parts_of(tuple(entries)) if isinstance(part, results.Constant)]
    for value in (*constants, *(each for op in ops for each in leaves((op.args, op.kwargs, op.origin.ranges)))):
        if type(value) is str and (TRACES_OF_TOKENS.search(value) or _TEXT_OF_STAND_INS.search(value)):
            raise Refusal("the step changes or rebuilds text that holds a traced value. Format it outside the step.")
        if type(value) is int and value in passing_ids:
            raise Refusal("the step keeps the `id` of an object that it has made. Keep the object itself.")
    for path, value in _reachable(fakes.signature.objects):
        if _is_stand_in(value, fakes.recorder.symbols.env):
            raise Refusal(f"the step leaves a traced value in `{path}`, by a way that no rank can replay. Return it.")


def _reachable(objects: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    seen, layer = set(map(id, objects.values())), list(objects.items())
    for _ in range(_DEPTH):
        found = {id(each): (path, each) for path, owner in layer for each in _held_by(owner)}
        layer = [pair for key, pair in found.items() if key not in seen]
        seen.update(found)
        yield from layer


def _held_by(owner: Any) -> list[Any]:
    kind = type(owner)
    if issubclass(kind, _NOT_ENTERED) or str(kind.__module__).startswith("onerank"):
        return []
    if kind is list or kind is tuple:
        return list(owner[-_MOST_ITEMS:])
    return gc.get_referents(owner)[-_MOST_ITEMS:]


def _is_stand_in(value: Any, env: symbolic.SymbolicEnv) -> bool:
    kind = type(value)
    if kind is str:
        return not value.isascii() and TRACES_OF_TOKENS.search(value) is not None
    if issubclass(kind, torch.Tensor) and subclasses.is_wrapped(value):
        return any(map(env.has_made, subclasses.plain_tensors(value)))
    if issubclass(kind, torch.Tensor) or kind in symbolic.PLAIN_TYPES:
        return env.has_made(torch_tensors.inner_of(value) if issubclass(kind, DTensor) else value)
    return str(kind.__module__).startswith("onerank.capture")
