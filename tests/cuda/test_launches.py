"""What the CUDA path launches and waits for. No values are computed here."""

import contextlib
import re
import types

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import triton
import triton.language as tl
from cluster import python
from stand_in import runtime, sources
from support import artifact_in, both_backends, mlp, replayed, train_step
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import onerank


@pytest.fixture(autouse=True, scope="module")
def third_of_four_ranks():
    torch.cuda.set_device(2)
    dist.init_process_group("fake", store=FakeStore(), rank=2, world_size=4)
    yield
    dist.destroy_process_group()


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


def counted(call, *args):
    """Of a third call."""
    call(*args), call(*args)
    return runtime.counted(call, *args)


def assert_counts_as_eager(name, step, *args, backend="eager"):
    assert counted(onerank.compile(step, backend=backend, fullgraph=True), *args)[name] == counted(step, *args)[name]


@contextlib.contextmanager
def last_launch(words):
    """Fills a list with the grid and the first parameters of the block's last Triton launch."""

    def launch(handle, addresses, _, *grid):
        passed = list(sources.kernels[handle].arguments(addresses).values())[:words]
        seen[:] = [*grid, *(int.from_bytes(each, "little") for each in passed)]

    seen = []
    with runtime.listening(launch=launch):
        yield seen


# A user's own kernels.


