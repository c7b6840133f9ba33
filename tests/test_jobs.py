"""Long jobs whose ranks differ: whose error it is, how long a rank waits, and what the end of a group frees."""

import atexit
import datetime
import gc
import os
import random
import signal
import socket
import threading
import time
import weakref
from collections import deque
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from cluster import Ranks, on_ranks
from drawn_jobs.plans import drawn
from drawn_jobs.pool import Pool
from support import assert_same, line, logged, mlp, place, replayed, train_step
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import onerank
from onerank.capture.recorder import Recorder
from onerank.capture.session import Session
from onerank.job.connection import StoreConnection
from onerank.job.job import Job

either_mode = pytest.mark.parametrize("fullgraph", [False, True])


def total(x):
    dist.all_reduce(x := x.sum())
    return x


def checked(x):
    if len(x) > 50:
        raise ValueError("too long")
    return x


def slow_to_raise(error):
    def call(*_):
        time.sleep(1)
        raise error

    return call


def seconds(count):
    return datetime.timedelta(seconds=count)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def join_at(port, rank, timeout=30):
    """Rank 0 hosts the Store, and fails if the port is still taken."""
    store = dist.TCPStore("127.0.0.1", port, 2, rank == 0, seconds(30))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=seconds(timeout))


def leave():
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    return rank


# Errors.


@either_mode
def test_calls_that_raise_do_not_count_toward_the_limit(fullgraph, monkeypatch):
    monkeypatch.setenv("ONERANK_RECOMPILE_LIMIT", "2")
    step = replayed(lambda x: checked(x) * 2, fullgraph=fullgraph)
    for length in range(2, 8):
        assert step(torch.ones(length)).sum() == 2 * length
        with pytest.raises(ValueError, match="too long"):
            step(torch.ones(60 + length))
    assert step.stats.compiled == 2


@either_mode
@on_ranks(2)
def test_a_bad_batch_is_its_ranks_alone(fullgraph):
    """Before the first handshake, and while the peer is within its program. The rank goes on with its next batch."""
    step = replayed(lambda x: total(checked(x) @ torch.ones(2)), fullgraph=fullgraph)
    for _ in range(2):
        for shape, error in (((60, 2), ValueError), ((3, 5), RuntimeError)) if dist.get_rank() else ():
            with pytest.raises(error):
                step(torch.ones(shape))
        assert step(torch.ones(3, 2)) == 12
    assert step.stats.in_parts == (0 if fullgraph else 4 * dist.get_rank())


def loss_per_token(x, weight, labels, tokens):
    loss = nn.functional.cross_entropy(x @ weight.T, labels, reduction="sum") + (x[labels % 9] * 2).sum()
    dist.all_reduce(tokens := tokens.clone())
    return tokens, torch.autograd.grad(loss / tokens, weight)


@pytest.mark.parametrize(("backend", "rows"), [("eager", 8), ("inductor", 8), ("inductor", 4096)])
@on_ranks(2)
def test_a_bad_label_or_index_raises_before_the_collective_that_follows_it(backend, rows):
    """With many rows the loss is in chunks."""
    step, rank = onerank.compile(loss_per_token, backend=backend, fullgraph=True), dist.get_rank()
    given = torch.randn(rows, 4), torch.randn(1024, 4, requires_grad=True)
    for bad in (9000, 8 if rows == 8 else -7):
        assert step(*given, torch.ones(rows).long(), torch.tensor(1.0))[0] == 2
        if rank:
            with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
                step(*given, torch.full((rows,), bad), torch.tensor(1000.0))
        assert step(*given, torch.ones(rows).long(), torch.tensor(2.0))[0] == 4


@either_mode
@on_ranks(2)
def test_a_step_that_raises_after_its_collective_still_makes_it(fullgraph):
    os.environ["ONERANK_RECOMPILE_LIMIT"] = "1"
    step = replayed(lambda x: total(x) + checked(x) @ torch.ones(2), fullgraph=fullgraph)
    assert step(torch.ones(2)) == 6
    for length, error, said in ((60, ValueError, "too long"), (3, RuntimeError, "size"), (4, RuntimeError, "size")):
        if dist.get_rank():
            with pytest.raises(error, match=said):
                step(torch.ones(length))
        else:
            assert step(torch.ones(2)) == length + 4
    assert step(torch.ones(2)) == 6 and not step.stats.in_parts


