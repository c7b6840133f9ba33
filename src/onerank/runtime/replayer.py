"""Decides for each call of an entry point whether it runs plainly, is captured as CUDA graphs, or replays them."""

import atexit
import functools
import threading
import weakref
from collections.abc import Hashable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from onerank._torch import ambient, endings, flags
from onerank.job.channels import Channel
from onerank.program.program import Program
from onerank.report import log
from onerank.runtime.captured import CapturedCall
from onerank.runtime.debugging import LoadedCode
from onerank.runtime.graph_pool import GraphPool

_MOST_CAPTURES = 256  # equal blocks share a program, and each needs its own
_MOST_KEYS_SEEN = 4096

_in_use = threading.Lock()  # held by the one call that may use the graphs' memory
_communicating: weakref.WeakSet["Replayer"] = weakref.WeakSet()


class Replayer:
    """A call's key is all that its graphs would freeze. It runs plainly once, so that libraries set themselves up."""

    def __init__(
        self,
        program: Program,
        entry: str,
        code: LoadedCode,
        groups: Mapping[str, dist.ProcessGroup],
        device: torch.device,
        channels: list[Channel],
    ) -> None:
        self._name, self._entry, self._code, self._device, self._channels = program.name, entry, code, device, channels
        self._plans = plans = program.entries[entry].cuda_graphs
        in_place = {path for plan in plans for path in plan.in_place}
        self._in_place = [at for at, path in enumerate(program.entries[entry].inputs) if path in in_place]
        self._symbols = list({name for plan in plans for name in plan.symbols})
        self._groups = [groups[name] for plan in plans for name in plan.groups]
        self._may_capture = all("cuda:nccl" in dist.get_backend_config(each) for each in self._groups)
        self._seen: set[int] = set()  # the hashes of keys
        self.captured: dict[Hashable, CapturedCall] = {}

    def call(self, inputs: list[Any], values: Mapping[str, Any], others: list[Any]) -> list[Any]:
        """`others` are the entry point's arguments after its inputs."""
        run = functools.partial(self._code, *inputs, *others, entry=self._entry)
        is_watched = self._code.is_observed(self._entry) or ambient.has_dispatch_mode()
        if is_watched or torch.cuda.is_current_stream_capturing() or not _in_use.acquire(blocking=False):
            return run()
        try:
            key = self._key(inputs, values)
            if captured := self.captured.get(key) or self._new_capture(key):
                return self._run(key, captured, run)
        finally:
            _in_use.release()
        return run()

    def _key(self, inputs: list[Any], values: Mapping[str, Any]) -> Hashable:
        return (
            *(inputs[at].data_ptr() for at in self._in_place),
            *(values[name] for name in self._symbols),
            *(each.may_bucket for each in self._channels),
            *flags.kernel_flag_values(),
        )

    def _new_capture(self, key: Hashable) -> CapturedCall | None:
        if not self._may_capture:
            return None
        if hash(key) not in self._seen:
            if len(self._seen) == _MOST_KEYS_SEEN:
                self._seen.clear()
            self._seen.add(hash(key))
            return None
        if len(self.captured) == _MOST_CAPTURES:
            self._stop_capturing(f"it has been captured for {_MOST_CAPTURES} sets of sizes and addresses")
            return None
        if self._groups:
            _communicating.add(self)
        # The plain call has left its memory in the allocator's cache, which cannot be emptied during a capture.
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()
        try:
            return CapturedCall(GraphPool.of(self._device), self._code.function)
        except RuntimeError as error:
            self._stop_capturing(f"PyTorch cannot capture here ({error})")
            return None

    def _run(self, key: Hashable, captured: CapturedCall, run: Any) -> list[Any]:
        captured.pool.take_turn()
        outputs = run(replaced={plan.function: functools.partial(captured.run, plan) for plan in self._plans})
        if captured.error:
            self._stop_capturing(f"its capture failed ({captured.error})")
        else:
            self.captured[key] = captured
        return outputs

    def _stop_capturing(self, reason: str) -> None:
        self._may_capture = False
        log.warning("`%s` gets no more CUDA graphs, since %s. Calls that have none run plainly.", self._name, reason)


@atexit.register
@endings.before_a_group_ends
def _free_communicating_graphs(_: dist.ProcessGroup | None = None) -> None:
    """NCCL would wait for ever to destroy a communicator that a graph still uses."""
    for replayer in list(_communicating):
        replayer.captured.clear()