@triton.jit
def scale(source, target, count, factor, kind: tl.constexpr, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(target + at, (factor * tl.load(source + at, at < count)).to(kind), at < count)


tuned = triton.autotune([triton.Config({"block": 16}), triton.Config({"block": 32})], ["count"])(scale)
guessed = triton.heuristics({"block": lambda named: 8 * named["source"].element_size()})(scale)


def launch(kernel, x, factor, **options):
    y = torch.empty_like(x)
    kernel[lambda meta: (triton.cdiv(x.numel(), meta["block"]),)](x, y, x.numel(), factor, tl.float32, **options)
    return y


@torch.library.triton_op("tests::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return launch(torch.library.wrap_triton(scale), x, 2.0, block=8)


LAUNCHES = {
    "raw": lambda x, factor: launch(scale, x, factor, block=8),
    "autotuned": lambda x, factor: launch(tuned, x, factor),
    "with heuristics": lambda x, factor: launch(guessed, x, factor),
    "behind an operator": lambda x, factor: scaled(x),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_a_users_kernel_runs_once_a_call_on_the_calls_tensors(name):
    step, first = replayed(LAUNCHES[name]), ones(100)
    torch._dynamo.mark_dynamic(first, 0)
    assert counted(step, first, 0.5)["triton"] == 1
    for x in (ones(100), ones(300)):
        with last_launch(2) as wanted:
            LAUNCHES[name](x, 1.5)
        with last_launch(2) as got:
            y = step(x, 1.5)
        assert got == [*wanted[:3], x.data_ptr(), y.data_ptr()]
    assert step.stats.compiled == 1


def test_fused_work_keeps_its_place_around_a_users_kernel(cache):
    def step(x):
        y = x.sin() + 1
        scale[(1,)](x, y, 8, 2.0, tl.float32, 8)
        return y.cos() * 2

    assert counted(onerank.compile(step, fullgraph=True), ones(8))["triton"] == 3
    code = artifact_in(cache).members["program.py"].decode().partition("def step")[2]
    assert re.findall("region|launch_triton", code) == ["region", "launch_triton", "region"]


@pytest.mark.parametrize(
    "address",
    [
        lambda x: x.data_ptr(),
        lambda x: x.untyped_storage().data_ptr(),
        lambda x: x.__cuda_array_interface__,
        lambda x: torch.from_dlpack(x),
    ],
)
def test_any_other_use_of_an_address_is_refused(address):
    with pytest.raises(onerank.Error, match=r"test_launches.py:\d+.*custom_op"):
        replayed(address)(ones(2))


# Streams, events and pinned memory.


def wait_by_event(_):
    (event := torch.cuda.Event()).record()
    event.synchronize()


WAITS = {
    "stream": lambda _: torch.cuda.current_stream().synchronize(),
    "device": lambda _: torch.cuda.synchronize(),
    "accelerator": lambda _: torch.accelerator.current_stream().synchronize(),
    "event": wait_by_event,
    "item": lambda x: x[0].item(),
}


@pytest.mark.parametrize("name", WAITS)
def test_the_host_reads_a_copy_only_after_the_wait_for_it(name, cache):
    def step(x):
        copy = x.to("cpu", non_blocking=True)
        WAITS[name](x)
        return copy * 2

    assert_counts_as_eager("syncs", step, ones(4))
    code = artifact_in(cache).members["program.py"].decode()
    assert re.search(r"_to_copy.*(synchronize|_local_scalar_dense).*mul", code, re.DOTALL)


@pytest.mark.parametrize("kinds", [(torch.cuda.Stream, torch.cuda.Event), (torch.Stream, torch.Event)])
def test_waits_for_a_prefetch_are_kept(kinds):
    side, ready = kinds[0]("cuda"), kinds[1]()
    ready.record(side)

    def step(x):
        torch.cuda.current_stream().wait_stream(side)
        torch.cuda.current_stream().wait_event(ready)
        x.record_stream(torch.cuda.current_stream())
        return x * isinstance(side, torch.Stream)

    assert_counts_as_eager("waits", step, ones(4))


def test_work_meant_for_another_stream_is_ordered_against_it():
    outer = torch.cuda.Stream()

    def step(x):
        with torch.cuda.stream(outer):
            y = x.sin()
        with torch.cuda.stream(torch.cuda.Stream()):
            return y.cos()

    calls = re.findall(r"invoke\((.*)\)|aten\.(\w+)", str(replayed(step).capture(ones(4))))
    assert list(map("".join, calls)) == [
        "current_stream(), 'wait_stream', cuda_stream0",
        "sin",
        "x_, 'record_stream', current_stream()",
        "cuda_stream0, 'wait_stream', current_stream()",
        "cos",
    ]
    assert counted(replayed(step), ones(4))["waits"] == 2


@both_backends
def test_memory_that_another_stream_may_read_is_not_reused(backend):
    """In eager both tensors belong to `side`, whose later work is ordered after whatever reads them."""
    side = torch.cuda.Stream()

    def step(x):
        with torch.cuda.stream(side):
            return x.sin() * 2

    def is_reused(tensors, stream):
        address, size = tensors[0].data_ptr(), tensors[0].numel()
        with runtime.listening(record=lambda event, _: (events.append(event), runtime.set_pending(event, True))):
            tensors.clear()
        with torch.cuda.stream(stream):
            return address in [each.data_ptr() for each in [ones(size) for _ in range(8)]]

    with torch.cuda.stream(side):
        given, events = [ones(2**22)], []
    made = [onerank.compile(step, backend=backend, fullgraph=True)(*given)]
    assert not is_reused(made, torch.cuda.current_stream()) and not is_reused(given, side)
    for event in events:
        runtime.set_pending(event, False)


def test_a_kernel_that_needs_more_shared_memory_than_the_gpu_has_is_not_stored(monkeypatch, caplog):
    stock = torch.cuda.get_device_properties
    monkeypatch.setattr(
        torch.cuda,
        "get_device_properties",
        lambda *device: stock(*device) if device else types.SimpleNamespace(shared_memory_per_block_optin=0),
    )
    assert counted(onerank.compile(lambda x: x.sin().sum(1), fullgraph=True), ones(4, 4096))["triton"] == 0
    assert "bytes of shared memory, and this GPU has 0" in caplog.text
    caplog.clear()


def test_pinned_memory_is_kept(cache):
    step = onerank.compile(
        lambda x: (x.pin_memory().cuda(non_blocking=True), torch.zeros(3, pin_memory=True) + 1), fullgraph=True
    )
    assert counted(step, torch.ones(3))["syncs"] == 0
    assert re.search(r"aten.pin_memory.*pin_memory=True", artifact_in(cache).members["program.py"].decode(), re.DOTALL)


@pytest.mark.parametrize(
    ("offence", "said"),
    [
        (lambda x: torch.cuda.current_stream().query(), "`query`"),
        (lambda x: torch.cuda.set_stream(torch.cuda.Stream()), "leaves another stream"),
        (lambda x: x.cpu().is_pinned(), "whether it is pinned"),
        (lambda x: torch.cuda.manual_seed(1), "Seed the generator outside"),
        (lambda x: torch.cuda.set_rng_state(x.cpu().byte()), "not taken in the step"),
        (lambda x: x.to("cuda:1"), "one device a rank"),
        (lambda x: torch.cuda.set_device(1), "current device"),
    ],
)
def test_refusals(offence, said):
    with pytest.raises(onerank.Error, match=said):
        replayed(offence)(ones(4))
    assert torch.cuda.current_device() == 2


# Devices, flags and generators.


@pytest.mark.parametrize("move", [lambda x, _: x.to("cuda:2"), lambda x, _: x.cuda(2), lambda x, where: x.to(where)])
def test_a_program_that_names_a_device_does_not_serve_another(move):
    step = replayed(move)
    assert [step(ones(2), "cuda:2").device.index for _ in range(3)] == [2] * 3
    with torch.cuda.device(3), pytest.raises(onerank.Error, match="one device a rank"):
        step(ones(2), "cuda:2")


@both_backends
def test_one_program_serves_every_device(backend):
    for index in (1, 3):
        step = onerank.compile(lambda x, where: x.sin() + torch.ones(4).to(where), backend=backend, fullgraph=True)
        with torch.cuda.device(index):
            assert step(ones(4), f"cuda:{index}").device.index == index
    assert (step.stats.compiled, step.stats.loaded) == (0, 1)


def test_a_flag_changes_where_the_step_changes_it():
    seen, matmul = [], torch.backends.cuda.matmul

    @torch.library.custom_op("tests::note_flag", mutates_args=())
    def note_flag(x: torch.Tensor) -> torch.Tensor:
        seen.append(matmul.allow_tf32)
        return x.clone()

    note_flag.register_fake(torch.empty_like)

    def step(x):
        before, matmul.allow_tf32 = matmul.allow_tf32, True
        x = torch.ops.tests.note_flag(x)
        matmul.allow_tf32 = before
        return torch.ops.tests.note_flag(x)

    compiled = replayed(step)
    for outside in (False, False, False, True, False):
        matmul.allow_tf32 = outside
        compiled(ones(2))
        assert seen[-2:] == [True, outside] and matmul.allow_tf32 == outside


def test_a_stock_random_op_is_seeded_on_its_tensors_device():
    seeds = []

    @torch.library.custom_op("tests::noise", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
    def noise(x: torch.Tensor) -> torch.Tensor:
        seeds.append(torch.cuda.default_generators[1].initial_seed())
        return x.clone()

    noise.register_fake(torch.empty_like)

    def step(x):
        return torch.autograd.grad(
            checkpoint(lambda x: (x * torch.ops.tests.noise(x.detach())).sin(), x, use_reentrant=False).sum(), x
        )

    compiled, x = replayed(step), torch.ones(4, device="cuda:1", requires_grad=True)
    for seed in (1, 2, 1):
        torch.cuda.manual_seed_all(seed)
        compiled(x)
    assert seeds[0] == seeds[1] == seeds[4] != seeds[2] == seeds[3]


def test_a_process_may_move_to_another_gpu(tmp_path, monkeypatch):
    for index in (1, 2):
        monkeypatch.setenv("ONERANK_CACHE_DIR", str(tmp_path / str(index)))
        with torch.cuda.device(index):
            step = onerank.compile(lambda x: torch.cat([x, torch.ones(3, device="cuda")]).sin() * 2, fullgraph=True)
            assert step(ones(5)).device.index == index


def test_fsdp_moves_a_batch_that_is_still_on_the_host():
    model = fully_shard(nn.Linear(8, 8), mesh=init_device_mesh("cuda", (4,)))
    replayed(lambda model, x: model(x).sum().backward())(model, torch.ones(4, 8))
    assert model.weight.grad.device.index == 2


# Waits for the device, and kernels.


@both_backends
def test_dropout_does_not_wait_for_the_device(backend):
    sharded = torch.distributed.tensor.ones(64, device_mesh=init_device_mesh("cuda", (4,)))
    step = onerank.compile(
        lambda *tensors: [F.dropout(F.dropout(each)) for each in tensors], backend=backend, fullgraph=True
    )
    assert counted(step, ones(64), sharded)["syncs"] == 0


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    ("name", "options"), [("AdamW", {"fused": True}), ("AdamW", {}), ("SGD", {"weight_decay": 0.1}), ("RMSprop", {})]
)
def test_a_training_step_does_not_wait_for_the_device(name, options, sharded):
    model = fully_shard(mlp(), mesh=init_device_mesh("cuda", (4,))) if sharded else mlp().cuda()
    optimizer, step = getattr(torch.optim, name)(model.parameters(), **options), replayed(train_step)
    for rate in (0.1, 0.2):
        optimizer.param_groups[0]["lr"] = rate
        assert counted(step, model, optimizer, ones(4, 8))["syncs"] == 0
    assert step.stats.compiled == 1 + (name == "RMSprop")


@pytest.mark.parametrize("options", [{"fused": True}, {}], ids=["fused", "foreach"])
def test_a_training_step_launches_no_more_than_eager(options):
    def step(model, optimizer, x):
        model(x).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    model = nn.Sequential(*(mlp() for _ in range(8))).cuda()
    arguments = model, torch.optim.AdamW(model.parameters(), **options), ones(4, 8)
    ours, eager = (counted(each, *arguments) for each in (onerank.compile(step, fullgraph=True), step))
    assert ours["launches"] + ours["triton"] <= eager["launches"] and ours["syncs"] == 0


def test_kernels_load_vectors_and_a_misaligned_call_runs_unfused(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    step, whole = onerank.compile(lambda a: F.silu(a) * 3, fullgraph=True), ones(2**22 + 8, dtype=torch.bfloat16)
    assert [counted(step, whole[start : start + 2**22])["triton"] for start in (0, 1, 8)] == [1, 0, 1]
    assert re.search(r"ld\.global\S*\.v[24]", "".join(path.read_text() for path in tmp_path.rglob("*.ptx")))


WARM_START = """
import sys, torch, onerank
step = onerank.compile(lambda x, index: x.cos()[index].softmax(1), backend=sys.argv[1])
step(torch.ones(8, 64, device="cuda"), torch.zeros(3, dtype=torch.long, device="cuda"))
print(step.stats.compiled, any(name.startswith(("triton", "torch._inductor")) for name in sys.modules))
"""


@both_backends
def test_an_artifact_loads_with_no_compiler_and_only_on_its_own_architecture(backend, cache):
    python("-c", WARM_START, backend)
    assert not re.search(rb"/site-packages/|/tmp/|cuda:\d", b"".join(artifact_in(cache).members.values()))
    assert python("-c", WARM_START, backend, PATH="", ONERANK_COMPILE="never").stdout.split() == ["0", "False"]
    other = python("-c", WARM_START, backend, STAND_IN_MAJOR=8, ONERANK_COMPILE="never", check=False)
    assert "gpu: sm_90 -> sm_80" in other.stderr


def test_precompile_needs_only_one_gpu(tmp_path):
    (tmp_path / "job.py").write_text("""
import os, torch, torch.distributed as dist, onerank
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
onerank.compile(lambda x: x + dist.get_rank(), backend="eager")(torch.ones(3, device="cuda"))
""")
    done = python("-m", "onerank", "precompile", "--world-size=8", tmp_path / "job.py", STAND_IN_GPUS=1)
    assert "1 program for 8 ranks" in done.stdout and "7" in done.stdout.splitlines()[-1]
