"""The arguments of `onerank.compile`."""

import dataclasses
import os
from pathlib import Path

from onerank import settings
from onerank.errors import error_like

_BACKENDS = ("inductor", "eager")


@dataclasses.dataclass(frozen=True)
class Options:
    backend: str = "inductor"
    cache_dir: str | os.PathLike[str] | None = None
    dynamic: bool | None = None
    fullgraph: bool = False

    def __post_init__(self) -> None:
        if self.backend not in _BACKENDS:
            raise error_like("builtins:ValueError", f"`backend` is {self.backend!r}. Choose 'inductor' or 'eager'.")
        if not isinstance(self.cache_dir, str | os.PathLike | None):
            raise error_like("builtins:TypeError", f"`cache_dir` is a {type(self.cache_dir).__name__}. Pass a path.")
        if not isinstance(self.dynamic, bool | None):
            raise error_like("builtins:TypeError", f"`dynamic` is {self.dynamic!r}. Pass None, True or False.")

    @property
    def folder(self) -> Path | None:
        return None if self.cache_dir is None else settings.as_path(self.cache_dir, "`cache_dir`").absolute()
