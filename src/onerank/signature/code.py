"""Telling the user's code from library code, and hashing it."""

import dis
import functools
import gc
import hashlib
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
import time
import traceback
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from onerank._torch import overrides

# Their behaviour is fixed by the toolchain, or does not reach the graph.
_LIBRARIES = frozenset(
    {
        "torch",
        "functorch",
        "pybind11_builtins",
        "onerank",
        "sympy",
        "mpmath",
        "numpy",
        "typing_extensions",
        "triton",
        "filelock",
    }
)
_IF_NOT_YOURS = "if you cannot change that, compile only the modules that it calls, or set ONERANK_COMPILE=off"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@functools.cache
def is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    if package in sys.stdlib_module_names:  # unless a file of the user's has taken the name
        return (getattr(sys.modules.get(package), "__file__", None) or _STANDARD_LIBRARY).startswith(_STANDARD_LIBRARY)
    return package in _LIBRARIES and module != "onerank.cli.demo_job"  # which stands for a user's script


def is_onerank(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == "onerank" and is_library(module)


def module_name(name: Any) -> str:
    """The same name whether a script was started by torchrun or by `multiprocessing`."""
    return "__main__" if name == "__mp_main__" else name if isinstance(name, str) else "<exec>"


def is_user_frame(frame: types.FrameType) -> bool:
    name = module_name(frame.f_globals.get("__name__"))
    return not is_library(name) and not (name == "__main__" and frame.f_globals.get("__package__") == "onerank")


def _caller(through: Collection[str]) -> types.FrameType:
    frames = (frame for frame, _ in traceback.walk_stack(overrides.caller()))
    return next(frame for frame in frames if frame.f_globals.get("__name__") not in through)


def called_by_user(*through: str) -> bool:
    """Whether the user's code called the running override, directly or `through` the named modules."""
    return is_user_frame(_caller(through))


def called_from_outside() -> bool:
    """Whether the user's code or a library, but not PyTorch or onerank, called the running override."""
    frame = _caller(())
    return is_user_frame(frame) or frame.f_globals["__name__"].partition(".")[0] not in ("torch", "onerank")


def caller_name(*through: str) -> str:
    return _caller(through).f_code.co_name


def short_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


@functools.lru_cache(1024)
def code_hash(code: types.CodeType) -> str:
    """Depends on what the code does, and not on its file or line numbers."""

    def text(constant: Any) -> str:
        if isinstance(constant, types.CodeType):
            return code_hash(constant)
        return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)

    shape = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_names, code.co_varnames, code.co_freevars
    return short_hash(repr((code.co_code, code.co_exceptiontable, shape, names, [*map(text, code.co_consts)])).encode())


def source_hash(module: str) -> str:
    try:
        loaded = sys.modules.get(module)
        origin = (
            getattr(loaded, "__file__", None) if loaded else getattr(importlib.util.find_spec(module), "origin", None)
        )
        return short_hash(Path(origin).read_bytes()) if origin else "no source"
    except (ImportError, OSError, ValueError):
        return "no source"


def edits_since_import(module: str) -> str:
    """Empty unless the module's functions are not those of its file, which then cannot vouch for them."""
    file = getattr(sys.modules.get(module), "__file__", None)
    try:
        if file is None or os.stat(file).st_mtime < process_start():
            return ""
        in_file = set(map(code_hash, nested_code(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True))))
    except (OSError, SyntaxError, ValueError):
        in_file = set()
    bodies = (each.__code__ for each in gc.get_objects() if type(each) is types.FunctionType)
    stale = sorted({code_hash(body) for body in bodies if body.co_filename == file} - in_file)
    return f", edited since its import {short_hash(str(stale).encode())}" if stale else ""


@functools.cache
def process_start() -> float:
    """By the wall clock, and a little early rather than late."""
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - int(
        Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19]
    ) / os.sysconf("SC_CLK_TCK")
    return time.time() - age - 1


