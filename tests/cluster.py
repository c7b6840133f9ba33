"""Real gloo ranks on loopback, shared among tests, and helpers to run scripts under torchrun."""

import datetime
import functools
import importlib
import inspect
import logging
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from onerank.graph.verifier import verify
from onerank.lower.passes import order

LOOPBACK = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
ROOT = Path(__file__).parent.parent

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["onerank.step", "onerank.lower.codegen.kernels", "onerank.lower.build", "torch.distributed.fsdp"]
)


def _verified(each, graph):
    verify(result := each(graph), graph)
    return result


order.run_pass = _verified  # here, so that it holds on every rank too


def _serve(rank, size, port, timeout, pipe):
    os.environ.update(LOOPBACK, RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=size, timeout=datetime.timedelta(seconds=timeout)
    )
    logging.getLogger("torch").setLevel(logging.ERROR)
    while True:
        module, name, kwargs, cache = pipe.recv()
        environment = dict(os.environ)
        os.environ["ONERANK_CACHE_DIR"] = cache
        torch.manual_seed(0)
        try:
            pipe.send((True, inspect.unwrap(getattr(importlib.import_module(module), name))(**kwargs)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))
        os.environ.clear()
        os.environ.update(environment)


class Ranks:
    """The test process hosts the Store, so any rank may die."""

    def __init__(self, size, timeout=120):
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_serve, args=(rank, size, self._store.port, timeout, theirs), daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()

    def run(self, function, lost=(), **kwargs):
        """Each rank's result, but for the `lost` ones, which are expected never to answer."""
        with tempfile.TemporaryDirectory() as cache:
            for pipe in self._pipes:
                pipe.send((function.__module__, function.__name__, kwargs, cache))
            waiting = {pipe: rank for rank, pipe in enumerate(self._pipes) if rank not in lost}
            results, deadline = {}, time.monotonic() + 400
            while waiting:
                ready = multiprocessing.connection.wait(list(waiting), deadline - time.monotonic())
                if not ready:
                    pytest.fail(f"ranks {sorted(waiting.values())} hang")
                for pipe in ready:
                    passed, results[waiting[pipe]] = pipe.recv()
                    if not passed:
                        pytest.fail(f"rank {waiting[pipe]}:\n{results[waiting[pipe]]}", pytrace=False)
                    del waiting[pipe]
        return [results[rank] for rank in sorted(results)]


_shared = {}


def run_on(size, function, **kwargs):
    if size not in _shared:
        _shared[size] = Ranks(size)
    try:
        return _shared[size].run(function, **kwargs)
    except BaseException:
        _shared.pop(size).close()  # a failure leaves the ranks out of step
        raise


def close_shared():
    while _shared:
        _shared.popitem()[1].close()


def on_ranks(size=4):
    """Run the decorated test's body on every rank."""

    def decorate(body):
        @functools.wraps(body)
        def test(**kwargs):
            run_on(size, body, **kwargs)

        return test

    return decorate


def python(*arguments, check=True, cwd=None, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **LOOPBACK, **{name: str(value) for name, value in environment.items()}},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert not check or done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done


def torchrun(ranks, *arguments, **options):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return python("-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *loopback, *arguments, **options)
