"""Stops a step that would compile for ever."""

import collections
import re
from collections.abc import Collection, Sequence

from onerank import settings
from onerank.errors import Refusal
from onerank.program.differences import Difference
from onerank.program.program import BRANCHES, Program

_MOST_PATHS = 64
_MOST_BRANCHES = 256  # in one call
_FIX = "Choose with `torch.where`, decide outside the step, or raise ONERANK_RECOMPILE_LIMIT."


class Recompiles:
    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()

    def check(self, name: str, found: list[Difference]) -> None:
        """Before a program is made for a call that differs so from the nearest."""
        for field, each in _by_field(found).items():
            if (count := self._counts[field] + 1) > settings.recompile_limit():
                raise Refusal(
                    f"`{name}` has needed {count} programs because `{each.field}` keeps changing "
                    f"({each}). Pass it as a tensor, leave `dynamic` at None, keep it out of the "
                    "step's reach, or raise ONERANK_RECOMPILE_LIMIT."
                )

    def count(self, found: list[Difference], made: Program) -> None:
        if not (made.main.raises or (made.verdict and made.verdict.is_error)):
            self._counts.update(_by_field(found).keys())


def _by_field(found: list[Difference]) -> dict[str, Difference]:
    """A container that grows differs in another item each time."""
    return {re.sub(r"\[[^]]*\]$", "[...]", each.field): each for each in found}


def check_branches(name: str, used: Collection[Program], lines: Sequence[str], may_leave: bool, alone: bool) -> None:
    """Before a program is made for what follows the branches at `lines`.

    The limits are far lower for a call that `may_leave` to run in parts. Which paths a rank has taken is its own
    affair, so they count only where it can leave `alone`.
    """
    limit = settings.recompile_limit()
    paths = {each.facts.get(BRANCHES) for each in used if not each.main.branch}
    most = max(_MOST_PATHS, limit)
    problem = ""
    if len(paths) >= most or len(lines) > max(_MOST_BRANCHES, most):
        problem = f"have led to {len(paths)} paths, and this call to {len(lines)} branches"
    elif may_leave and (alone or not paths) and lines.count(lines[-1]) > limit / 2:
        problem = f"come to this line {lines.count(lines[-1])} times in one call"
    elif may_leave and alone and len({each.facts.get(BRANCHES) for each in used}) > limit:
        problem = f"have needed over {limit:g} programs"
    if problem:
        raise Refusal(f"the branches on data in `{name}` {problem}. {_FIX}").at(lines[-1])
