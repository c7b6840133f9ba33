"""What a step does to tensors' memory outside PyTorch's dispatcher: Triton kernels, fused updates, addresses."""

import dis
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from onerank._torch import devices, meshes, ops, triton
from onerank._torch import tensors as torch_tensors
from onerank._torch.overrides import Overrides, caller
from onerank._torch.subclasses import is_wrapped
from onerank._torch.symbols import FakeTensor
from onerank.capture.devices.placeholders import Placeholders
from onerank.capture.python.copies import Copies
from onerank.capture.python.fakes import Fakes
from onerank.capture.recorder import Recorder
from onerank.errors import Refusal
from onerank.graph.ir import Formula, Op, leaves, map_leaves
from onerank.ops.cuda import LAUNCH_TRITON
from onerank.signature.code import called_by_user


class DirectAccess:
    def __init__(self, recorder: Recorder, fakes: Fakes) -> None:
        self._recorder, self._fakes = recorder, fakes
        self._arrays: list[np.ndarray] = []

    def finish(self) -> None:
        """A tensor made from an array shares its memory in eager, and is a copy of it in a program."""
        written = {value.base: op for op in self._recorder.ops for value in op.written}
        for real, data, value in self._recorder.lifted:
            if real.untyped_storage().resizable() or not real.numel():  # its memory is its own
                continue
            with meshes.real_tensors():
                has_changed = not torch.equal(*(each.contiguous().view(-1).view(torch.uint8) for each in (real, data)))
            if has_changed or (value in written and self._is_seen_by_numpy(real)):
                line = written[value].origin.line if value in written else ""
                raise Refusal("the step writes to memory that a tensor shares with an array. Keep it in a tensor.").at(
                    line
                )

    def _is_seen_by_numpy(self, real: torch.Tensor) -> bool:
        arrays = (*self._arrays, *self._fakes.snapshots.arrays())
        return any(real.data_ptr() in range(*np.lib.array_utils.byte_bounds(each)) for each in arrays)

    def _share_with_numpy(self, array: np.ndarray) -> torch.Tensor:
        if array.base is not None or any(each is array for each in caller().f_locals.values()):
            self._arrays.append(array)
        return self._from_numpy(array)

    def _refuse_numpy(self) -> None:
        raise self._recorder.refuse(
            "a traced tensor has no values for NumPy. Return it, and convert it outside the step."
        )

    def install(self, overrides: Overrides) -> None:
        Copies(self._fakes).install(overrides)
        triton.override_launches(overrides, self._launch)
        devices.override_fused_updates(overrides, self._fused_update)
        (placeholders := Placeholders(self._recorder)).install(overrides)
        devices.override_addresses(overrides, self._address_asked, self._refuse_address, placeholders.messages)
        for name in ("numpy", "__array__"):
            overrides.method(FakeTensor, name, lambda *_, **__: self._refuse_numpy())
        self._from_numpy = overrides.method(torch, "from_numpy", self._share_with_numpy)
        devices.override_pinning(overrides, self._pin, self._is_pinned)

    def _launch(self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The program launches the user's own kernel object, so Triton specialises and tunes it as in eager."""
        recorder = self._recorder
        if grid is None or not recorder.is_recording:  # within a custom operator, which is recorded whole
            return
        tensors = [each for each in leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if any(isinstance(each, DTensor) for each in tensors):
            raise recorder.refuse("a Triton kernel was given a DTensor. Pass `to_local()`.")
        grids = (
            [({}, tuple(grid))]
            if not callable(grid)
            else [
                (chosen, tuple(grid(shown)))
                for chosen, shown in triton.launch_options(kernel, {**dict(zip(kernel.arg_names, args)), **kwargs})
            ]
        )
        tensors = list(map(torch_tensors.local_of, tensors))
        operands = recorder.operands(map_leaves(self._operand, (kernel, grids, *args)))
        recorder.record_write(
            Op(LAUNCH_TRITON, operands, recorder.operands(map_leaves(self._operand, kwargs))), tensors
        )

    def _operand(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch_tensors.local_of(value)
        if triton.is_kernel(value):
            if (path := self._fakes.path_of(value)) is None:
                raise self._recorder.refuse("this Triton kernel is made in the step. Define it at the top of a module.")
            return self._recorder.symbols.object("triton_function", path)
        if (name := triton.dtype_name(value)) is not None:
            return Formula(f"triton_dtype({name!r})")
        return triton.plain_constant(value)

    def _fused_update(self, op: ops.Operator, lists: tuple[Any, ...], options: dict[str, Any]) -> bool:
        """Recorded here, since the dispatcher would fix the learning rate to its value."""
        layouts = ({each.placements for each in row if isinstance(each, DTensor)} for row in zip(*filter(None, lists)))
        if any(
            len(each) > 1 or any(placement.is_partial() for placements in each for placement in placements)
            for each in layouts
        ):
            return False  # DTensor must redistribute first
        if any(is_wrapped(each) for each in leaves((lists, options)) if isinstance(each, torch.Tensor)):
            return False
        lists, options = map_leaves(lambda x: torch_tensors.local_of(x) if torch.is_tensor(x) else x, (lists, options))
        self._recorder.record_write(Op(op, *self._recorder.operands((lists, options))), list(leaves(lists)))
        return True

    def _address_asked(self, how: str) -> None:
        if called_by_user() and not _drops_result():  # else it only asks whether there is memory
            self._refuse_address(how)

    def _refuse_address(self, how: str) -> None:
        raise self._recorder.refuse(
            f"the step takes a tensor's address, by {how}, and a traced tensor has none. Wrap the code that needs it "
            "in `torch.library.custom_op`, or move it outside the step."
        )

    def _pin(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor that is pinned already is its own result, which shows only when the program runs."""
        recorder = self._recorder
        source = recorder.value(tensor)
        result = recorder.fake(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        recorder.record(Op(torch.ops.aten.pin_memory.default, (source,)), result)
        recorder.may_share_storage.append((len(recorder.ops), (source.base, recorder.value(result))))
        return result

    def _is_pinned(self) -> bool:
        if called_by_user():
            raise self._recorder.refuse("a traced tensor cannot tell whether it is pinned. Ask outside the step.")
        return False


def _drops_result() -> bool:
    frame = caller()
    following = (each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    return next(following).opname == "POP_TOP"
