"""NCCL's values. The ranks of a job exchange files, in the folder that STAND_IN_EXCHANGE names if it is set."""

import collections
import ctypes
import os
import struct
import time
from pathlib import Path

import torch

from stand_in import FOLDER, publish, runtime, streams

_REDUCTIONS = [torch.sum, torch.prod, torch.amax, torch.amin, torch.mean]
_PATIENCE_SECONDS = 180
_rounds = collections.Counter()  # by group, and by sender and receiver within it


def _paths(channel, what, size, senders, is_receive=False):
    _rounds[channel, is_receive] += 1
    folder = Path(os.environ.get("STAND_IN_EXCHANGE", FOLDER))
    return [folder / f"{channel}.{_rounds[channel, is_receive]}.{what}.{size}.{each}" for each in senders]


def _collect(paths):
    end = time.monotonic() + _PATIENCE_SECONDS
    while missing := [path.name for path in paths if not path.exists()]:
        assert time.monotonic() < end, f"a member never sent {missing[0]}"
        time.sleep(0.002)
    return [path.read_bytes() for path in paths]


def _split(parent, color, key, made):
    group, rank, size = (ctypes.c_long * 3).from_address(parent)
    paths = _paths(group, "split", 0, range(size))
    publish(paths[rank], struct.pack("ll", color, key))
    wishes = [struct.unpack("ll", each) for each in _collect(paths)]
    members = sorted((its_key, at) for at, (its_color, its_key) in enumerate(wishes) if its_color == color)
    if made:
        fields = hash((group, _rounds[group, False], color)), members.index((key, rank)), len(members)
        (ctypes.c_long * 3).from_address(made)[:] = fields


class _Transfer:
    """One call. A graph's replays start and finish it again."""

    def __init__(self, call):
        self.call, self.paths, self.sent = call, [], b""

    def start(self):
        call = self.call
        if call.kind in ("send", "receive"):
            is_receive = call.kind == "receive"
            sender, receiver = (call.option, call.rank) if is_receive else (call.rank, call.option)
            self.paths = _paths(f"{call.group}.{sender}.{receiver}", "message", call.nbytes, [sender], is_receive)
        else:
            self.paths = _paths(call.group, call.kind, call.nbytes, range(call.size))
        if call.source:
            self.sent = ctypes.string_at(call.source, call.nbytes)
            publish(self.paths[0 if call.kind == "send" else call.rank], self.sent)

    def finish(self):
        call = self.call
        parts = torch.stack([torch.frombuffer(bytearray(each), dtype=call.dtype) for each in _collect(self.paths)])
        is_intact = not call.source or ctypes.string_at(call.source, call.nbytes) == self.sent
        assert is_intact, f"the input of {call.kind} changed while it was under way"
        parts = parts.view(call.size, call.size, -1)[:, call.rank] if call.scatters else parts
        if "reduce" in call.kind:
            parts = _REDUCTIONS[call.option](parts, 0).to(call.dtype)
        found = (parts[call.option] if call.kind == "broadcast" else parts).contiguous()
        if call.target:
            ctypes.memmove(call.target, found.data_ptr(), found.nbytes)


def _collective(*words):
    call = runtime.Collective(*words)
    if call.nbytes:
        streams.submit((transfer := _Transfer(call)).start)
        streams.finish_later(call.stream, transfer.finish)
    if not runtime.LIBRARY.stand_in_in_group():
        _end_group()


def _end_group():
    """A plain copy, of which nobody is told, may be next on the caller's stream."""
    streams.drain(runtime.current_stream())


HANDLERS = {"collective": _collective, "group_end": _end_group, "split": _split}
