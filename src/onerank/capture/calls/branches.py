"""Branches on data. A trace is given the answers so far, and ends at the first question that has none.

The program for the next segment is traced from the start again, and keeps only the ops after the last answer.
"""

from collections.abc import Sequence
from typing import Any

import torch

from onerank._torch import symbols as symbolic
from onerank._torch.overrides import Overrides
from onerank.capture.recorder import Recorder
from onerank.graph.ir import Formula, Symbol, Value, as_output, variables_of
from onerank.program.program import Branch, digest
from onerank.signature.code import user_line


class Unanswered(BaseException):
    """Ends a trace. The step's own `except Exception` must not catch it."""


class Branches:
    """With `within_ops`, even a question that a shape rule asks is a branch. Many rules can do without an answer."""

    def __init__(self, recorder: Recorder, answers: Sequence[int], within_ops: bool) -> None:
        self._recorder, self._answers, self._within_ops = recorder, list(answers), within_ops
        self.start, self.ops_hash = 0, ""  # the ops before the last answer: how many, and their hash
        self.branch: Branch | None = None
        self.outputs: list[Value | Formula] = []
        self.end: int | None = None
        self.rank_as_index = ""  # the line

    @property
    def are_all_used(self) -> bool:
        return not self._answers

    def install(self, overrides: Overrides) -> None:
        symbolic.override_guards(overrides, self._ask, self._note_index)

    def _note_index(self, number: torch.SymInt) -> None:
        if self._recorder.is_recording and self._recorder.symbols.is_rank(number):
            self.rank_as_index = self.rank_as_index or user_line()

    def _ask(self, number: Any) -> int | None:
        recorder = self._recorder
        if self.branch:  # a bare `except` or a `finally` block goes on
            raise Unanswered
        if not (recorder.is_recording or self._within_ops) or not recorder.symbols.is_named(number):
            return None
        if isinstance(number, torch.SymFloat):
            raise recorder.refuse(
                "Python needs the exact value of a float from data here, and a program for each would never end. "
                "Keep it in a tensor, or for text use an f-string."
            )
        ops_hash = digest([getattr(op.target, "kind", None) or str(op.target) for op in recorder.ops])
        if self._answers:
            self.start, self.ops_hash = len(recorder.ops), ops_hash
            return self._answers.pop(0)
        live = recorder.live_values()
        kept = {
            name: each for name, each in variables_of(recorder.ops).items() if each in live or isinstance(each, Symbol)
        }
        self.outputs, self.end = [recorder.symbols.formula(number), *map(as_output, kept.values())], len(recorder.ops)
        self.branch = Branch(user_line(), tuple(kept), ops_hash, has_two_sides=isinstance(number, torch.SymBool))
        raise Unanswered
