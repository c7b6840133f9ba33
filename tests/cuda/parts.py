"""The parts of `check.py`, as one rank runs them: `parts.py NAME`. The reference is eager, if possible unsharded."""

import contextlib
import datetime
import os
import random
import sys
import time
from unittest import mock

import comparing
import decoder
import stand_in
import torch
import torch.distributed as dist
import torch.nn.functional as F
import triton
import triton.language as tl
from comparing import compare, small_model, train_step, trained
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import onerank
from onerank import settings
from onerank.lower.passes import wide_gradients
from onerank.lower.passes.losses import chunking, loops
from onerank.runtime import packing

RANK, RANKS = (int(os.environ.get(name, usual)) for name, usual in (("RANK", 0), ("WORLD_SIZE", 1)))
MAY_COMPILE = os.environ.get("ONERANK_COMPILE") != "never"
KEPT = []  # until the process ends


def join(**options):
    """Ranks that share a GPU cannot use NCCL. Under plain "gloo", a mesh would make NCCL groups."""
    backend = "nccl" if torch.cuda.device_count() >= RANKS else "cpu:gloo,cuda:gloo"
    dist.init_process_group(backend, f"file://{os.environ['CHECK_STORE']}", rank=RANK, world_size=RANKS, **options)
    return DeviceMesh.from_group(dist.group.WORLD, "cuda")


def assert_one_program(step):
    programs = torch.tensor(step.stats.compiled, device="cuda")
    if dist.is_initialized():
        dist.all_reduce(programs)
    assert programs == MAY_COMPILE and step.stats.compiled + step.stats.loaded, f"{programs} programs, {step.stats}"


def compare_training(shard, backend="inductor", wanted=None, tolerance=1e-4, **options):
    step = onerank.compile(train_step, backend=backend, fullgraph=True)
    compare(trained(shard(small_model()), step, **options), wanted or trained(small_model(), train_step), tolerance)
    assert_one_program(step)


def in_blocks(model, mesh, **options):
    for each in (*model.layers, model):
        fully_shard(each, mesh=mesh, **options)
    return model


def training():
    compare_training(lambda model: model, "eager")
    compare_training(lambda model: model, fused=True)


def module():
    """Its backward pass runs on autograd's thread, and here on another stream than the default."""
    wanted = trained(small_model(), train_step)
    with torch.cuda.stream(torch.cuda.Stream()):
        compiled = onerank.compile(model := small_model(), fullgraph=True)
        compare(trained(model, lambda _, *others: train_step(compiled, *others)), wanted)
    assert_one_program(compiled)


def in_parts():
    """Autograd's thread runs each checkpointed layer again."""

    def step(model, optimizer, text):
        random.random()
        return train_step(model, optimizer, text)

    def checkpointed(layer, forward):
        layer.forward = lambda *args: (random.random(), checkpoint(forward, *args, use_reentrant=False))[1]

    model, compiled = small_model(), onerank.compile(step)
    for layer in model.layers:
        checkpointed(layer, layer.forward)
    compare(trained(model, compiled), trained(small_model(), train_step))
    assert compiled.stats.in_parts == 3, compiled.stats


def collectives():
    def exchange(x):
        dist.all_reduce(total := x.sin())
        dist.all_gather_into_tensor(gathered := x.new_empty(RANKS * len(x)), total + x)
        dist.reduce_scatter_tensor(scattered := torch.empty_like(x), gathered * 2)
        dist.all_to_all_single(exchanged := torch.empty_like(x), scattered.cos())
        sizes = [8 * (1 + (dist.get_rank() + each) % 2) for each in range(RANKS)]
        dist.all_to_all_single(uneven := x.new_empty(sum(sizes)), exchanged[: sum(sizes)] + 1, sizes, sizes)
        dist.broadcast(first := exchanged * 3, 0)
        return uneven * 2, first + 1

    mesh, x = join(), torch.randn(RANKS, 4096)[RANK].cuda()
    compare(onerank.compile(exchange, fullgraph=True)(x), exchange(x))
    compare_training(lambda model: in_blocks(model, mesh), "eager", splits_batch=True)


def ddp():
    join()
    compare_training(DistributedDataParallel, splits_batch=True)


def fully_sharded():
    mesh = join()
    compare_training(lambda model: in_blocks(model, mesh), splits_batch=True, fused=True)


