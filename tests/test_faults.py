"""Who compiles, and what happens when that goes wrong. Every test runs on real ranks."""

import concurrent.futures
import json
import os
import random
import resource
import signal
import socket
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from cluster import Ranks, on_ranks, python, torchrun
from support import assert_same, from_all_ranks, logged, programs_compiled, replayed

import onerank


def summed(x):
    dist.all_reduce(x := x + dist.get_rank())
    return x


def own_cache(host):
    return Path(os.environ["ONERANK_CACHE_DIR"], f"host{host}")


@pytest.mark.core
@on_ranks()
def test_one_rank_compiles_and_each_host_fetches_once():
    step = replayed(summed, cache_dir=own_cache(dist.get_rank() // 2))
    with logged() as lines:
        assert_same(step(torch.ones(3)), summed(torch.ones(3)))
    assert sorted(from_all_ranks((step.stats.compiled, step.stats.loaded))) == [(0, 1), (0, 1), (0, 1), (1, 0)]
    said = [line for each in from_all_ranks(lines) for line in each]
    assert sum("from the Store" in line for line in said) == 1
    assert any("tracing (" in line for line in said) and any("lowering (" in line for line in said)
    restart = replayed(summed, cache_dir=own_cache(dist.get_rank() // 2))
    restart(torch.ones(3))
    assert programs_compiled(restart) == 0


@on_ranks()
def test_the_compiling_ranks_error_reaches_every_rank():
    def broken(x):
        raise ValueError("a mistake in the step")

    for _ in range(2):
        with pytest.raises(ValueError, match=r"test_faults.py:\d+.*a mistake in the step") as caught:
            replayed(broken)(torch.ones(1))
        assert isinstance(caught.value, onerank.Error)
    assert_same(replayed(summed)(torch.ones(2)), summed(torch.ones(2)))


@on_ranks()
def test_an_error_in_one_ranks_own_program_reaches_its_peers():
    def fn(x):
        if dist.get_rank() == 3:
            x = x + random.random()
        return summed(x)

    with pytest.raises(onerank.Error, match="every call would draw alike"):
        replayed(fn)(torch.ones(2))


def lose_the_compiler(how, with_collective):
    os.environ["ONERANK_PEER_TIMEOUT"] = "2"
    is_victim = dist.get_rank() == 0

    def fn(x):
        return summed(x) if with_collective else x * 2

    if is_victim:  # once it has begun to trace
        mock.patch("onerank.capture.session.Session.run", lambda _: os.kill(os.getpid(), how)).start()
    dist.barrier()
    time.sleep(0 if is_victim else 1)  # so that the victim makes the first claim
    step = replayed(fn)
    try:
        return step(torch.ones(1)).item(), step.stats.compiled
    except onerank.Error as error:
        return str(error), step.stats.compiled


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize("with_collective", [False, True])
def test_a_lost_compiler_is_replaced_and_nobody_hangs(how, with_collective):
    with Ranks(3) as ranks:
        results, compiled = zip(*ranks.run(lose_the_compiler, lost=[0], how=how, with_collective=with_collective))
    assert sum(compiled) == 1
    assert all("rank 0 stopped answering" in each for each in results) if with_collective else results == (2.0, 2.0)


def compile_slowly(hosts):
    def fn(x):
        time.sleep(7)
        return summed(x)

    os.environ["ONERANK_PEER_TIMEOUT"] = "3"
    step = replayed(fn, cache_dir=hosts[dist.get_rank()])
    return step(torch.ones(1)).item(), step.stats.compiled


def test_a_long_compile_does_not_trip_the_groups_timeout(tmp_path):
    with Ranks(2, timeout=5) as ranks:
        assert sorted(ranks.run(compile_slowly, hosts=[tmp_path / "a", tmp_path / "b"])) == [(3.0, 0), (3.0, 1)]
        assert ranks.run(compile_slowly, hosts=[tmp_path / "a", tmp_path / "cold"]) == [(3.0, 0), (3.0, 1)]


def run_in(folder):
    step = replayed(summed, cache_dir=folder)
    with logged() as lines:
        return step(torch.ones(1)).item(), step.stats.compiled, any("cannot be written" in line for line in lines)


def test_two_jobs_share_one_cache(tmp_path):
    with Ranks(2) as first, Ranks(2) as second, concurrent.futures.ThreadPoolExecutor() as pool:
        jobs = [pool.submit(ranks.run, run_in, folder=tmp_path) for ranks in (first, second)]
        assert [result for job in jobs for result, _, _ in job.result()] == [3.0] * 4
        assert first.run(run_in, folder=tmp_path) == [(3.0, 0, False)] * 2
    assert [path.suffix for path in tmp_path.iterdir()] == [".onerank"]


def test_an_unwritable_cache_is_a_warning(tmp_path):
    (tmp_path / "file").touch()  # nothing can be made below a file, even by root
    with Ranks(2) as ranks:
        assert sorted(ranks.run(run_in, folder=tmp_path / "file" / "cache")) == [(3.0, 0, True), (3.0, 1, True)]


def run_on_a_full_disk(folder):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
    return run_in(folder)


def test_a_full_cache_is_a_warning(tmp_path):
    with Ranks(2) as ranks:
        assert sorted(ranks.run(run_on_a_full_disk, folder=tmp_path)) == [(3.0, 0, True), (3.0, 1, True)]
    assert not list(tmp_path.iterdir())


@on_ranks()
def test_a_damaged_copy_on_one_host_is_replaced():
    folder = own_cache(dist.get_rank())
    replayed(summed, cache_dir=folder)(torch.ones(5))
    (path,) = folder.iterdir()
    if dist.get_rank() > 1:
        path.write_bytes(path.read_bytes()[:-1] + b"!")
    step = replayed(summed, cache_dir=folder)
    assert_same(step(torch.ones(5)), summed(torch.ones(5)))
    assert programs_compiled(step) == 1 and not path.read_bytes().endswith(b"!")


@on_ranks(2)
def test_an_artifact_of_100_mb_crosses_the_store():
    def fn(x):
        return x + torch.from_numpy(np.arange(25_500_000, dtype=np.int32))[-1]

    step = replayed(fn, cache_dir=own_cache(dist.get_rank()))
    assert step(torch.tensor(1)).item() == 25_500_000 and programs_compiled(step) == 1
    assert next(own_cache(dist.get_rank()).iterdir()).stat().st_size > 100_000_000


JOB = """
import json, os, sys, torch, torch.distributed as dist, onerank
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
def fn(x):
    if "die" in sys.argv and attempt == "0":
        os._exit(1)
    dist.all_reduce(x := x + dist.get_rank())
    return x
dist.init_process_group("gloo")
step = onerank.compile(fn, backend="eager")
print(json.dumps([step(torch.ones(1)).item(), step.stats.compiled]) + "\\n", end="", flush=True)
dist.destroy_process_group()
"""


# Gloo reuses its keys after a restart, and so may dial a dead rank. Ours stay in the Store.
FORGET_GLOOS_ADDRESSES = """
import os, torch.distributed as dist
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    if os.environ["RANK"] == "0":
        assert any("onerank" in key for key in store.list_keys())
        for key in store.list_keys():
            if "default_pg" in key and "onerank" not in key:
                assert store.delete_key(key)
        store.set("forgotten", "")
    store.wait(["forgotten"])
"""


def test_an_elastic_restart_does_not_see_stale_claims(tmp_path):
    (tmp_path / "job.py").write_text(FORGET_GLOOS_ADDRESSES + JOB)
    done = torchrun(2, "--max-restarts=1", tmp_path / "job.py", "die", ONERANK_PEER_TIMEOUT=500)
    assert sorted(map(json.loads, done.stdout.splitlines())) == [[3.0, 0], [3.0, 1]]


def test_a_file_store_serves_too(tmp_path):
    options = f'"gloo", "file://{tmp_path}/store", rank=int(os.environ["RANK"]), world_size=3'
    (tmp_path / "job.py").write_text(JOB.replace('"gloo"', options))
    assert sorted(map(json.loads, torchrun(3, tmp_path / "job.py").stdout.splitlines())) == [
        [6.0, 0],
        [6.0, 0],
        [6.0, 1],
    ]


def test_two_nodes_with_separate_caches(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def node(number):
        place = ["--nnodes=2", f"--node-rank={number}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", *place, tmp_path / "job.py"]
        return python(*launch, ONERANK_CACHE_DIR=tmp_path / f"node{number}")

    with concurrent.futures.ThreadPoolExecutor() as pool:
        nodes = list(pool.map(node, range(2)))
    assert sorted(json.loads(line) for each in nodes for line in each.stdout.splitlines()) == [[10.0, 0]] * 3 + [
        [10.0, 1]
    ]
    assert sum(each.stderr.count("from the Store") for each in nodes) == 1
    assert [len(list((tmp_path / f"node{number}").iterdir())) for number in range(2)] == [1, 1]