@on_ranks(2)
def test_a_step_stays_whole_after_all_ranks_have_had_a_bad_batch():
    model = parallelize_module(mlp(), line(), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    step = replayed(lambda x, labels: nn.functional.cross_entropy(model(x), labels).detach(), fullgraph=False)
    want = step(torch.ones(3, 8), torch.zeros(3).long())
    with pytest.raises(ValueError, match="batch_size"):
        step(torch.ones(3, 8), torch.zeros(4).long())
    assert step(torch.ones(3, 8), torch.zeros(3).long()) == want and not step.stats.in_parts


@on_ranks(2)
def test_an_error_that_only_a_trace_meets_is_not_taken_for_the_steps():
    step = replayed(lambda x: total(x) + x.sin().sum(), fullgraph=False)
    step(torch.zeros(2))
    stock = Recorder.run

    def run(recorder, op, args, *rest):
        if op is torch.ops.aten.sin.default:  # as if its shape rule had a fault
            op, args = torch.ops.aten.view.default, (*args, [7])
        return stock(recorder, op, args, *rest)

    with mock.patch.object(Recorder, "run", run):
        assert step(torch.zeros(2).double()) == 0 and step.stats.in_parts == 1


@on_ranks(2)
def test_a_caught_error_of_another_function_is_no_peers_concern():
    step = replayed(total)
    if dist.get_rank():
        time.sleep(1.5)  # until the peer is at the handshake
        with pytest.raises(RuntimeError, match="shape"):
            replayed(lambda x: x.view(7))(torch.ones(4))
        with pytest.raises(onerank.Error, match="random"):
            replayed(lambda x: x * random.random())(torch.ones(4))
    assert step(torch.ones(2)) == 4


@on_ranks(2)
def test_a_peer_compiles_in_the_place_of_a_rank_that_is_interrupted():
    step = replayed(total)
    if dist.get_rank():
        time.sleep(0.5)  # so that rank 0 makes the first claim
    else:
        with mock.patch.object(Session, "run", slow_to_raise(KeyboardInterrupt)), pytest.raises(KeyboardInterrupt):
            step(torch.ones(2))
        time.sleep(0.5)
    assert step(torch.ones(2)) == 4 and step.stats.compiled == dist.get_rank()


@on_ranks(2)
def test_ranks_that_wait_for_one_with_no_compiler_raise_its_error():
    time.sleep(0.5 * dist.get_rank())
    missing = mock.patch("onerank.lower.codegen.native.find_compiler", slow_to_raise(onerank.Error("no compiler")))
    with missing, pytest.raises(onerank.Error, match=r"no compiler \[raised on rank 0" if dist.get_rank() else None):
        onerank.compile(total)(torch.ones(2))


# Waits.


@on_ranks(2)
def test_a_steady_call_makes_no_request_and_an_artifact_that_nobody_fetches_is_deleted():
    def chunks():
        return {each for each in dist.distributed_c10d._get_default_store().list_keys() if "/artifact/" in each}

    step, earlier = replayed(total), chunks()
    step(torch.ones(2))
    with mock.patch.object(StoreConnection, "_request", side_effect=AssertionError):
        assert [step(torch.ones(2)) for _ in range(3)] == [4] * 3
    if dist.get_rank() == 0:
        with mock.patch("onerank.job.claims._KEPT_FOR", 0.5), mock.patch.object(Job.current(), "chores", deque()):
            replayed(torch.cos)(torch.ones(2))
            assert chunks() - earlier
            time.sleep(1.5)
            assert not chunks() - earlier


def send_to_a_plain_receive():
    os.environ["ONERANK_PEER_TIMEOUT"] = "1"

    def first_stage(x):
        dist.send(hidden := x * 2, 1)
        return total(hidden)

    step = replayed(total if dist.get_rank() else first_stage)
    for length in (2, 2, 3):
        x = torch.ones(length)
        if dist.get_rank():
            dist.recv(x, 0)
        assert step(x) == 4 * length


@pytest.mark.core
def test_a_peer_may_receive_outside_its_step_before_the_first_handshake():
    with Ranks(2, timeout=20) as ranks:
        ranks.run(send_to_a_plain_receive)


@on_ranks(4)
def test_ranks_may_miss_alone_in_a_step_that_flattens_a_mesh():
    mesh = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("a", "b", "c"))

    @replayed
    def step(x):
        dist.all_reduce(pair := x.sum().float(), group=mesh["b", "c"]._flatten("bc").get_group())
        dist.all_reduce(everyone := pair.clone(), group=mesh._flatten("abc").get_group())
        return everyone

    assert step(torch.ones(4)) == 32
    assert step(torch.ones(1 if dist.get_rank() == 3 else 4)) == 26
    # Some bind a program from before the flattening, and the others one from after it.
    again = replayed(step.fn)
    assert again(torch.ones(4, dtype=torch.double if dist.get_rank() % 2 else torch.float)) == 32


