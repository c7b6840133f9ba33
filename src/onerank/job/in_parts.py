"""How a rank, or a peer, says that a call runs in parts."""

from __future__ import annotations

from onerank.program.program import Program, Verdict


class InParts(Exception):
    """Ends the search for a call's program."""

    def __init__(self, verdict: Verdict, program: Program | None = None) -> None:
        super().__init__(verdict.cause)
        self.verdict, self.program = verdict, program
        self.is_on_trial = False  # its trace raised, and peers are not told unless the real run comes to a collective
        self.is_plain = False  # so that not even its parts are compiled

    def anew(self) -> InParts:
        """Without a traceback, whose frames hold tensors."""
        return InParts(self.verdict, self.program)
