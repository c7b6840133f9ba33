"""NCCL's back ends, and what PyTorch's flight recorder knows of their collectives."""

import dataclasses
import datetime
import json
import os
import struct
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d
from torch.distributed import distributed_c10d as c10d

_native: Any = _distributed_c10d
_GPU = torch.device("cuda")
_RECORDS_BY_HOOK = hasattr(_native, "ProcessGroupNCCL2")  # the back end that "nccl" names on newer releases


def backends() -> dict[str, Any]:
    """By the name of their group."""
    names = dict(c10d._world.pg_names)  # another thread may be making a group
    found = {name: group._get_backend(_GPU) for group, name in names.items() if _has_nccl(group)}
    return {name: each for name, each in found.items() if _is_watched(each)}


def _has_nccl(group: dist.ProcessGroup) -> bool:
    return "cuda:nccl" in c10d._world.pg_backend_config.get(group, "")


def _is_watched(backend: Any) -> bool:
    return isinstance(backend, _native.ProcessGroupNCCL) and not getattr(backend.options, "enable_reconfigure", False)


def _setting(*names: str, usual: str) -> str:
    return next(filter(None, map(os.environ.get, names)), usual).lower()


def is_recorded() -> bool:
    """Whether the flight recorder is on, for any back end."""
    return int(_setting("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE", usual="1")) > 0


def has_usual_watchdog() -> bool:
    """Whether collectives are recorded, and one that times out ends the process."""
    return (
        _setting("TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING", usual="3") in ("1", "3")
        and _setting("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT", usual="0") in ("0", "n", "no", "f", "false")
        and is_recorded()
    )


def progress() -> Any:
    """It changes whenever a collective starts or ends."""
    return _record(with_entries=False)["pg_status"]


@dataclasses.dataclass(frozen=True)
class Unfinished:
    group: str
    name: str
    timeout: datetime.timedelta  # as it was when it started, where the record has that
    number: int  # a collective's is the same on every member
    peer: int | None = None

    @property
    def is_message(self) -> bool:
        return self.name.startswith(("send", "recv"))


def unfinished() -> list[Unfinished]:
    """This reads the whole record, which takes milliseconds."""
    record, found = _record(with_entries=True), []
    timeouts = {group: each.options._timeout for group, each in backends().items()}
    batches, overtaken = set(), set()
    for each in reversed(record.get("entries", ())):
        group, name = each["process_group"][0], each["profiling_name"].partition(":")[2]
        if name == "coalesced":
            batches.add((group, each["p2p_seq_id"]))
        if each["is_p2p"]:  # a batch's members are never retired
            is_under_way = (group, each["p2p_seq_id"]) not in batches
        else:  # nor is one that raised as it started
            status = record["pg_status"].get(str(each["pg_id"]), {})
            is_busy = status.get("last_completed_collective") != status.get("last_enqueued_collective")
            is_under_way = is_busy and group not in overtaken
            overtaken.update([group] if each["retired"] else [])
        has_own_timeout = each["profiling_name"] == "nccl2:barrier"  # which is not recorded
        if is_under_way and not each["retired"] and not has_own_timeout and group in timeouts:
            timeout = timeouts[group] if _RECORDS_BY_HOOK else datetime.timedelta(milliseconds=each["timeout_ms"])
            found.append(Unfinished(group, name, timeout, each["collective_seq_id"]))
    return found[::-1]


def _record(with_entries: bool) -> Any:
    if _RECORDS_BY_HOOK:
        return json.loads(_native._dump_fr_trace_json(with_entries, False, "nccl2"))
    return json.loads(_native._dump_nccl_trace_json(with_entries, False))


def ask_for_dump() -> None:
    """Of the flight recorder, as PyTorch's watchdog does at a timeout. Another thread may take a second to write it."""
    if _RECORDS_BY_HOOK:
        _native._dump_fr_trace_file(dist.get_rank(), backend="nccl2")
    else:
        store: Any = c10d._get_default_store()
        store._underlying_non_prefix_store.set("exception_dump", struct.pack("i", dist.get_rank()))
