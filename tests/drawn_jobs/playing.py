"""One rank's part in a drawn job, plain or compiled."""

import contextlib
import dataclasses
import datetime
import functools
import gc
import os
import random
import signal
import threading
import time
import traceback
import weakref
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

import onerank
from drawn_jobs.kinds import KINDS, MOST_ROWS, WIDTH
from drawn_jobs.plans import SHORT_TIMEOUT, Life, Plan, Turn
from onerank.capture import trace


@dataclasses.dataclass
class Record:
    """What a rank saw."""

    seen: list = dataclasses.field(default_factory=list)  # results, and the kinds of the errors that it caught
    seen_before_loss: int | None = None
    stopped_by: str = ""  # the traceback of an error that it did not catch
    leftovers: list[str] = dataclasses.field(default_factory=list)


def play(plan: Plan, rank: int, is_compiled: bool, agents_port: int, own_port: int, folder: Path) -> Record:
    record, agent = Record(), dist.TCPStore("127.0.0.1", agents_port)
    for number, life in enumerate(plan.lives):
        os.environ["ONERANK_CACHE_DIR"] = str(folder / (f"{number}-{rank}" if rank in life.cold else "shared"))
        os.environ["ONERANK_PEER_TIMEOUT"] = str(life.timeout)
        timeout = distributed_c10d.default_pg_timeout = datetime.timedelta(seconds=life.timeout)
        _join(plan, rank, dist.PrefixStore(f"meeting {number}", agent), agents_port, own_port, timeout)
        try:
            _live(plan, life, rank, is_compiled, record)
        except Exception:
            record.stopped_by = traceback.format_exc()
        groups = weakref.WeakKeyDictionary(distributed_c10d._world.pg_names)
        dist.destroy_process_group()
        record.leftovers += [each.name for each in threading.enumerate() if each.name.startswith("onerank")]
        gc.collect()  # for the models of plain PyTorch
        record.leftovers += [f"group {name}" for name in groups.values()]
        if record.stopped_by:
            break
    return record


def _join(
    plan: Plan, rank: int, meetings: dist.Store, agents_port: int, own_port: int, timeout: datetime.timedelta
) -> None:
    def connect(is_host):
        port = agents_port if plan.keeps_store else own_port
        return dist.TCPStore("127.0.0.1", port, None, is_host, timeout, wait_for_workers=False, multi_tenant=True)

    _meet(meetings, "has left", rank, plan.size)
    if rank == 0:
        store = connect(is_host=not plan.keeps_store)
        for key in store.list_keys():  # gloo would dial the addresses of an earlier life. Our keys stay.
            if "onerank" not in key and "meeting" not in key:
                store.delete_key(key)
    _meet(meetings, "may join", rank, plan.size)
    store = connect(is_host=False) if rank else store
    dist.init_process_group("gloo", store=store, rank=rank, world_size=plan.size, timeout=timeout)


def _meet(store: dist.Store, name: str, rank: int, size: int) -> None:
    store.set(f"{name}/{rank}", "")
    store.wait([f"{name}/{each}" for each in range(size)])


def _live(plan: Plan, life: Life, rank: int, is_compiled: bool, record: Record) -> None:
    def compile(fn):
        return onerank.compile(fn, backend="eager", fullgraph=plan.fullgraph) if is_compiled else fn

    kind = KINDS[plan.kind]
    torch.manual_seed(plan.seed), random.seed(plan.seed)
    take_turn, aside = kind.build(compile), compile(lambda x, length: x.view(length) * 2)
    for at, turn in enumerate(each[rank] for each in life.turns):
        if life.loss and life.loss[0] == at:
            dist.barrier()
            record.seen_before_loss = len(record.seen)
            time.sleep(0.3)  # until every rank has left the barrier
        if turn.is_lost:
            os.kill(os.getpid(), signal.Signals[turn.is_lost])
        time.sleep(turn.lag)
        if turn.aside:
            record.seen.append(_caught(aside, torch.ones(4), 4 if turn.aside == "runs" else 7))
        if not turn.skips:
            generator = torch.Generator().manual_seed(hash((plan.seed, at, rank)))
            with _slowly() if turn.compiles_slowly else contextlib.nullcontext():
                found = take_turn(functools.partial(_run, turn, kind.is_never_retried, generator, record))
            record.seen.append(found if isinstance(found, str) else found.tolist())
    if kind.communicates or not life.loss:
        dist.barrier()


def _run(turn: Turn, is_never_retried: bool, generator: torch.Generator, record: Record, step):
    def batch(rows, width):
        return torch.randn(rows, width, generator=generator).to(getattr(torch, turn.dtype))

    if turn.bad_batch:
        shape = (MOST_ROWS + turn.rows, WIDTH) if turn.bad_batch == "long" else (turn.rows, WIDTH + 1)
        error = _caught(step, batch(*shape))
        if is_never_retried:
            return error
        record.seen.append(error)
    return step(batch(turn.rows, WIDTH))


def _caught(step, *args):
    """Only a bad batch's own error."""
    try:
        return step(*args).tolist()
    except ValueError:
        return "ValueError"
    except RuntimeError as error:
        if not any(each in str(error) for each in ("shape", "reduction dim")) or "too late" in str(error):
            raise
        return "RuntimeError"


def _slowly():
    delays, stock = [SHORT_TIMEOUT + 2], trace.trace
    return mock.patch.object(
        trace, "trace", lambda request: time.sleep(delays.pop() if delays else 0) or stock(request)
    )


def usage() -> dict[str, int]:
    """Of this process."""
    gc.collect()
    megabytes = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20
    return {"files": len(os.listdir("/proc/self/fd")), "threads": len(os.listdir("/proc/self/task")), "MiB": megabytes}
