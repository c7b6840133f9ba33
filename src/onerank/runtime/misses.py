"""Says how a call differs from the programs that come nearest to it."""

import collections
import contextlib
from collections.abc import Iterable
from pathlib import Path

from onerank import settings
from onerank.artifact import toolchain
from onerank.artifact.cache import Cache, reading
from onerank.errors import ArtifactError, Error
from onerank.program.differences import Difference, differences
from onerank.program.program import Program
from onerank.signature.fit import Call

_NEWEST = 32  # artifacts worth comparing


def compare(program: Program, call: Call) -> list[Difference]:
    found = differences(program.facts, call.facts) or call.fit(program).differences
    return list(dict.fromkeys([*found, *toolchain.mismatches(program.toolchain)]))


def nearest(programs: Iterable[Program], call: Call) -> list[Difference]:
    return min((compare(program, call) for program in programs), key=len, default=[])


def nearest_cached(cache: Cache, name: str, call: Call) -> tuple[Path, list[Difference]] | None:
    found = []
    for path in cache.newest(name)[:_NEWEST]:
        with contextlib.suppress(ArtifactError), reading(path) as reader:
            found.append((path, compare(reader.program, call)))
    return min(found, key=lambda pair: len(pair[1]), default=None)


def listed(found: list[Difference], most: int, separator: str) -> str:
    more = [f"and {len(found) - most} more"] if len(found) > most else []
    return separator.join([*map(str, found[:most]), *more])


def forbidden(cache: Cache, name: str, call: Call, problems: list[ArtifactError]) -> Error:
    lines = [f"No artifact in {cache.folder} fits this call of `{name}`, and ONERANK_COMPILE=never forbids compiling."]
    lines += map(str, problems)
    closest = nearest_cached(cache, name, call) or nearest_cached(cache, "*", call)
    if closest and closest[1]:
        lines.append(f"The nearest is {closest[0].name}, which differs in (artifact -> this call):")
        lines.append("  " + listed(closest[1], 100, "\n  "))
    elif not problems:
        lines.append("The folder holds no artifact.")
    lines.append("Run `onerank precompile` with this job's script and arguments, or unset ONERANK_COMPILE.")
    return (ArtifactError if problems else Error)("\n".join(lines))


class Recompiles:
    """Stops a step that would compile for ever."""

    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()

    def count(self, name: str, found: list[Difference]) -> None:
        for each in found:
            self._counts[each.field] += 1
            if self._counts[each.field] > settings.recompile_limit():
                raise Error(
                    f"`{name}` has needed {self._counts[each.field]} programs because `{each.field}` keeps changing "
                    f"({each}). Pass it as a tensor, mark a size with torch._dynamo.mark_dynamic, keep it out of the "
                    "step's reach, or raise ONERANK_RECOMPILE_LIMIT."
                )
