"""A cold start of many ranks on one real TCPStore on loopback: `store_load.py RANKS`.

Each rank is a thread that runs onerank's own protocol. One compiles, 8 share each cache, and all shake hands on one
group. The last rank comes only when all the others have waited for it for a while.
"""

import collections
import concurrent.futures
import json
import logging
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import onerank
from onerank.artifact import toolchain
from onerank.artifact.cache import Cache, file_name
from onerank.job.channels import Channel
from onerank.job.claims import Claims, Survey
from onerank.job.handshake import shake_hands
from onerank.job.job import Job
from onerank.job.rendezvous import Rendezvous
from onerank.program.program import CollectiveCall
from onerank.runtime.binding import Progress
from onerank.signature.arguments import Arguments, parameters_of

CONNECTIONS, RANKS_A_HOST, SECONDS_LATE = 8, 8, 10


class CountingStore:
    def __init__(self, store: dist.Store) -> None:
        self._store, self.counts = store, collections.Counter[str]()

    def __getattr__(self, name: str) -> Any:
        def request(*args: Any) -> Any:
            answer = getattr(self._store, name)(*args)
            size = sum(len(each) for each in (*args, answer) if isinstance(each, str | bytes))
            self.counts.update(requests=1, bytes=size)
            return answer

        return request


def main(size: int, folder: Path) -> dict[str, float]:
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    clients = [dist.TCPStore("127.0.0.1", server.port) for _ in range(CONNECTIONS)]
    stores, members = [CountingStore(clients[rank % CONNECTIONS]) for rank in range(size)], list(range(size))
    resolver = onerank.compile(step := lambda x: x + 1, backend="eager")._resolver
    call = resolver.describe(Arguments(parameters_of(step), (torch.ones(1),), {}))
    artifact = resolver.compiler(Progress()).draft(call, 0).lower(toolchain.target(True), lambda _: None)
    have_program = threading.Semaphore(0)

    def start(rank: int) -> None:
        job, cache = Job(stores[rank], rank, size), Cache(folder / str(rank // RANKS_A_HOST))
        job.calls["step"] = 1

        def compile(survey: Survey) -> Any:
            survey(artifact.program)
            cache.save(file_name(artifact.program), data := artifact.to_bytes())
            return artifact, data

        rendezvous, total = Rendezvous(job, "step"), CollectiveCall("all_reduce", "world", "float32", (), "", None, "")
        Claims(rendezvous, "", call, cache, lambda _: True, compile).obtain()
        have_program.release()
        shake_hands(rendezvous, [Channel(members, 600, job.histories[""], True, {"world"}, [total], ["sum"])], True)

    def median(name: str) -> float:
        return statistics.median(each.counts[name] for each in stores)

    with concurrent.futures.ThreadPoolExecutor(size) as pool:
        starts = [pool.submit(start, rank) for rank in members[:-1]]
        for _ in starts:
            have_program.acquire()
        time.sleep(SECONDS_LATE)
        before = {name: median(name) for name in ("requests", "bytes")}
        time.sleep(SECONDS_LATE)
        waiting = {f"{name}_a_second": (median(name) - count) / SECONDS_LATE for name, count in before.items()}
        for each in (*starts, pool.submit(start, size - 1)):
            each.result()
    return {
        **waiting,
        "late_requests": stores[-1].counts["requests"],
        "late_bytes": stores[-1].counts["bytes"],
        "keys_left": server.num_keys(),
    }


if __name__ == "__main__":
    logging.getLogger("onerank").setLevel(logging.WARNING)
    threading.stack_size(2**19)
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(main(int(sys.argv[1]), Path(scratch))))
