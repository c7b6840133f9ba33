"""Gives each request to the Store a deadline. A TCPStore whose host is frozen would never return."""

import dataclasses
import functools
import queue
import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from onerank._torch.meshes import address_of
from onerank.errors import Error

_SLICE = 0.25  # seconds. A wait counts these, since the clock would also count the time that this process was stopped.


class LostStore(Error):
    """The job's Store is dead or frozen, or its process group has ended."""


@dataclasses.dataclass
class _Question:
    ask: Callable[[], Any] | None
    is_answered: threading.Event = dataclasses.field(default_factory=threading.Event)
    answer: Any = None
    error: Exception | None = None


class StoreConnection:
    """Has a Store's methods, and calls them in a thread of its own."""

    def __init__(self, store: dist.Store, deadline: Callable[[], float]) -> None:
        self._store: dist.Store | None = store
        self._deadline, self._address = deadline, address_of(store)
        self._questions: queue.SimpleQueue[_Question | None] = queue.SimpleQueue()
        self._answers, self._problem = 0, ""
        self._thread = threading.Thread(target=self._serve, name="onerank-store", daemon=True)
        self._thread.start()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._request, method)

    def close(self) -> None:
        """Lets go of the Store, whoever still holds this."""
        self._store = None
        self._questions.put(None)
        self._thread.join(0 if self._problem else 1)

    def _request(self, method: str, *args: Any) -> Any:
        self._check()
        self._questions.put(question := _Question(functools.partial(getattr(self._store, method), *args)))
        answers, silence = self._answers, 0.0
        while not question.is_answered.wait(_SLICE):
            answers, silence = self._answers, (silence + _SLICE) * (answers == self._answers)
            if silence >= self._deadline():
                self._problem = f"has not answered for {silence:g} s (ONERANK_PEER_TIMEOUT), so its host is frozen"
            self._check()
        if isinstance(question.error, dist.DistError):
            self._check()
        if question.error:
            raise question.error
        return question.answer

    def _check(self) -> None:
        if self._problem:
            raise LostStore(
                f"The job's Store{self._address} {self._problem}. Unless the script has made the Store itself, that is "
                "rank 0, or its agent under torchrun."
            )
        if self._store is None:
            raise LostStore("The process group has ended.")

    def _serve(self) -> None:
        while question := self._questions.get():
            try:
                question.answer, self._problem = question.ask and question.ask(), ""  # a frozen host may thaw
            except Exception as error:
                question.error = error
                if isinstance(error, dist.DistError):
                    self._problem = f"no longer answers ({str(error).splitlines()[0]}), so its host has ended"
            question.ask, self._answers = None, self._answers + 1
            question.is_answered.set()
