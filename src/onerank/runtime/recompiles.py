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

    def count(self, name: str, found: list[Difference]) -> None:
        # A container that grows differs in another item each time.
        for field, each in {re.sub(r"\[[^]]*\]$", "[...]", each.field): each for each in found}.items():
            self._counts[field] += 1
            if self._counts[field] > settings.recompile_limit():
                raise Refusal(
                    f"`{name}` has needed {self._counts[field]} programs because `{each.field}` keeps changing "
                    f"({each}). Pass it as a tensor, leave `dynamic` at None, keep it out of the "
                    "step's reach, or raise ONERANK_RECOMPILE_LIMIT."
                )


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