def instructions_of(code: types.CodeType) -> list[dis.Instruction]:
    """Without the prefixes of large arguments, so that neighbours are the same in a long function."""
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def global_names(code: types.CodeType) -> list[str]:
    kinds = "LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"
    return list(dict.fromkeys(each.argval for each in dis.get_instructions(code) if each.opname in kinds))


def stored_names(code: types.CodeType) -> set[str]:
    """The globals, cells and attributes that the code sets or deletes."""
    kinds = ("GLOBAL", "DEREF", "ATTR", "NAME")
    return {
        each.argval
        for each in dis.get_instructions(code)
        if each.opname.startswith(("STORE_", "DELETE_")) and each.opname.endswith(kinds)
    }


def sets_a_global(code: types.CodeType) -> bool:
    return dis.opmap["STORE_GLOBAL"] in code.co_code[::2]


def names_a_device(code: types.CodeType) -> bool:
    """Whether the code spells out a GPU's index, as in `"cuda:1"`, `.cuda(1)`, `device("cuda", 1)` or `device=1`."""
    if any(isinstance(each, str) and re.fullmatch(r"cuda:\d+", each) for each in code.co_consts):
        return True
    steps = instructions_of(code)
    for at, each in enumerate(steps[:-1]):
        if each.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(each.argval) is int:
            after = steps[at + 1]
            keywords = code.co_consts[after.arg or 0] if after.opname in ("KW_NAMES", "LOAD_CONST") else None
            if steps[at - 1].argval in ("cuda", "to", "device") or (
                type(keywords) is tuple and keywords[-1:] == ("device",)
            ):
                return True
    return False


def imported_modules(code: types.CodeType, package: str | None) -> list[str]:
    """The modules that the code imports as it runs."""
    found, instructions = [], instructions_of(code)
    for position, each in enumerate(instructions):
        if each.opname == "IMPORT_NAME":
            level = instructions[position - 2].argval
            if level == 0 or package:
                found.append(importlib.util.resolve_name("." * level + each.argval, package))
    return found


def _line(frames: Iterable[tuple[types.FrameType, int]], quote: bool) -> str:
    """With `quote` it is for an error. A line in an installed package then comes with the script's that led there."""
    found = (pair for pair in frames if is_user_frame(pair[0]))
    for frame, number in found:
        file = frame.f_code.co_filename
        text = quote and traceback.FrameSummary(file, number, "").line
        line = f"{os.path.basename(file)}:{number}" + (f", `{text}`" if text else "")
        if quote and _is_installed(frame):
            own = _line((pair for pair in found if not _is_installed(pair[0])), quote=False)
            package = module_name(frame.f_globals.get("__name__")).partition(".")[0]
            line += f" (in {package}{own and f', called from {own}'}; {_IF_NOT_YOURS})"
        return line
    return ""


def _is_installed(frame: types.FrameType) -> bool:
    return "site-packages" in frame.f_code.co_filename or "dist-packages" in frame.f_code.co_filename


def user_line(quote: bool = False) -> str:
    """The innermost line of the user's code that is now running, such as `train.py:12`."""
    return _line(traceback.walk_stack(inspect.currentframe()), quote)


def quoted_line(frame: types.FrameType) -> str:
    return _line([(frame, frame.f_lineno)], quote=True)


def definition_line(fn: Callable[..., Any]) -> str:
    body = getattr(inspect.unwrap(fn), "__code__", None)
    return f"{os.path.basename(body.co_filename)}:{body.co_firstlineno}" if body else "the step"


def user_line_of(error: BaseException) -> str:
    return _line(reversed(list(traceback.walk_tb(error.__traceback__))), quote=True)


def was_raised_on_purpose(error: BaseException) -> bool:
    """By a `raise` or an `assert` in the user's code, or in PyTorch's public modules."""
    last: Any = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    module = module_name(last.tb_frame.f_globals.get("__name__"))
    is_raise = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_raise and (is_user_frame(last.tb_frame) or module.startswith("torch.nn"))


def running_script() -> str:
    """A hash of its path, so that an artifact holds no path."""
    return short_hash(os.fsencode(os.path.abspath(getattr(sys.modules.get("__main__"), "__file__", None) or "")))
