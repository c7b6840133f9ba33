"""What a trace is asked for, and the choices that may differ between attempts at it."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

from onerank.capture.symbols import ShortShards
from onerank.program.program import Derivative
from onerank.signature.arguments import Arguments


@dataclasses.dataclass(frozen=True)
class Request:
    fn: Callable[..., Any]
    arguments: Arguments
    symbolic: Collection[str]  # numbers to take as inputs, beyond those that always are
    rank: int  # to trace as, which need not be this process's
    answers: tuple[int, ...] = ()  # to its branches on data so far
    unread: Collection[str] = ()  # containers that have changed between calls, and may not matter
    derivatives: tuple[Derivative, ...] = ()  # to give in the place of its result
    fullgraph: bool = True  # otherwise a refusal or an error is cheap, since the call can run in parts
    is_part: bool = False  # of a call that does
    fuses: bool = False  # so that its kernels need not be eager's
    must_communicate: bool = False  # as far as eager does before the step raises, so the program then raises too


@dataclasses.dataclass(frozen=True)
class Attempt:
    symbolic: frozenset[str]
    concrete: frozenset[Any] = frozenset()  # numbers that stay plain values: by type, source, or site of their text
    unread: frozenset[str] = frozenset()  # containers that are taken to be only written
    wrong_guesses: int = 0
    may_guess_in_backward: bool = True
    may_guess: bool = True  # at counters and such containers
    branches_within_ops: bool = False
    keeps_saved_tensor_hooks: bool = False
    has_python_control_flow: bool = False  # for `torch.cond` and `while_loop`
    keeps_errors: bool = False  # whatever the step raises is its result
    unshared: frozenset[str] = frozenset()  # the kinds of block that are traced call by call
    expects_plain_zeros: bool = True  # as Adam's first state for a parameter of a subclass
    shares_blocks: bool = True
    short_shards: ShortShards = ShortShards.SHARED
    no_backward: str = ""  # why its caller's backward pass cannot be traced


class TryAgain(BaseException):
    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
