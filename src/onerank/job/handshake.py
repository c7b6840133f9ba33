"""Before a program first runs, the members of each of its groups show that they are ready and that they agree.

It goes through the Store, so that no rank sits in a collective while another compiles. The first time that a set of
ranks communicates, all must come. Later a member may hold its program already, and then never looks at the Store.

An absent member may be waiting for what the program does before its first collective with it, such as a send. The
program then starts, and the rest of the handshake comes before that collective.
"""

import contextlib
import functools
from collections.abc import Iterator

from onerank.errors import Refusal
from onerank.job.agreement import Agreement
from onerank.job.attendance import Attendance
from onerank.job.channels import Channel
from onerank.job.connection import LostStore
from onerank.job.in_parts import InParts
from onerank.job.job import Heartbeat
from onerank.job.rendezvous import Rendezvous

_LAST_CHANCE = 3.0  # seconds, before an earlier failure of this call is taken to be why a member is absent
_GRACE = 5.0  # for members to come with a schedule that these ranks have never run
_FOR_A_LONE_MISS = 1.0


def shake_hands(
    rendezvous: Rendezvous, channels: list[Channel], is_for_all_ranks: bool, agreement: Agreement | None = None
) -> None:
    """Returns once this rank may run. Raises `InParts` if a member has chosen that, by the `agreement`."""
    patience = 0.0
    if agreement:  # a member may be about to leave, and most likely if it is new to the step or unlike this rank
        patience = _FOR_A_LONE_MISS if agreement.communicates and is_for_all_ranks else _GRACE
    handshake = _Handshake(rendezvous, agreement, patience)
    later = [each for each in channels if each.history.settle and each.is_late]
    handshake.run([each for each in channels if each not in later], may_put_off=True)
    for channel in later:
        channel.handshake = functools.partial(handshake.within_program, channel, None)


class _Handshake:
    def __init__(self, rendezvous: Rendezvous, agreement: Agreement | None, patience: float) -> None:
        """Absent members get `patience` seconds to choose parts, even for a schedule that these ranks have run."""
        self._rendezvous, self._job, self._agreement, self._patience = rendezvous, rendezvous.job, agreement, patience

    def run(self, channels: list[Channel], may_put_off: bool) -> None:
        for channel in channels:
            if channel.history.settle:
                channel.history.settle()
        posted: list[Attendance] = []
        self._rendezvous.arrive()
        with self._leaving(posted):
            self._follow(channels, is_overdue=False)
            for place, channel in enumerate(channels):
                (
                    each := Attendance(self._rendezvous, channel, place, self._patience if channel.is_known else _GRACE)
                ).post()
                posted.append(each)
            self._rendezvous.leave()
            for each in self._wait(posted, may_put_off):
                posted.remove(each)
                finish = functools.partial(self.within_program, each.channel, each)
                each.channel.handshake = each.channel.history.settle = finish

    def within_program(self, channel: Channel, posted: Attendance | None) -> None:
        """After a failure the program starts afresh here, since it stays bound."""
        channel.handshake = functools.partial(self.within_program, channel, None)
        try:
            if posted:
                channel.history.settle = None
                with self._leaving([posted]):
                    self._wait([posted], may_put_off=False)
            else:
                self.run([channel], may_put_off=False)
        except InParts as found:
            why = "this rank has gone on into a program, after it had waited for that one in vain"
            raise Refusal(f"{found} It is too late to run in parts, since {why}.") from None
        channel.handshake = None

    def _wait(self, posted: list[Attendance], may_put_off: bool) -> list[Attendance]:
        """Returns those that are put off."""
        rendezvous, job, heartbeat = self._rendezvous, self._job, Heartbeat(self._job.keys)
        for _ in job.polls():
            silence = heartbeat.silence()
            is_quiet = not rendezvous.busy_ranks() or silence > job.patience
            self._follow([each.channel for each in posted], is_overdue=is_quiet and silence >= _GRACE)
            # They settle one mesh dimension after another, so no rank runs while a member's member may still leave.
            for at, each in enumerate(posted):
                each.poll(is_next=all(earlier.is_settled for earlier in posted[:at]))
            # Waiting for the others' verdicts too lets a mismatch stop even the ranks whose own groups agree.
            left = [each for each in posted if not each.is_settled]
            rendezvous.raise_any_failure(is_waiting=bool(left))
            if is_quiet and (not left or (may_put_off and self._holds_up_peers(posted, left, silence))):
                return left
            for each in left if is_quiet else ():
                if silence > _LAST_CHANCE:
                    rendezvous.raise_earlier_failure()
                each.look_into_absence(silence, is_next=each is left[0])
        raise AssertionError("polls never run out")

    def _holds_up_peers(self, posted: list[Attendance], left: list[Attendance], silence: float) -> bool:
        if not all(each.is_first for each in left):
            return False
        earlier = (each.channel.history for each in posted[: posted.index(left[0])])
        is_awaited = silence > _LAST_CHANCE and any(
            self._job.position_of_peers(each) > each.position for each in earlier
        )
        return is_awaited or left[0].may_be_put_off(silence)

    def _follow(self, channels: list[Channel], is_overdue: bool) -> None:
        if self._agreement:
            self._agreement.follow(channels, is_overdue)

    @contextlib.contextmanager
    def _leaving(self, posted: list[Attendance]) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._rendezvous.announce(error)
            with contextlib.suppress(LostStore):
                for each in posted:
                    each.withdraw(is_error=not isinstance(error, InParts))
            raise
        finally:
            with contextlib.suppress(LostStore):
                for each in posted:
                    each.leave()
