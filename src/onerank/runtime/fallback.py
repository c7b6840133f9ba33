"""Whether the calls of one step may run in parts, and how often it is worth trying them whole again."""

from onerank.errors import Refusal
from onerank.job.agreement import Agreement
from onerank.job.in_parts import InParts
from onerank.job.job import Job
from onerank.job.rendezvous import Rendezvous
from onerank.job.store import explaining_lost_store
from onerank.runtime.binding import Binding

_MOST_TRACES = 3  # for calls in a row that all end in parts
_CHECKED = 16  # calls in a row. From then on, so many share one check.


class Fallback:
    """A step that runs in parts may change any state, and so miss on each call."""

    def __init__(self, name: str, label: str) -> None:
        self._name, self._label = name, label
        self.agreement: Agreement | None = None
        self._has_run_whole = False
        self.reset()

    def reset(self) -> None:
        self.last: InParts | None = None
        self.calls = self._misses = 0  # since the last call that ran whole

    def join(self, job: Job | None) -> None:
        if job is not (self.agreement and self.agreement.job):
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
        self._has_run_whole = True
        self.reset()

    def leave(self, found: InParts, obstacle: str) -> None:
        """Returns once the call may run in parts. `obstacle` is what it has done that cannot be undone."""
        with explaining_lost_store():
            if obstacle:
                why = f"the call has {obstacle} before its branch on data"
            elif self.agreement is None or self.agreement.leave(found.verdict):
                self.last, self.calls = found, self.calls + 1
                return
            else:
                why = "ranks that this one communicates with have gone on into a program"
        error = Refusal(f"{found} It is too late to run `{self._name}` in parts, since {why}.")
        if self.agreement:
            Rendezvous(self.agreement.job, self._label).announce(error)
        raise error
