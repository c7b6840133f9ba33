"""Whether the calls of one step may run in parts, and how often it is worth trying them whole again."""

import contextlib
from collections.abc import Iterator
from typing import NoReturn

from onerank._torch.communication import BeforeFirstCollective
from onerank.errors import Refusal
from onerank.job.agreement import Agreement
from onerank.job.in_parts import InParts
from onerank.job.job import Job
from onerank.job.rendezvous import Rendezvous
from onerank.program.program import Verdict
from onerank.runtime.binding import Binding

_MOST_TRACES = 3  # for calls in a row that all end in parts
_CHECKED = 16  # calls in a row. From then on, so many share one check.


class Fallback:
    """A step that runs in parts may change any state, and so miss on each call."""

    def __init__(self, name: str, label: str) -> None:
        self._name, self._label = name, label
        self.agreement: Agreement | None = None
        self._has_run_whole = False
        self._faults: set[Verdict] = set()  # errors of tracing that a real run did not have
        self.reset()

    def reset(self) -> None:
        self.last: InParts | None = None
        self.calls = self._misses = 0  # since the last call that ran whole

    def join(self, job: Job | None) -> None:
        self.agreement = Agreement(job, self._label) if job else None

    @property
    def communicates(self) -> bool:
        """Whether the step has run a program with collectives."""
        return self.agreement is not None and self.agreement.communicates

    def without_a_check(self) -> InParts | None:
        """A checkpoint's second run must go as its first did, so a step that has ever run whole is always checked."""
        if self._has_run_whole or self.calls < _CHECKED or self.calls % _CHECKED == 0:
            return None
        self.calls += 1
        return self.last

    def on_miss(self) -> None:
        """Raises `InParts` unless the call is worth a trace. Those come ever more rarely."""
        if self.last and self._misses >= _MOST_TRACES and (self.calls < _CHECKED or self.calls.bit_count() > 1):
            raise self.last.anew()
        self._misses += 1

    def admit(self, binding: Binding) -> None:
        """Raises `InParts` unless the program may run."""
        if binding.program.verdict:
            raise InParts(binding.program.verdict, binding.program)
        if self.agreement:
            self.agreement.enter(binding.channels)

    def ran_whole(self) -> None:
        self._has_run_whole, self.last, self.calls, self._misses = True, None, 0, 0

    def leave(self, found: InParts, obstacle: str) -> None:
        """Returns once the call may run in parts. `obstacle` is what it has done that cannot be undone."""
        if obstacle:
            self._refuse(found, f"the call has {obstacle} before its branch on data")
        agreement, verdict = self.agreement, found.verdict
        if agreement and verdict.is_error and verdict not in self._faults and agreement.allows_trial():
            found.is_on_trial = found.is_plain = True
        elif agreement and not agreement.has_left:
            self._leave_programs(found, is_plain=False)
            found.is_plain = agreement.left_plainly
        self.last, self.calls = found.anew(), self.calls + 1

    @contextlib.contextmanager
    def trial(self, found: InParts) -> Iterator[None]:
        """For the real run of a call whose trace has raised.

        A bad batch is the likely cause. Peers then wait for this rank's next call, as they would in eager.
        """
        if not found.is_on_trial:
            yield
            return
        with BeforeFirstCollective(lambda: self._leave_programs(found, is_plain=True)):
            yield
        self._faults.add(found.verdict)

    def _leave_programs(self, found: InParts, is_plain: bool) -> None:
        if self.agreement and not self.agreement.leave(found.verdict, is_plain):
            self._refuse(found, "ranks that this one communicates with have gone on into a program")

    def _refuse(self, found: InParts, why: str) -> NoReturn:
        error = Refusal(f"{found} It is too late to run `{self._name}` in parts, since {why}.")
        if self.agreement:
            Rendezvous(self.agreement.job, self._label).announce(error)
        raise error
