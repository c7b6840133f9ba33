"""`ONERANK_VERIFY`: runs a call both plainly and compiled, undoes each, and compares all that they did.

The call then runs once more, for good, so that it ends exactly as an unchecked one.
"""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from onerank._torch import autograd, subclasses, trials
from onerank._torch import tensors as torch_tensors
from onerank.errors import Error, Refusal
from onerank.job.in_parts import InParts
from onerank.program.program import Program
from onerank.runtime.binding import Progress
from onerank.verify import muting, tolerances
from onerank.verify.state import State, flattened

_ABSENT = "nothing"

# Given what each argument must go through, and a `Progress` to run with, makes the call.
Trial = Callable[[Callable[[Any], Any], Progress], Any]


@dataclasses.dataclass(frozen=True)
class Reference:
    name: str  # for people
    call: Trial
    is_plain: bool  # it is not traced, so what it finds is no part of a signature


@dataclasses.dataclass
class _Outcome:
    values: dict[str, Any] = dataclasses.field(default_factory=dict)  # by a name for people
    backward: dict[str, Any] | None = None  # the same, for a backward pass through the result
    lines: dict[str, str] = dataclasses.field(default_factory=dict)  # that last wrote the tensors among them
    error: Exception | None = None


@dataclasses.dataclass(frozen=True)
class Verification:
    name: str
    state: State
    reference: Reference
    compiled: Trial
    is_differentiable: bool
    on_any_rank: Callable[[bool], bool]

    def run(self) -> None:
        against, dtypes = self.reference.name, tolerances.autocast_dtypes()
        wanted = self._outcome(self.reference.call, self.reference.is_plain)
        got = self._outcome(self.compiled, differentiates=wanted.backward is not None)
        is_explained = wanted.error and isinstance(got.error, Error)
        if got.error and not isinstance(got.error, type(wanted.error)) and not is_explained:
            raise got.error
        is_refused = isinstance(wanted.error, Refusal | InParts)  # a fresh trace says nothing about the program then
        if wanted.error and not got.error and not is_refused:
            raise Error(
                f"ONERANK_VERIFY: {against} raises {wanted.error!r}, and the compiled `{self.name}` does not."
            ) from wanted.error
        found = None if wanted.error else _first_difference(got, [wanted], dtypes)
        if self.on_any_rank(found is not None):
            shifted = [self._shifted(sign, dtypes) for sign in (1, -1)]
            found = found and _first_difference(got, [wanted, *(each for each in shifted if not each.error)], dtypes)
        if found:
            label, difference = found
            where = f" It was last written at {line}." if (line := got.lines.get(label)) else ""
            raise Error(
                f"ONERANK_VERIFY: in the compiled `{self.name}`, {label} differs from what {against} gives: "
                f"{difference}.{where} The step may read something that onerank cannot watch, or else onerank is at "
                "fault. Pass that as an argument, or set ONERANK_COMPILE=off and report it."
            )

    def _shifted(self, sign: int, dtypes: set[torch.dtype]) -> _Outcome:
        with tolerances.gradients_shifted(sign, lambda: self.state.tensors.values(), dtypes):
            return self._outcome(self.reference.call, self.reference.is_plain)

    def _outcome(self, call: Trial, is_plain: bool = False, differentiates: bool = True) -> _Outcome:
        state, outcome, lines = self.state, _Outcome(), dict[int, str]()

        def note_lines(program: Program, outputs: list[Any], objects: Mapping[str, Any]) -> None:
            for place, line in program.main.lines.items():
                tensor = outputs[int(place)] if place.isdecimal() else torch_tensors.local_of(objects[place])
                lines[torch_tensors.storage_id(tensor)] = line

        def kept(found: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
            for label, value in found:
                if isinstance(value, torch.Tensor):
                    layout = value.shape, value.dtype, getattr(value, "placements", ()), value.requires_grad
                    yield f"the layout of {label}", layout
                    if subclasses.is_wrapped(value):  # the tensors in it have their own labels
                        yield label, type(torch_tensors.local_of(value)).__qualname__
                        continue
                    value = torch_tensors.local_of(value).detach().to_dense()
                    outcome.lines[label] = lines.get(torch_tensors.storage_id(value), "")
                    value = None if value.is_meta else value.clone()
                yield label, value

        with (
            muting.muted(state.files) as output,
            autograd.without_saved_tensor_hooks(),
            state.undone(muting.rebound if is_plain else lambda value: value) as replaced,
        ):
            inputs = {path: _edge(each) for path, each in state.tensors.items() if each.requires_grad}
            try:
                result = call(replaced, Progress(on_outputs=note_lines))
            except Exception as error:
                return _Outcome(error=error)
            state.settle()
            found = [*flattened(result, "the result", state.known), *state.now()]
            outcome.values = dict(kept([*found, *_taken(output)]))
            if differentiates and self.is_differentiable and not state.is_sharded:
                # Eager cannot always give gradients without accumulating them, as through a reentrant checkpoint.
                with contextlib.suppress(RuntimeError if is_plain else Refusal):
                    gradients = _gradients_through([value for _, value in found], inputs)
                    outcome.backward = dict(kept([*gradients, *_taken(output, " in backward")]))
        return outcome


def _edge(tensor: torch.Tensor) -> Any:
    """Where its gradient arrives, even once the step has written to it."""
    return tensor if tensor.is_leaf else torch.autograd.graph.get_gradient_edge(tensor)


def _gradients_through(values: list[Any], inputs: dict[str, Any]) -> list[tuple[str, Any]]:
    """Of a fixed mixture of all that the step has returned or stored, for a step that its caller differentiates."""
    outputs = {id(each): each for each in values if isinstance(each, torch.Tensor) and each.grad_fn}.values()
    if not outputs or not inputs:
        return []
    leaves = [each for each in inputs.values() if isinstance(each, torch.Tensor)]
    with torch.enable_grad(), trials.without_hooks(leaves):  # those belong to the caller's own pass
        locals_ = [each.to_local() if isinstance(each, DTensor) else each for each in outputs]
        weights = list(map(_weights_for, locals_))
        gradients = torch.autograd.grad(locals_, [*inputs.values()], weights, retain_graph=True, allow_unused=True)
    return [pair for path, each in zip(inputs, gradients) for pair in flattened(each, f"the gradient for `{path}`", {})]


def _weights_for(output: torch.Tensor) -> torch.Tensor:
    def weights(like: torch.Tensor) -> torch.Tensor:
        return torch.arange(like.numel(), device=like.device).view(like.shape).cos().to(like.dtype)

    return subclasses.with_plain(output, weights) if subclasses.gets_its_like(output) else weights(output)


def _taken(output: Mapping[str, list[str]], when: str = "") -> Iterator[tuple[str, str]]:
    for where, pieces in output.items():
        if pieces:
            yield f"its output to {where}{when}", "".join(pieces)
        pieces.clear()


def _first_difference(
    got: _Outcome, references: Sequence[_Outcome], dtypes: set[torch.dtype]
) -> tuple[str, str] | None:
    """A label, and how its value differs. The first of the `references` is the one to go by."""
    ours, *theirs = (each.values | ((got.backward and each.backward) or {}) for each in (got, *references))
    for label in {**theirs[0], **ours}:
        if difference := _difference(ours.get(label, _ABSENT), [each.get(label, _ABSENT) for each in theirs], dtypes):
            return label, difference
    return None


def _difference(got: Any, outcomes: list[Any], dtypes: set[torch.dtype]) -> str | None:
    if got is (wanted := outcomes[0]):
        return None
    if isinstance(got, str) and isinstance(wanted, str):  # its digits may differ by rounding
        return None if _without_digits(got) == _without_digits(wanted) else f"{got[:200]!r}, not {wanted[:200]!r}"
    if isinstance(got, float) and isinstance(wanted, float):
        got, wanted = (torch.tensor(each, dtype=torch.float64) for each in (got, wanted))
        outcomes = [torch.tensor(each, dtype=torch.float64) for each in outcomes if isinstance(each, float)]
        dtypes = {torch.float32, *dtypes}  # it may be a tensor's item
    if not (isinstance(got, torch.Tensor) and isinstance(wanted, torch.Tensor)):
        return None if type(got) is type(wanted) and got == wanted else f"{got!r:.200}, not {wanted!r:.200}"
    if got.shape != wanted.shape:
        return f"its shape is {tuple(got.shape)}, not {tuple(wanted.shape)}"
    alike = [each for each in outcomes if isinstance(each, torch.Tensor) and each.shape == got.shape]
    if not (is_wrong := tolerances.wrong_elements(got, alike, dtypes)).any():
        return None
    first = tuple(is_wrong.nonzero()[0].tolist())
    example = f"{got[first].item()} for {wanted[first].item()} at {list(first)}"
    return f"{int(is_wrong.sum())} of {wanted.numel()} elements, such as {example}"


def _without_digits(text: str) -> str:
    """Also without the spaces that pad them."""
    return re.sub(r" *-?(\d+\.\d*(e[-+]?\d+)?|\d+e[-+]\d+) *", "#", text)