class SlowForOneRow(nn.Linear):
    def forward(self, x):
        time.sleep(5 if len(x) == 1 else 0)
        return super().forward(x)


def keep_three_peers_waiting():
    """In DDP's all-reduce, in FSDP2's reduce-scatter, and in a receive."""
    rank, first, second = dist.get_rank(), *(dist.new_group([0, peer], seconds(3)) for peer in (1, 2))
    models, slow = [], replayed(SlowForOneRow(2, 2))
    if rank in (0, 1):
        models.append(DistributedDataParallel(slow, process_group=first))
    if rank in (0, 2):
        models.append(fully_shard(replayed(nn.Linear(2, 2)), mesh=DeviceMesh.from_group(second, "cpu")))
    for rows in (4, 4 if rank else 1):
        for model in models:
            model(torch.ones(rows, 2)).sum().backward()
        if rank in (0, 3):
            dist.recv(torch.empty(1), 0) if rank else dist.send(torch.ones(1), 3)
    dist.barrier()
    return [next(each.parameters()).grad.sum().item() for each in models[:1] if rank < 2]


@pytest.mark.core
def test_plain_collectives_and_messages_outlast_a_peers_compile():
    with Ranks(4, timeout=3) as ranks:
        assert ranks.run(keep_three_peers_waiting) == [[26], [26], [], []]


