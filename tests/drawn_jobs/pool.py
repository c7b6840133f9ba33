"""Processes that serve as the ranks of one job after another, and the comparison of a job's two runs."""

import gc
import logging
import multiprocessing
import os
import socket
import tempfile
import time
import warnings
from pathlib import Path

import cluster
import torch
import torch.distributed as dist

from drawn_jobs import playing
from drawn_jobs.kinds import KINDS
from drawn_jobs.plans import Plan

_context = multiprocessing.get_context("forkserver")  # with the imports that `cluster` has asked for
_MOST_RANKS, _DEADLINE = 4, 90


class Hang(Exception):
    pass


def _serve(pipe, log_level):
    os.environ.update(cluster.LOOPBACK)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR * (log_level > logging.ERROR))  # PyTorch logs each bad batch that a trace meets
    logging.getLogger("onerank").setLevel(log_level)
    gc.freeze()  # so that a collection passes over what the imports have made
    while True:
        function, arguments = pipe.recv()
        pipe.send(function(*arguments))


class _Process:
    def __init__(self, log_level):
        self.pipe, theirs = _context.Pipe()
        self._process = _context.Process(target=_serve, args=(theirs, log_level), daemon=True)
        self._process.start()
        theirs.close()

    def close(self):
        self._process.kill()
        self._process.join()
        self.pipe.close()


class Pool:
    """A rank that will be lost gets a process of its own, so that the others live on and show any leak."""

    def __init__(self, log_level=logging.CRITICAL):
        self._log_level = log_level
        self._processes = [_Process(log_level) for _ in range(_MOST_RANKS)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in self._processes:
            each.close()

    def usage(self) -> dict[str, int]:
        """The most that any of its processes has."""
        for each in self._processes:
            each.pipe.send((playing.usage, ()))
        found = [each.pipe.recv() for each in self._processes]
        return {name: max(each[name] for each in found) for name in found[0]}

    def problem_with(self, plan: Plan) -> str:
        """Empty if the compiled job went as the plain one did."""
        try:
            plain, compiled = self._run(plan, is_compiled=False), self._run(plan, is_compiled=True)
        except Hang as hang:
            self.__exit__()
            self.__init__(self._log_level)
            return str(hang)
        problems = (f"rank {rank}: {found}" for rank in plain if (found := _compare(plan, plain[rank], compiled[rank])))
        return "\n".join(problems)

    def _run(self, plan: Plan, is_compiled: bool) -> dict[int, playing.Record]:
        processes, lost = self._processes[: plan.size], (plan.lives[-1].loss or (None, None))[1]
        # PyTorch never frees a functional collective that has failed, which would pass for a leak of ours.
        replaced = [] if lost is None else [lost] if is_compiled else range(plan.size)
        for rank in replaced:
            processes[rank] = _Process(self._log_level)
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        ports = store.port, _free_port()
        try:
            with tempfile.TemporaryDirectory() as folder:
                for rank, each in enumerate(processes):
                    each.pipe.send((playing.play, (plan, rank, is_compiled, *ports, Path(folder))))
                return _records({each.pipe: rank for rank, each in enumerate(processes) if rank != lost}, is_compiled)
        finally:
            for rank in replaced:
                processes[rank].close()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _records(waiting, is_compiled: bool) -> dict[int, playing.Record]:
    found, deadline, which = {}, time.monotonic() + _DEADLINE, "compiled" if is_compiled else "plain"
    while waiting:
        if not (ready := multiprocessing.connection.wait(list(waiting), deadline - time.monotonic())):
            raise Hang(f"ranks {sorted(waiting.values())} of the {which} job hang")
        for pipe in ready:
            rank = waiting.pop(pipe)
            try:
                found[rank] = pipe.recv()
            except EOFError:
                raise Hang(f"rank {rank} of the {which} job died") from None
    return found


def _compare(plan: Plan, plain: playing.Record, compiled: playing.Record) -> str:
    """Once a rank is lost, timing decides at which of their later calls the others learn of it."""
    must_stop = plan.lives[-1].loss is not None and KINDS[plan.kind].communicates
    for which, record in (("plain", plain), ("compiled", compiled)):
        if record.stopped_by and not (must_stop and record.seen_before_loss is not None):
            return f"the {which} job stopped:\n{record.stopped_by}"
        if must_stop and not record.stopped_by:
            return f"the {which} job did not notice its lost rank"
    length = min(len(plain.seen), len(compiled.seen)) if must_stop else None
    if not _are_close(plain.seen[:length], compiled.seen[:length]):
        return f"plain PyTorch gives {plain.seen}, and onerank {compiled.seen}"
    # No request to a frozen Store can be cancelled. Its thread ends with the host, as `usage` then shows.
    if left := set(compiled.leftovers) - ({"onerank-store"} if plan.freezes_store else set()):
        return f"the end of its process group left {sorted(left)}"
    return ""


def _are_close(first, second) -> bool:
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_are_close, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return abs(first - second) <= 1e-5 * (1 + abs(first))
    return first == second
