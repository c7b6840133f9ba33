"""The fast path's check: would a walk of this call give the facts that an earlier one gave?

It is generated code, which starts from the arguments. So it holds none of the earlier call's state, and serves new
objects like old ones. Any doubt sends the call back to the full walk.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

from onerank._torch.fingerprints import Fingerprint
from onerank.signature.call import Signature
from onerank.signature.check_source import CheckSource
from onerank.signature.check_writer import CheckWriter, Unreachable
from onerank.signature.object_graph import CodeObjects, ObjectGraph

Match = tuple[dict[str, Any], dict[str, Any]]  # the wanted objects and the varying numbers, by path


@dataclasses.dataclass(frozen=True)
class FastCheck:
    match: Callable[[tuple[Any, ...], dict[str, Any]], Match | None]  # takes `args` and `kwargs`
    references: list[weakref.ref[Any]]  # to the pinned objects

    @staticmethod
    def of(signature: Signature, varying: Collection[str], wanted: Sequence[str], pins_code: bool) -> "FastCheck":
        """`varying` has the paths of the numbers that may differ, and `wanted` those of the objects to give.

        If it `pins_code` it is faster, but no new function can stand for a global one.
        """
        graph = ObjectGraph(signature, varying)
        code = graph.code_objects() if pins_code else CodeObjects()
        is_unchanged = _CodeWatch(graph, code).is_unchanged if code.covered else None
        try:
            source = CheckWriter(graph, code, signature.pins_all).for_call(wanted, is_unchanged)
        except Unreachable:
            source = CheckWriter(graph, code, pins_all=True).for_call(wanted, is_unchanged)
        return FastCheck(source.function(), source.references)

    @property
    def is_stale(self) -> bool:
        return any(each() is None for each in self.references)


class _CodeWatch:
    """Most of what a walk meets is classes and functions, which hardly ever change."""

    def __init__(self, graph: ObjectGraph, code: CodeObjects) -> None:
        self._fingerprint = Fingerprint(code.covered.values())
        self._source: CheckSource = CheckWriter(graph, code, pins_all=False).for_code()

    @functools.cached_property
    def _check(self) -> Callable[..., Any]:
        return self._source.function()

    def is_unchanged(self) -> bool:
        return self._fingerprint.matches() or self._fingerprint.retake_if(lambda: self._check((), {}))
