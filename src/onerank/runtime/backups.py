"""Copies of the tensors that a program is about to write, for a call that may have to be run again from its start."""

from collections.abc import Iterable

import torch

from onerank._torch import tensors as torch_tensors

MOST_BYTES = 64 * 2**20  # that every call can afford to copy


def is_small(tensors: Iterable[torch.Tensor]) -> bool:
    return sum(each.nbytes for each in tensors) <= MOST_BYTES


class Backups:
    def __init__(self) -> None:
        self._pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.obstacle = ""  # what the call has done that cannot be undone

    def take(self, tensors: list[torch.Tensor], is_first_run: bool) -> None:
        """Large tensors are copied only on a program's first run, when a refusal is likeliest, and to the host."""
        fits = is_small(tensors)
        if not fits and not is_first_run:
            self.obstacle = f"written over {MOST_BYTES // 2**20} MiB of tensors"
        elif not self.obstacle:
            with torch_tensors.replaying():
                for each in map(_without_repeats, tensors):
                    self._pairs.append((each, each.clone() if fits else each.to("cpu", copy=True)))

    def restore(self) -> None:
        with torch.inference_mode(), torch_tensors.replaying():
            while self._pairs:
                torch.Tensor.copy_(*self._pairs.pop())


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """An expanded tensor cannot be copied to."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())] if tensor.ndim else tensor