def mixed_precision():
    def shard(model):
        return in_blocks(model, mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))

    mesh = join()
    wanted = trained(shard(small_model()), train_step, splits_batch=True)
    compare_training(shard, wanted=wanted, tolerance=5e-2, splits_batch=True)


def precompiled():
    """In bfloat16 and with cuDNN on, so that the choice of attention kernel depends on the GPU."""

    def model():
        return in_blocks(small_model(), mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))

    torch.backends.cudnn.enabled = True
    torch.backends.cuda.enable_cudnn_sdp(True)
    mesh, step = join(), onerank.compile(train_step, fullgraph=True)
    compare(*(trained(model(), each, splits_batch=True) for each in (step, train_step)), 5e-2)
    assert_one_program(step)


def large_tensors():
    """All that only large tensors get, on small ones: a loss in chunks, float32 gradients, and unpacked messages."""

    def model():
        torch.manual_seed(0)
        decoder.VOCABULARY, decoder.LENGTH = 96, 66
        model = decoder.Decoder(1, 16, 24).cuda()
        model.scores.weight = model.tokens.weight
        return in_blocks(model, mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))

    mesh, step = join(), onerank.compile(train_step, fullgraph=True)
    packing.SENT_ALONE_BYTES = wide_gradients.SENT_ALONE_BYTES = 768
    chunking._FEWEST_BYTES, loops._FEWEST_ROWS["cuda"] = 1, 64
    got, wanted = (trained(model(), each, splits_batch=True, fused=True) for each in (step, train_step))
    compare(got, wanted, 5e-2)
    code = b"".join(path.read_bytes() for path in settings.cache_dir().glob("*.onerank"))
    assert all(each in code for each in (b"in_chunks(", b"wide_mm", b"grad_scale=")), "a pass did not apply"


def tensor_parallel():
    mesh = join()
    compare_training(lambda model: decoder.parallelize(model, mesh))


def cuda_graphs():
    """Against the same step without them, since eager draws other masks. The groups are destroyed while they live."""

    def model():
        model = small_model()
        for layer in model.layers:
            layer.register_forward_hook(with_dropout)
        return in_blocks(model, mesh)

    def with_dropout(_layer, _arguments, result):
        return F.dropout(result, 0.1)

    def scheduled(step):
        def call(model, optimizer, text):
            optimizer.param_groups[0]["lr"] *= 0.8
            return step(model, optimizer, text)

        return call

    mesh, replay = join(), torch.cuda.CUDAGraph.replay
    for backend, fused in (("eager", None), ("inductor", True)):
        steps = [
            onerank.compile(train_step, backend=backend, fullgraph=True, mode=each)
            for each in ("reduce-overhead", None)
        ]
        with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as replays:
            compare(*(trained(model(), scheduled(each), splits_batch=True, calls=4, fused=fused) for each in steps))
        assert replays.call_count == 3, f"4 calls made {replays.call_count} replays"
        replays.reset_mock()
        KEPT.append(steps)


def lone_compile():
    """One rank compiles for longer than the group's timeout, while the other is within the program and past it."""

    def total(x, is_slow):
        if is_slow:
            time.sleep(10)
        dist.all_reduce(x := x + 1)
        return x

    join(timeout=datetime.timedelta(seconds=120))
    step, x = onerank.compile(total, backend="eager", fullgraph=True), torch.ones(4, device="cuda")
    step(x, False), torch.cuda.synchronize()
    dist.group.WORLD._get_backend(x.device).set_timeout(datetime.timedelta(seconds=4))
    dist.all_reduce(found := step(x, RANK == 1))
    compare(found, x * 2 * RANKS**2)


