"""When the device's work happens.

A kernel runs at once, whatever its stream. A collective ends as late as it may, so that a missing wait gives wrong
values. While a CUDA graph is captured, both are kept for its replay.
"""

import collections
import dataclasses
import itertools
import sys

import torch

from stand_in import runtime


@dataclasses.dataclass
class Graph:
    works: list = dataclasses.field(default_factory=list)
    drawn: int = 0  # how far a replay moves the generator's offset
    start: int = 0  # and from where

    def replay(self):
        self.start = generator().get_offset() - self.drawn  # PyTorch has already moved it
        for work in self.works:
            work()


graphs = collections.defaultdict(Graph)
capturing = []
_numbers = itertools.count()
_under_way = {}  # the stream and the end of each collective, by its number
_set_aside = {}  # those that were under way when a capture began
_behind = {}  # the collectives that each event waits for


def generator():
    return torch.cuda.default_generators[torch.cuda.current_device()]


def submit(work):
    if capturing:
        capturing[0].works.append(work)
    else:
        work()


def finish_later(stream, finish):
    _under_way[next(_numbers)] = stream, finish


def drain(stream):
    _finish(_on(stream))


def abandon():
    """Forgets the collectives that nobody waited for, or destroying their group would never end."""
    _under_way.clear()
    _complete_events()


def _on(stream):
    return {number for number, (its, _) in _under_way.items() if its == stream}


def _finish(numbers):
    for number in sorted(numbers & _under_way.keys()):
        submit(_under_way.pop(number)[1])
        _complete_events()


def _complete_events():
    for event in [event for event, awaited in _behind.items() if not awaited & {*_under_way, *_set_aside}]:
        del _behind[event]
        runtime.set_pending(event, False)


def _record(event, stream):
    _behind[event] = _on(stream)
    runtime.set_pending(event, bool(_behind[event]))


def _begin_capture(number):
    capturing.append(graphs[number])
    _set_aside.update(_under_way)
    _under_way.clear()


def _end_capture():
    """An error that cut the capture short is left to speak for itself."""
    capturing.clear()
    left = len(_under_way)
    _under_way.clear()
    _under_way.update(_set_aside)
    _set_aside.clear()
    _complete_events()
    assert not left or sys.exception(), "a collective was not waited for within the graph"


HANDLERS = {
    "record": _record,
    "wait": lambda event, _: _finish(_behind.get(event, set())),
    "sync_event": lambda event: _finish(_behind.get(event, set())),
    "sync_stream": drain,
    "sync_device": lambda: _finish(set(_under_way)),
    "begin_capture": _begin_capture,
    "end_capture": _end_capture,
    "replay": lambda number: graphs[number].replay(),
}
