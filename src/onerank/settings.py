"""The environment variables that onerank reads."""

import math
import os
from pathlib import Path

from onerank.errors import Error


def cache_dir() -> Path:
    """Where artifacts are kept unless a step names its own folder."""
    if chosen := os.environ.get("ONERANK_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "onerank"


def may_compile() -> bool:
    """False where a miss must be an error."""
    value = os.environ.get("ONERANK_COMPILE") or "auto"
    if value not in ("auto", "never"):
        raise Error(f"ONERANK_COMPILE is {value!r}. Set it to 'auto' or 'never'.")
    return value == "auto"


def instruction_set() -> str | None:
    """The instruction set to compile for, if the user chose one."""
    return os.environ.get("ONERANK_ISA") or None


def peer_timeout() -> float:
    """Seconds without a heartbeat after which a compiling rank counts as lost."""
    return _positive("ONERANK_PEER_TIMEOUT", 30)


def recompile_limit() -> float:
    """How often one value may force a new program before that becomes an error."""
    return _positive("ONERANK_RECOMPILE_LIMIT", 16)


def _positive(name: str, default: float) -> float:
    text = os.environ.get(name) or default
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not value > 0:
        raise Error(f"{name} is {text!r}. Set it to a number above 0, such as {default}.")
    return value
