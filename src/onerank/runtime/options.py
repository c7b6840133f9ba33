"""The arguments of `onerank.compile`."""

import dataclasses
import decimal
import numbers
import os
import re
from pathlib import Path
from typing import Any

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


_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{form}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for form, base in (("b", 1000), ("ib", 1024))
}


def budget_in_bytes(given: Any) -> int | None:
    nbytes = None
    if isinstance(given, str) and (
        found := re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?) ?([a-z]*)", given.strip().lower(), re.ASCII)
    ):
        nbytes = int(decimal.Decimal(found[1]) * _UNITS.get(found[2], 0))
    elif isinstance(given, numbers.Real) and not isinstance(given, bool) and 1 < float(given) < 2**63:
        nbytes = int(float(given))
    if given is not None and not (nbytes and nbytes > 1):  # 1 would be a share, as in torch.compile's own setting
        raise error_like(
            "builtins:ValueError" if isinstance(given, str | numbers.Real) else "builtins:TypeError",
            f"`memory_budget` is {given!r:.60}. Pass a number of bytes, or a size such as '70GiB' in KiB, MiB, "
            "GiB, TiB, kB, MB, GB or TB.",
        )
    return nbytes


@dataclasses.dataclass(frozen=True)
class Options:
    backend: str = "inductor"
    cache_dir: str | os.PathLike[str] | None = None
    dynamic: bool | None = None
    fullgraph: bool = False
    mode: str | None = None
    memory_budget: int | None = None  # in bytes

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
