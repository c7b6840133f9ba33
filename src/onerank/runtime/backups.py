"""Copies of the tensors that a program is about to write, for a call that may have to be run again from its start."""

from collections.abc import Collection

import torch

from onerank._torch import tensors as torch_tensors

MOST_BYTES = 64 * 2**20  # that every call can afford to copy


class Backups:
    def __init__(self) -> None:
        self._tensors: dict[str, torch.Tensor] = {}
        self._copies: dict[str, torch.Tensor] = {}
        self.obstacle = ""  # what the call has done that cannot be undone

    @property
    def paths(self) -> Collection[str]:
        return self._copies.keys()

    def take(self, tensors: dict[str, torch.Tensor], is_first_run: bool) -> None:
        """Large tensors are copied only on a program's first run, when a refusal is likeliest, and to the host."""
        fits = sum(each.nbytes for each in tensors.values()) <= MOST_BYTES
        if not fits and not is_first_run:
            self.obstacle = f"written over {MOST_BYTES // 2**20} MiB of tensors"
        elif not self.obstacle:
            with torch_tensors.replaying():
                for path in tensors.keys() - self._copies.keys():
                    self._tensors[path] = each = tensors[path].detach()
                    self._copies[path] = each.clone() if fits else each.to("cpu", copy=True)

    def fresh_copies(self) -> dict[str, torch.Tensor]:
        """By path, each laid out as its tensor is."""
        found = {path: each.new_empty_strided(each.shape, each.stride()) for path, each in self._tensors.items()}
        self._copy_to(found)
        return found

    def restore(self) -> None:
        self._copy_to(self._tensors)

    def _copy_to(self, targets: dict[str, torch.Tensor]) -> None:
        with torch.inference_mode(), torch_tensors.replaying():
            for path, target in targets.items():
                repeats = tuple(slice(None if stride else 1) for stride in target.stride())  # of an expanded tensor
                target[repeats].copy_(self._copies[path][repeats])
