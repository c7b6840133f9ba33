"""Finds the C++ compiler."""

import os
import shlex
import shutil

from onerank.errors import Error

_FOR_INDUCTOR = (
    'Install g++, set CXX to a C++ compiler, or use onerank.compile(step, backend="eager"), which needs none.'
)


def find_compiler(needed_by: str = "The inductor back end", advice: str = _FOR_INDUCTOR) -> list[str]:
    try:
        chosen = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise Error(f"CXX is {os.environ['CXX']!r}, which is no command ({error}). Set it to a C++ compiler.") from None
    for command in [chosen] if chosen else [["g++"], ["clang++"], ["c++"]]:
        if found := shutil.which(command[0]):
            return [os.path.abspath(found), *command[1:]]
    missing = f"CXX names {chosen[0]}, which was not found" if chosen else "none of g++, clang++ and c++ is on PATH"
    raise Error(f"{needed_by} needs a C++ compiler, and {missing}. {advice}")
