"""Traces a step, as often as it takes to settle which numbers are symbols and which containers are only written."""

import contextlib
import dataclasses
import traceback
import types
from typing import Any

from onerank._torch import explaining_moved_names
from onerank._torch import symbols as symbolic
from onerank.capture.attempts import Attempt, Request, TryAgain
from onerank.capture.python.effects import StateChange
from onerank.capture.real_errors import RealErrors
from onerank.capture.session import Session, Trace
from onerank.errors import Error, Refusal, error_like, kind_of
from onerank.program.program import Guards
from onerank.program.sources import SourceFile
from onerank.report import log
from onerank.signature.code import definition_line, quoted_line, user_line_of, was_raised_on_purpose


class Stopped(Exception):
    """No attempt came to the step's end. `assumed` tells other calls that would fare alike."""

    def __init__(self, error: Error, has_communicated: bool, assumed: Guards, values: dict[str, Any]) -> None:
        self.error, self.has_communicated, self.assumed, self.values = error, has_communicated, assumed, values


def trace(request: Request) -> Trace:
    """Code that cannot take a symbol is traced again with plain numbers, which costs programs but is never wrong."""
    attempts = [Attempt(frozenset(request.symbolic), unread=frozenset(request.unread))]
    failures: list[tuple[Exception, Attempt, Session]] = []  # the first and the last
    for attempt in attempts:  # which grows meanwhile
        session = Session(request, attempt)
        try:
            with explaining_moved_names():
                return session.run()
        except TryAgain as again:
            attempts.insert(attempts.index(attempt) + 1, again.attempt)
        except Exception as error:
            if error is session.interruption:
                raise
            attempts += [
                each for each in _fallbacks(attempt, session, error, request.fullgraph) if each not in attempts
            ]
            if attempt.keeps_errors and not session.has_branched:  # no program can raise it, so it stays an error
                continue
            failures[1:] = [(error, attempt, session)]
            if attempt is attempts[-1] and request.must_communicate and not attempt.keeps_errors:
                attempts += _keeping_the_error(request, failures)
        finally:
            for reason in session.blocks.reasons:
                log.debug(reason)
    cause, attempt, session = failures[-1]
    explained = _explained(cause, attempt, request)
    explained.__cause__ = None if explained is cause or isinstance(cause, StateChange) else cause
    # The first attempt has the most symbols, so its conditions serve the most calls.
    assumed, values = (failures[0][2] if isinstance(explained, Refusal) else session).assumed()
    files = map(SourceFile, dict.fromkeys(session.reads.users_code.values()))  # a fix may come anywhere in them
    assumed = dataclasses.replace(assumed, reads=tuple(dict.fromkeys((*assumed.reads, *files))))
    raise Stopped(explained, session.has_communicated, assumed, values)


def _fallbacks(attempt: Attempt, session: Session, error: Exception, fullgraph: bool) -> list[Attempt]:
    if isinstance(error, symbolic.NEEDS_DATA) and not attempt.branches_within_ops:
        return [dataclasses.replace(attempt, branches_within_ops=True)]
    if attempt.unread:
        return [dataclasses.replace(attempt, unread=frozenset(), may_guess=False)]
    if isinstance(error, Error):
        sizes = attempt.symbolic & session.sizes  # of its own accord, a symbolic size must not turn into a refusal
        return [dataclasses.replace(attempt, symbolic=attempt.symbolic - sizes)] if sizes else []
    kinds = attempt.concrete | session.symbolic_kinds()
    choices = [frozenset(each) for each in ({float}, {int}, {float, int}) if each <= kinds]
    last = (
        [dataclasses.replace(attempt, concrete=frozenset(kinds), keeps_errors=True)]
        if session.has_branched and fullgraph
        else []
    )
    return [] if attempt.keeps_errors else [*(dataclasses.replace(attempt, concrete=each) for each in choices), *last]


def _keeping_the_error(request: Request, failures: list[tuple[Exception, Attempt, Session]]) -> list[Attempt]:
    """For a step that raises after it has communicated. The first attempt's program would serve the most calls."""
    (first, general, _), (last, attempt, session) = failures[0], failures[-1]
    if isinstance(last, Error) or not (session.has_communicated and last.__traceback__):
        return []
    if not was_raised_on_purpose(last):
        return [dataclasses.replace(attempt, keeps_errors=True)] if _is_eagers_too(request, attempt) else []
    is_same = type(first) is type(last) and user_line_of(first) == user_line_of(last)
    return [dataclasses.replace(general if is_same else attempt, keeps_errors=True)]


def _is_eagers_too(request: Request, attempt: Attempt) -> bool:
    """Trace again, to find the function that raises. The mode would be in the way of a trace that is to be kept."""
    with RealErrors() as watcher:
        try:
            Session(request, attempt).run()
        except Exception as error:
            return error is watcher.confirmed
    return False


def _explained(error: Exception, attempt: Attempt, request: Request) -> Error:
    line = user_line_of(error) or definition_line(request.fn)
    if isinstance(error, StateChange):
        return Refusal(str(error)).at(_line_of(error, request, attempt))
    if isinstance(error, Refusal):
        return error.at(line)
    if isinstance(error, Error):
        return error
    if isinstance(error, (*symbolic.NEEDS_DATA, symbolic.NO_SHAPE_RULE)):
        name = getattr(error, "func", "an operator")
        return Refusal(f"{name} needs its tensors' values to give a result's shape. Call it outside the step.").at(line)
    message = str(error) or traceback.format_exception_only(error)[-1].strip()
    return error_like(kind_of(error), f"{line}: {type(error).__name__}: {message}")


def _line_of(change: StateChange, request: Request, attempt: Attempt) -> str:
    """Trace again, looking after every line of the user's code for the change."""
    session = Session(request, attempt)
    culprit = previous = definition_line(request.fn)
    had_happened = False

    def on_line(frame: types.FrameType) -> None:
        nonlocal culprit, previous, had_happened
        has_happened = change.has_happened(session.effects)
        if has_happened and not had_happened:
            culprit = previous
        previous, had_happened = quoted_line(frame), has_happened

    session.reads.on_line = on_line
    with contextlib.suppress(Error):
        session.run()
    return culprit
