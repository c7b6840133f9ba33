"""The arguments of `onerank.compile`."""

import dataclasses
import os
from pathlib import Path

from onerank import settings
from onerank.errors import error_like

_BACKENDS = ("inductor", "eager")
# The modes of `torch.compile`, and whether each has CUDA graphs. None tunes kernels, so that replicas round alike.
_MODES = {
    "default": False,
    "lite": False,
    "reduce-overhead": True,
    "max-autotune": True,
    "max-autotune-no-cudagraphs": False,
}


@dataclasses.dataclass(frozen=True)
class Options:
    backend: str = "inductor"
    cache_dir: str | os.PathLike[str] | None = None
    dynamic: bool | None = None
    fullgraph: bool = False
    mode: str | None = None

    def __post_init__(self) -> None:
        if self.backend not in _BACKENDS:
            raise error_like("builtins:ValueError", f"`backend` is {self.backend!r}. Choose 'inductor' or 'eager'.")
        if not isinstance(self.cache_dir, str | os.PathLike | None):
            raise error_like("builtins:TypeError", f"`cache_dir` is a {type(self.cache_dir).__name__}. Pass a path.")
        if not isinstance(self.dynamic, bool | None):
            raise error_like("builtins:TypeError", f"`dynamic` is {self.dynamic!r}. Pass None, True or False.")
        if self.mode not in (None, *_MODES):
            raise error_like(
                "builtins:ValueError", f"`mode` is {self.mode!r}. Choose one of {', '.join(map(repr, _MODES))}."
            )

    @property
    def has_cuda_graphs(self) -> bool:
        return _MODES[self.mode or "default"]

    @property
    def folder(self) -> Path | None:
        return None if self.cache_dir is None else settings.as_path(self.cache_dir, "`cache_dir`").absolute()