def dropout():
    def masked(x):
        return F.dropout(x, 0.25), torch.rand_like(x)

    def drawn(fn, x, backend="inductor"):
        torch.manual_seed(1)
        return onerank.compile(fn, backend=backend, fullgraph=True)(x)

    def attention(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    def gradient(block):
        return lambda x: torch.autograd.grad(block(x).square().sum(), x)

    x = torch.randn(2, 2, 64, 64, device="cuda", requires_grad=True)
    for backend in ("eager", "inductor"):
        compare(drawn(masked, x.detach(), backend), drawn(masked, x.detach().cpu(), "eager"), 1e-6)
    recomputed = gradient(lambda x: checkpoint(attention, x, use_reentrant=False))
    compare(drawn(recomputed, x, "eager"), drawn(gradient(attention), x, "eager"))


def grouped_matmul():
    edges = [0, 5, 5, 43, 64]

    def in_a_loop(a, b, _):
        return torch.cat([a[start:end] @ each for each, start, end in zip(b, edges, edges[1:])])

    def with_gradients(product):
        return lambda a, b, ends: (y := product(a, b, ends), torch.autograd.grad(y.float().sum(), (a, b)))

    b = torch.randn(4, 32, 16, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    for a in (b.new_empty(64, 32).normal_(), b.new_empty(32, 64).normal_().T):
        arguments = a.requires_grad_(), b, torch.tensor(edges[1:], dtype=torch.int32).cuda()
        step = onerank.compile(
            with_gradients(lambda a, b, ends: torch._grouped_mm(a, b, ends)), backend="eager", fullgraph=True
        )
        compare(step(*arguments), with_gradients(in_a_loop)(*arguments), 1e-2)


def flex():
    size, width, heads = (160, 16, 2) if stand_in.IS_ACTIVE else (256, 64, 4)

    def fused(query, key, slopes, document):
        mask = create_block_mask(lambda b, h, q, k: (q >= k) & (document[q] == document[k]), None, None, size, size)
        return flex_attention(query, key, key, lambda s, b, h, q, k: s - slopes[h] * (q - k), mask, enable_gqa=True)

    def dense(query, key, slopes, document):
        distance = torch.arange(size, device="cuda")[:, None] - torch.arange(size, device="cuda")
        hidden = (distance < 0) | (document[:, None] != document)
        bias = (-slopes[:, None, None] * distance).masked_fill(hidden, -torch.inf)
        return F.scaled_dot_product_attention(query, key, key, bias, enable_gqa=True)

    query, key = (torch.randn(1, each, size, width, device="cuda", requires_grad=True) for each in (heads, heads // 2))
    compiled, slopes = onerank.compile(fused, fullgraph=True), torch.rand(heads, device="cuda") / 8
    for length in (70,) if stand_in.IS_ACTIVE else (50, 200):
        outputs = [each(query, key, slopes, torch.arange(size, device="cuda") // length) for each in (compiled, dense)]
        compare(*((each, torch.autograd.grad(each.sin().sum(), (query, key))) for each in outputs), 1e-3)
    assert compiled.stats.compiled <= 1


@triton.autotune([triton.Config({"block": 256}), triton.Config({"block": 1024})], ["count"])
@triton.jit
def squares(source, target, count, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    value = tl.load(source + at, at < count)
    tl.store(target + at, value * value, at < count)


def kernels_and_streams():
    side = torch.cuda.Stream()

    def step(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            squares[lambda meta: (triton.cdiv(len(x), meta["block"]),)](x.sin() + 1, y := torch.empty_like(x), len(x))
        torch.cuda.current_stream().wait_stream(side)
        copy = (y.cos() * 2).to("cpu", non_blocking=True)
        torch.cuda.current_stream().synchronize()
        return copy + 1

    compiled, whole = (
        onerank.compile(step, fullgraph=True),
        torch.randn(2 ** (11 if stand_in.IS_ACTIVE else 22) + 1, device="cuda"),
    )
    for x in (whole[:-1], whole[1:]):  # aligned, then not
        compare(compiled(x), step(x))


@contextlib.contextmanager
def on_a_gpu():
    """The last one, for a job of one, since a forgotten device would pass for the first."""
    torch.cuda.set_device((RANK if RANKS > 1 else -1) % torch.cuda.device_count())
    torch.manual_seed(0)
    with contextlib.ExitStack() as stack:
        if stand_in.IS_ACTIVE:
            from stand_in import values

            stack.enter_context(values.computed())
        elif stand_in.FOLDER:  # `precompile --gpu`, for a job on the stand-in
            from stand_in import sources

            sources.record()
        yield
        torch.cuda.synchronize()
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    with on_a_gpu():
        globals()[sys.argv[1]]()
    print(f"{len(comparing.errors)} tensors, with relative errors up to {max(comparing.errors):.1e}")