def stay_away():
    """Rank 1 exits, and rank 2 stays away from rank 0 and from rank 3."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo,lo"
    rank, pair = dist.get_rank(), dist.new_group([2, 3], seconds(3))
    everyone = dist.new_group(timeout=seconds(3))
    step = replayed(lambda x: dist.all_reduce(x, group=pair))
    if rank >= 2:
        step(torch.ones(1))
    dist.barrier()
    if rank == 1:
        os._exit(0)
    with logged() as lines, pytest.raises(RuntimeError) as caught:
        if rank == 2:
            time.sleep(100)
        step(torch.ones(1)) if rank == 3 else dist.recv(torch.empty(1), 2, everyone, tag=1)
    return str(caught.value) if rank == 3 else lines[-1]


@pytest.mark.core
def test_a_timeout_names_the_missing_rank():
    with Ranks(4) as ranks:
        message, collective = ranks.run(stay_away, lost=[1, 2])
    assert "Gloo's recv" in message and "Gloo's all_reduce" in collective
    for each in (message, collective):
        assert each.endswith("timed out after 3 s, in which no rank was compiling. It waited for rank 2.")


def never_call_the_step():
    os.environ["ONERANK_PEER_TIMEOUT"] = "1"
    if dist.get_rank() != 1:
        with pytest.raises(onerank.Error, match="rank 1 did not reach a compiled step"):
            replayed(total)(torch.ones(2))


def test_the_handshake_names_a_member_that_never_comes():
    with Ranks(3, timeout=3) as ranks:
        ranks.run(never_call_the_step)


def lose_the_stores_host(port, how):
    os.environ["ONERANK_PEER_TIMEOUT"] = "3"
    join_at(port, rank := leave())
    dist.barrier()
    if rank == 0:
        time.sleep(1.5)  # until the peer is at the handshake
        os.kill(os.getpid(), how)
    with pytest.raises(onerank.Error) as caught:
        replayed(total)(torch.ones(2))
    return str(caught.value), replayed(torch.neg)(torch.ones(())).item()


@pytest.mark.parametrize(("how", "said"), [(signal.SIGSTOP, "is frozen"), (signal.SIGKILL, "has ended")])
def test_without_the_stores_host_only_a_step_that_communicates_raises(how, said):
    with Ranks(2) as ranks:
        ((message, alone),) = ranks.run(lose_the_stores_host, lost=[0], port=free_port(), how=how)
    assert said in message and "rank 0" in message and alone == -1


def hang_in_a_trace():
    os.environ["ONERANK_PEER_TIMEOUT"] = "1"
    if dist.get_rank() == 0:
        mock.patch("onerank.job.job.LONGEST_COMPILE", 1).start()
        mock.patch("onerank.capture.session.Session.run", lambda _: time.sleep(100)).start()
    dist.barrier()
    time.sleep(0.7 * dist.get_rank())  # so that rank 0 makes the first claim
    with pytest.raises(onerank.Error, match="rank 0 stopped answering"):
        replayed(total)(torch.ones(2))


def test_a_trace_that_hangs_counts_as_lost_in_the_end():
    with Ranks(2) as ranks:
        ranks.run(hang_in_a_trace, lost=[0])


# Endings.


def held():
    gc.collect()
    overridden = [vars(dist.ProcessGroup)[name] for name in ("shutdown", "abort", "send", "recv")], dist.Work.wait
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), threading.active_count(), overridden


def train_in_three_groups(port):
    rank, whole, module, found = leave(), replayed(train_step), replayed(nn.Linear(8, 8)), []
    sharded_sum = replayed(lambda x: (x * 2).sum().full_tensor())
    for _ in range(3):
        time.sleep(0.3 * rank)  # until the last Store has ended
        join_at(port, rank)
        world, mesh = weakref.ref(dist.group.WORLD), init_device_mesh("cpu", (2,))
        model = fully_shard(mlp(), mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):  # so that there are fast paths
            whole(model, optimizer, torch.ones(2, 8))
            with_a_graph = module(torch.ones(8))
            assert sharded_sum(place(torch.ones(4), mesh, Shard(0))) == 8
        del model, optimizer, mesh
        leave()
        assert world() is None
        found.append(held())
    with_a_graph.sum().backward()
    assert_same(module.bias.grad, torch.ones(8))
    assert found[0] == found[1] == found[2] and found[0][2] == 1
    assert not any(hasattr(each, "__code__") for each in (*found[0][3][0], found[0][3][1]))
    return whole.stats.compiled


@pytest.mark.core
def test_the_end_of_a_group_frees_all_but_the_programs():
    with Ranks(2) as ranks:
        assert sum(ranks.run(train_in_three_groups, port=free_port())) == 1


def be_refused_in_an_earlier_group():
    rank, store = dist.get_rank(), dist.distributed_c10d._get_default_store()
    step = replayed(lambda x, is_drawn: total(x * (random.random() if is_drawn else 1)))
    with pytest.raises(onerank.Error, match="random"):
        step(torch.ones(2), True)
    leave()
    for key in store.list_keys() if rank == 0 else ():  # gloo would dial its old addresses
        if "onerank" not in key:
            store.delete_key(key)
    store.set(f"ready {rank}", ""), store.wait(["ready 0"])
    dist.init_process_group("gloo", store=store._underlying_non_prefix_store, rank=rank, world_size=2)
    time.sleep(4.5 * rank)  # long enough for the peer to look for a cause
    return step(torch.ones(2), False).item()


def test_a_second_group_does_not_inherit_the_first_ones_failure():
    with Ranks(2) as ranks:
        assert ranks.run(be_refused_in_an_earlier_group) == [4, 4]


def count_pauses():
    with mock.patch.object(atexit, "register", wraps=atexit.register) as register:
        counts = []
        for fn in (torch.neg, total):
            replayed(fn)(torch.ones(2))
            counts.append(sum(each.args[0] is time.sleep for each in register.call_args_list))
    return counts


def test_only_a_program_on_gloo_costs_a_pause_at_exit():
    with Ranks(2) as ranks:
        assert ranks.run(count_pauses) == [[0, 1]] * 2


def test_drawn_jobs_match_plain_pytorch():
    with Pool() as pool:
        for seed in (0, 13, 15):
            assert not (problem := pool.problem_with(drawn(seed))), f"seed {seed}: {problem}"
