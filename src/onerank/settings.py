"""The environment variables that onerank reads."""

import math
import os
from pathlib import Path

from onerank.errors import Error

_SET_VARIABLES = os.environ._data.keys()  # type: ignore[attr-defined]
_FOR_EACH_CALL = set(map(os.environ.encodekey, ("TORCH_COMPILE_DISABLE", "ONERANK_COMPILE", "ONERANK_VERIFY")))


def as_path(text: str | os.PathLike[str], what: str) -> Path:
    try:
        path = Path(text).expanduser()
        os.path.realpath(path)  # rejects a null byte
    except (RuntimeError, ValueError) as error:
        raise Error(f"{what} is {os.fspath(text)!r}, which is no path ({error}). Give the path in full.") from None
    return path


def cache_dir() -> Path:
    """Where artifacts are kept unless a step names its own folder."""
    if chosen := os.environ.get("ONERANK_CACHE_DIR"):
        return as_path(chosen, "ONERANK_CACHE_DIR")
    return as_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "XDG_CACHE_HOME") / "onerank"


def _compile_mode() -> str:
    value = os.environ.get("ONERANK_COMPILE") or "auto"
    if value not in ("auto", "never", "off"):
        raise Error(f"ONERANK_COMPILE is {value!r}. Set it to 'auto', 'never' or 'off'.")
    return value


def may_compile() -> bool:
    """False where a miss must be an error."""
    return _compile_mode() != "never"


def may_change_calls() -> bool:
    """Whether `turned_off_by` or `calls_to_verify` need be asked. A miss in `os.environ` costs a microsecond."""
    return not _SET_VARIABLES.isdisjoint(_FOR_EACH_CALL)


def turned_off_by() -> str | None:
    """The variable that asks for the plain function."""
    if os.environ.get("TORCH_COMPILE_DISABLE") == "1":
        return "TORCH_COMPILE_DISABLE=1"
    return "ONERANK_COMPILE=off" if _compile_mode() == "off" else None


def calls_to_verify() -> int:
    if not (text := os.environ.get("ONERANK_VERIFY") or "0").isdecimal():
        raise Error(f"ONERANK_VERIFY is {text!r}. Set it to the number of calls to check, such as 3.")
    return int(text)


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
