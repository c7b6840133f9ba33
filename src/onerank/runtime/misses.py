"""Says how a call differs from the programs that come nearest to it."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path

from onerank.artifact import toolchain
from onerank.artifact.cache import Cache, reading
from onerank.errors import ArtifactError, Error
from onerank.program.differences import Difference, differences, with_sizes
from onerank.program.program import Program
from onerank.signature.fit import DescribedCall

_NEWEST = 32  # artifacts worth comparing


def compare(program: Program, call: DescribedCall) -> list[Difference]:
    """With tensors' sizes in their places, where a program has them among its numbers."""
    guards, fit = program.guards, call.fit(program) if program.key == call.key else None
    signature = fit.signature if fit is not None else call.signature
    sizes = {path: number for path, number in signature.numbers.items() if path not in guards.varying}
    before, now = program.facts, call.facts
    if fit is not None:
        before, now = before | guards.read_facts, now | call.extended(guards.reads)[1]
    found = differences(with_sizes(before, guards.pins), with_sizes(now, sizes))
    explained = {each.field for each in found} | (signature.sizes if found else set())
    found += [each for each in (fit.differences if fit is not None else ()) if each.field not in explained]
    return list(dict.fromkeys([*found, *toolchain.mismatches(program.toolchain)]))


def nearest(programs: Iterable[Program], call: DescribedCall) -> list[Difference]:
    return min((compare(program, call) for program in programs), key=len, default=[])


def nearest_cached(
    cache: Cache, name: str, call: DescribedCall, is_relevant: Callable[[Program], bool] = lambda _: True
) -> tuple[Path, list[Difference]] | None:
    found = []
    for path in cache.newest(name)[:_NEWEST]:
        with contextlib.suppress(ArtifactError), reading(path) as reader:
            if is_relevant(reader.program) and not reader.program.verdict:
                found.append((path, compare(reader.program, call)))
    return min(found, key=lambda pair: len(pair[1]), default=None)


def listed(found: list[Difference], most: int, separator: str) -> str:
    more = [f"and {len(found) - most} more"] if len(found) > most else []
    return separator.join([*map(str, found[:most]), *more])


def forbidden(cache: Cache, name: str, call: DescribedCall, problems: list[ArtifactError]) -> Error:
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
