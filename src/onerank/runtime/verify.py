"""`ONERANK_VERIFY`: runs a call both plainly and compiled, undoes each, and compares all that they did.

The call then runs a third time, for good, so that it ends exactly as an unchecked one.
"""

import builtins
import contextlib
import dataclasses
import io
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from onerank._torch import autograd
from onerank._torch import tensors as torch_tensors
from onerank._torch.overrides import Overrides
from onerank.errors import Error
from onerank.program.program import Program
from onerank.runtime.binding import Progress
from onerank.runtime.state import State, flattened

# Fused kernels sum in another order, so errors are measured against the largest value in the tensor.
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-3, torch.float16: 3e-2, torch.bfloat16: 8e-2}
_NOISE = 1e-6  # what a sum of terms near 1 may leave where it should give 0


@dataclasses.dataclass
class _Outcome:
    values: dict[str, Any]  # by a name for people
    error: Exception | None


def any_rank_wants(is_wanted: bool, groups: list[dist.ProcessGroup], device: torch.device | None) -> bool:
    """A check sends each collective three times, so all that are connected by groups must check alike."""
    for group in groups * len(groups):
        flag = torch.tensor([int(is_wanted)], device="cpu" if "cpu" in dist.get_backend_config(group) else device)
        dist.all_reduce(flag, dist.ReduceOp.MAX, group)
        is_wanted = bool(flag)
    return is_wanted


def verify(
    name: str, state: State, reference: Callable[[], Any], compiled: Callable[[Progress], Any], against: str
) -> None:
    lines: dict[int, str] = {}

    def note_lines(program: Program, outputs: list[Any], objects: Mapping[str, Any]) -> None:
        for place, line in program.main.lines.items():
            tensor = outputs[int(place)] if place.isdecimal() else torch_tensors.local_of(objects[place])
            lines[torch_tensors.storage_id(tensor)] = line

    def line_of(value: Any) -> str:
        return lines.get(torch_tensors.storage_id(torch_tensors.local_of(value)), "")

    wanted = _outcome(reference, state, lambda _: "")
    found_lines: dict[str, str] = {}
    got = _outcome(lambda: compiled(Progress(on_outputs=note_lines)), state, line_of, found_lines)
    if (
        got.error
        and not isinstance(got.error, type(wanted.error))
        and not (wanted.error and isinstance(got.error, Error))
    ):
        raise got.error
    if wanted.error and not got.error:
        raise Error(
            f"ONERANK_VERIFY: {against} raises {wanted.error!r}, and the compiled `{name}` does not."
        ) from wanted.error
    for label in () if wanted.error else {**wanted.values, **got.values}:
        if difference := _difference(got.values.get(label, "nothing"), wanted.values.get(label, "nothing")):
            where = f" It was last written at {line}." if (line := found_lines.get(label)) else ""
            raise Error(
                f"ONERANK_VERIFY: in the compiled `{name}`, {label} differs from what {against} gives: "
                f"{difference}.{where} "
                "The step may read something that onerank cannot watch. Pass that as an argument, or set "
                "ONERANK_COMPILE=off."
            )


def _outcome(
    call: Callable[[], Any], state: State, line_of: Callable[[Any], str], lines: dict[str, str] | None = None
) -> _Outcome:
    values: dict[str, Any] = {}

    def keep(found: Iterator[tuple[str, Any]]) -> None:
        for label, value in found:
            if isinstance(value, torch.Tensor):
                if lines is not None:
                    lines[label] = line_of(value)
                values[f"the layout of {label}"] = (
                    value.shape,
                    value.dtype,
                    getattr(value, "placements", ()),
                    value.requires_grad,
                )
                value = torch_tensors.local_of(value).detach().clone()
            values[label] = value

    try:
        with _muted() as output, autograd.without_saved_tensor_hooks(), state.generators_kept():
            result = list(flattened(call(), "the result", state.known))
            keep(iter(result))
            state.settle()
            keep(state.now())
            keep(state.gradients_through([value for _, value in result]))
        values["its output"] = output.getvalue()
        return _Outcome(values, None)
    except Exception as error:
        return _Outcome(values, error)
    finally:
        state.restore()


@contextlib.contextmanager
def _muted() -> Iterator[io.StringIO]:
    """Collect what this thread prints, logs and warns of."""
    output = io.StringIO()

    def handle(logger: logging.Logger, record: logging.LogRecord) -> None:
        if logger.name.partition(".")[0] in ("onerank", "torch"):
            return stock_handle(logger, record)
        output.write(f"{record.getMessage()}\n")

    with Overrides() as overrides, warnings.catch_warnings(action="ignore"):
        stock_print = overrides.method(
            builtins, "print", lambda *values, file=None, **options: stock_print(*values, file=output, **options)
        )
        stock_handle = overrides.method(logging.Logger, "handle", handle)
        yield output


def _difference(got: Any, wanted: Any) -> str | None:
    if isinstance(got, str) and isinstance(
        wanted, str
    ):  # its digits may differ by rounding, and are checked as tensors
        return None if _without_digits(got) == _without_digits(wanted) else f"{got[:200]!r}, not {wanted[:200]!r}"
    if type(got) is float and type(wanted) is float:
        got, wanted = torch.tensor(got, dtype=torch.float32), torch.tensor(wanted, dtype=torch.float32)
    if not (isinstance(got, torch.Tensor) and isinstance(wanted, torch.Tensor)):
        return None if type(got) is type(wanted) and got == wanted else f"{got!r:.200}, not {wanted!r:.200}"
    if got.shape != wanted.shape:
        return f"its shape is {tuple(got.shape)}, not {tuple(wanted.shape)}"
    if wanted.is_floating_point() or wanted.is_complex():
        tolerance = max(_TOLERANCES.get(wanted.dtype, 2e-3), _TOLERANCES[torch.bfloat16] * _is_autocast())
        scale = float(wanted.abs().nan_to_num(0, 0, 0).max()) if wanted.numel() else 0.0
        is_wrong = ~torch.isclose(got, wanted, rtol=0, atol=tolerance * scale + _NOISE, equal_nan=True)
    else:
        is_wrong = got != wanted
    if not is_wrong.any():
        return None
    first = tuple(is_wrong.nonzero()[0].tolist())
    example = f"{got[first].item()} for {wanted[first].item()} at {list(first)}"
    return f"{int(is_wrong.sum())} of {wanted.numel()} elements, such as {example}"


def _is_autocast() -> bool:
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


def _without_digits(text: str) -> str:
    return re.sub(r"-?\d*\.\d*(e[-+]?\d+)?", "#", text)
