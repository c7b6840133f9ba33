"""Processes that judge one program after another, so that a crash or a hang fails only its own program."""

import contextlib
import dataclasses
import datetime
import faulthandler
import gc
import logging
import multiprocessing.connection
import os
import signal
import tempfile
import time

import torch
import torch.distributed as dist
from cluster import LOOPBACK

from training_programs.judging import Verdict, judge

_PEERS_PATIENCE = 10  # seconds that the other ranks get, once one has failed
_PROGRAMS_PER_PROCESS = 300  # then it starts anew, since loaded kernels and PyTorch's caches only grow


def _serve(rank, size, port, device, pipe):
    faulthandler.enable()
    os.environ.update(LOOPBACK, RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    logging.getLogger("torch").setLevel(logging.ERROR)
    logging.getLogger("onerank").setLevel(logging.INFO)
    logging.getLogger().addHandler(logging.NullHandler())
    with _using_a_gpu(rank) if device == "cuda" else contextlib.nullcontext():
        if size > 1:
            store, timeout = dist.TCPStore("127.0.0.1", port), datetime.timedelta(minutes=10)
            backend = "nccl" if device == "cuda" else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        _answer_each(pipe)


def _using_a_gpu(rank):
    torch.cuda.set_device(rank)
    torch.set_default_device("cuda")
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if "STAND_IN_FOLDER" not in os.environ:
        return contextlib.nullcontext()
    from stand_in import values

    return values.computed()


def _answer_each(pipe):
    seconds = 0
    while True:
        function, *arguments = pipe.recv()
        verdict = function(*arguments)
        gc.collect()
        gc.freeze()  # so that collections do not go through all of PyTorch
        before, seconds = seconds, sum(os.times()[:4])
        pipe.send(dataclasses.replace(verdict, seconds=seconds - before))


class Workers:
    """One process with no process group, or the ranks of one job."""

    def __init__(self, ranks, settings, timeout=300, judge=judge):
        self._ranks, self._settings, self._timeout, self._judge = ranks, settings, timeout, judge
        self._processes, self._served = {}, 0
        self._failures = []  # shrunk
        self.seconds = 0  # of CPU time, on all ranks

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for process in self._processes.values():
            process.kill()
            process.join()
        self._processes, self._served = {}, 0

    def _start(self):
        # The fork server imports modules that may have started CUDA, which does not survive a fork.
        context = multiprocessing.get_context("spawn" if self._settings.device == "cuda" else "forkserver")
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        for rank in range(self._ranks):
            ours, theirs = context.Pipe()
            arguments = rank, self._ranks, self._store.port, self._settings.device, theirs
            self._processes[ours] = context.Process(target=_serve, args=arguments, daemon=True)
            self._processes[ours].start()
            theirs.close()

    def verdict(self, program):
        if not self._processes:
            self._start()
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            for pipe in self._processes:
                with contextlib.suppress(ConnectionError):  # it has died since its last answer
                    pipe.send((self._judge, program, self._settings, folder))
            verdicts = self._answers()
            self._served += 1
            self.seconds += sum(each.seconds for each in verdicts)
            kinds = {each.kind for each in verdicts}
            is_in_step = len(kinds) == 1 or kinds <= {"whole", "in parts", "wrong"}
            if not is_in_step or kinds & {"died", "hung"} or self._served == _PROGRAMS_PER_PROCESS:
                self.close()
        return max(verdicts, key=lambda each: (each.kind == "died", each.is_failure))

    def _answers(self):
        """In the order in which they come."""
        waiting, verdicts, deadline = dict(self._processes), [], time.monotonic() + self._timeout
        while waiting:
            if not (ready := multiprocessing.connection.wait(list(waiting), deadline - time.monotonic())):
                return [*verdicts, Verdict("hung")]
            for pipe in ready:
                verdicts.append(_answer(pipe, waiting.pop(pipe)))
                if verdicts[-1].is_failure:
                    deadline = min(deadline, time.monotonic() + _PEERS_PATIENCE)
        return verdicts

    def shrunk(self, program, verdict):
        """A program from which no one feature can go, and that still fails in the same way."""
        for known in self._failures:
            if set(known[0].chosen) <= set(program.names) and known[1].kind == verdict.kind:
                rest = program.without(known[0].chosen)
                if rest.is_valid and not self.verdict(rest).is_failure:
                    return known
        tried = set()
        while True:
            for each in (each for each in program.smaller() if each not in tried):
                tried.add(each)
                if (found := self.verdict(each)).kind == verdict.kind:
                    program, verdict = each, found
                    break
            else:
                self._failures.append((program, verdict))
                return program, verdict


def _answer(pipe, process):
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        process.join()
        code = process.exitcode
        return Verdict("died", signal.strsignal(-code) if code < 0 else f"exit code {code}")


def report(label, program, verdict, with_source=True):
    return f'{label}: {verdict.kind}, with --features "{program}"\n{verdict.detail}\n{program.source() * with_source}'
