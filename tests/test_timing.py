"""Restarts, stragglers, threads, signals and forks, on real processes."""

import concurrent.futures
import gc
import os
import random
import signal
import socket
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from cluster import Ranks, on_ranks, python
from support import assert_same, from_all_ranks, replayed
from torch import nn

import onerank


def summed(x):
    dist.all_reduce(x := x.sum())
    return x


TWO_HOSTS = """
import os, pathlib, sys, time, torch, torch.distributed as dist, onerank
if not (mark := pathlib.Path(f"started{sys.argv[1]}")).exists():
    mark.touch()
    time.sleep(1 if sys.argv[1] == "1" else 100)
    os._exit(1)
dist.init_process_group("gloo")
total = onerank.compile(lambda x: (dist.all_reduce(x), x)[1], backend="eager")(torch.ones(()))
print(os.environ["TORCHELASTIC_RESTART_COUNT"], total.item())
dist.destroy_process_group()
"""


def test_two_agents_that_count_their_restarts_differently(tmp_path):
    (tmp_path / "job.py").write_text(TWO_HOSTS)
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = f"--rdzv-endpoint=127.0.0.1:{free.getsockname()[1]}"

    def agent(host):
        options = "--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d", "--local-addr=127.0.0.1", meeting
        return python(
            "-m", "torch.distributed.run", *options, f"--rdzv-conf=is_host={1 - host}", "job.py", host, cwd=tmp_path
        )

    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert [each.stdout for each in pool.map(agent, range(2))] == ["0 2.0\n", "1 2.0\n"]


def join_twice():
    rank, store, step = dist.get_rank(), dist.distributed_c10d._get_default_store(), replayed(summed)
    alone = replayed(torch.neg)
    for _ in range(1 + 2 * rank):
        alone(torch.ones(1))
    first = step(torch.ones(2))
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.PrefixStore("second", store), rank=rank, world_size=2)
    return first.item(), step(torch.ones(2)).item(), step(torch.ones(3).double()).item()


def test_a_second_process_group_after_unequal_numbers_of_calls():
    with Ranks(2) as ranks:
        assert ranks.run(join_twice) == [(4, 4, 6)] * 2


@on_ranks(2)
def test_ranks_may_run_any_mix_of_programs():
    def fn(a, b, is_scaled):
        dist.all_reduce(a := a.clone())
        dist.all_reduce(b := b * a.mean() if is_scaled else b.clone())
        return a + b

    step = replayed(fn)
    for sides in ((False, False), (True, True), (False, True), (True, False)):
        arguments = torch.ones(4), torch.ones(4), sides[dist.get_rank()]
        assert_same(step(*arguments), fn(*arguments))


@on_ranks(2)
def test_a_program_without_collectives_waits_for_nobody():
    """The other rank sits in a collective of its own, and would never come."""
    if dist.get_rank() == 0:
        step = replayed(torch.neg)
        assert [step(torch.ones(1, dtype=each)).item() for each in (torch.float, torch.int, torch.long)] == [-1] * 3
    dist.barrier()


def compile_beside_a_waiting_peer():
    step = replayed(lambda x: (time.sleep(6 * (x.dtype == torch.half)), summed(x.float()))[1])
    return [
        step(torch.ones(2, dtype=each)).item() for each in (torch.float, (torch.float, torch.half)[dist.get_rank()])
    ]


def leave_a_peer_waiting():
    step = replayed(summed)
    step(torch.ones(2))
    if dist.get_rank() == 0:
        with pytest.raises(onerank.Error, match="timed out after 4 s"):
            step(torch.ones(2))


def test_a_peer_waits_for_as_long_as_a_rank_compiles_and_no_longer():
    with Ranks(2, timeout=4) as ranks:
        assert ranks.run(compile_beside_a_waiting_peer) == [[4, 4]] * 2
        ranks.run(leave_a_peer_waiting)


def call_in_a_child():
    if not (child := os.fork()):
        os._exit(int(replayed(torch.abs)(torch.tensor(-7))))
    keys = dist.distributed_c10d._get_default_store().list_keys
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), [each for each in keys() if "onerank" in each]


def test_a_forked_child_keeps_off_its_parents_store():
    with Ranks(2) as ranks:
        assert ranks.run(call_in_a_child) == [(7, [])] * 2


def used_keys():
    replayed(summed, cache_dir=f"{os.environ['ONERANK_CACHE_DIR']}/{dist.get_rank()}")(torch.ones(2))
    from_all_ranks(None)
    return [each for each in dist.distributed_c10d._get_default_store().list_keys() if "onerank" in each]


def test_keys_and_chunks_are_deleted_once_used():
    with Ranks(3) as ranks:
        assert {each.rpartition("/")[2] for each in ranks.run(used_keys)[0]} <= {"outcome", "heartbeat"}


def during_a_trace(other):
    """A step, and the thread that calls `other` while the step is traced."""
    started, finished = threading.Lock(), threading.Lock()
    started.acquire(), finished.acquire()
    thread = threading.Thread(target=lambda: (started.acquire(), other(), finished.release()))
    thread.start()

    def fn(model, x):
        hidden = model(x)
        if started.locked() and not model.is_done.locked():
            model.is_done.acquire(), started.release(), finished.acquire(timeout=1)
        return hidden.detach()

    return replayed(fn), thread


@pytest.fixture
def model():
    linear = nn.Linear(2, 2)
    linear.is_done = threading.Lock()
    return linear


def test_another_thread_sees_the_real_model_and_its_writes_stay(model):
    seen = []

    def save():
        seen.extend([model.state_dict()["bias"].clone(), random.random()])
        model.saved = True

    step, thread = during_a_trace(save)
    assert_same(step(model, torch.ones(2)), model(torch.ones(2)).detach())
    thread.join()
    assert seen[0].tolist() == model.bias.tolist() and seen[1] != random.random() and model.saved


def test_two_first_calls_leave_the_model_whole(model):
    seen, weight = [], model.weight
    step, thread = during_a_trace(lambda: seen.append(step(model, torch.ones(2))))
    seen.append(step(model, torch.ones(2)))
    thread.join()
    assert_same(seen, [model(torch.ones(2)).detach()] * 2)
    assert model.weight is weight


STOPPING = False


def test_a_signals_handler_keeps_its_writes(model):
    def handler(*_):
        global STOPPING
        STOPPING = type(model.weight) is nn.Parameter

    before = signal.signal(signal.SIGUSR1, handler)
    step, thread = during_a_trace(lambda: os.kill(os.getpid(), signal.SIGUSR1))
    step(model, torch.ones(2))
    thread.join()
    assert STOPPING and signal.signal(signal.SIGUSR1, before) is handler


def test_ctrl_c_ends_a_trace_and_no_callback_can_swallow_it(model):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts out ignoring it
    callbacks = list(gc.callbacks)
    step, thread = during_a_trace(lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        step(model, torch.ones(2))
    thread.join()
    assert gc.callbacks == callbacks and type(model.weight) is nn.Parameter


@pytest.mark.core
@on_ranks(2)
def test_a_profiler_may_read_the_locals_of_an_overridden_function():
    sys.setprofile(lambda frame, *_: frame.f_code.co_name == "forward" and frame.f_locals and None)
    try:
        assert replayed(summed)(torch.ones(2)) == 4
    finally:
        sys.setprofile(None)
