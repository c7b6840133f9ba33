"""The parts of `check.py`: `parts.py NAME`. The reference is an unsharded model in eager, on the same GPU."""

import os
import statistics
import sys
import time

import decoder
import torch
import torch.distributed as dist
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import onerank

ON_STAND_IN = bool(os.environ.get("CUDA_STAND_IN"))


def compare(got, wanted, tolerance=1e-3):
    got = tree_map_only(DTensor, DTensor.full_tensor, got)
    if not ON_STAND_IN:
        torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, check_device=False)


def small_model():
    torch.manual_seed(0)
    return decoder.Decoder(1 if ON_STAND_IN else 2, width=64, hidden=96).cuda()


def train_step(model, optimizer, text):
    logits = model(text[:, :-1])
    logits = logits.full_tensor() if isinstance(logits, DTensor) else logits
    loss = F.cross_entropy(logits.float().flatten(0, 1), text[:, 1:].flatten())
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    gradients = [each.grad for each in model.parameters()]
    optimizer.zero_grad()
    return loss.detach(), gradients


def trained(model, step, **options):
    """The loss and gradients of each step, and the last weights."""
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-4, **options)
    texts = torch.randint(decoder.VOCABULARY, (3, 4, decoder.LENGTH + 1), generator=torch.Generator().manual_seed(1))
    return [step(model, optimizer, text) for text in texts.cuda()], [each.detach() for each in model.parameters()]


def compare_training(shard, backend="inductor", **options):
    wanted, step = trained(small_model(), train_step), onerank.compile(train_step, backend=backend, fullgraph=True)
    compare(trained(shard(small_model()), step, **options), wanted)
    return step


def in_blocks(model, mesh):
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def training():
    compare_training(lambda model: model, "eager")
    print(compare_training(lambda model: model, fused=True).stats)


def nccl():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)

    def collectives(x):
        dist.all_reduce(total := x.sin())
        dist.all_gather_into_tensor(gathered := torch.empty_like(x), total + 1)
        dist.reduce_scatter_tensor(scattered := torch.empty_like(x), gathered * 2)
        dist.all_to_all_single(exchanged := torch.empty_like(x), scattered.cos())
        return exchanged

    x = torch.randn(4096, device="cuda")
    compare(onerank.compile(collectives, fullgraph=True)(x), collectives(x))
    compare_training(lambda model: in_blocks(model, init_device_mesh("cuda", (1,))))


def on_gloo(shard, **options):
    dist.init_process_group("cpu:gloo,cuda:gloo")  # under plain "gloo", a mesh would make NCCL groups
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    dist.all_reduce(
        programs := torch.tensor(compare_training(lambda model: shard(model, mesh), **options).stats.compiled)
    )
    assert programs == 1, f"{programs} programs"


def tensor_parallel():
    on_gloo(decoder.parallelize)


def fully_sharded():
    on_gloo(in_blocks, fused=True)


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
    compare(drawn(masked, x.detach()), drawn(masked, x.detach().cpu(), "eager"), 1e-6)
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
        compare(step(*arguments), with_gradients(in_a_loop)(*arguments), 5e-2)


def flex():
    def fused(query, key, slopes, document):
        mask = create_block_mask(lambda b, h, q, k: (q >= k) & (document[q] == document[k]), None, None, 256, 256)
        return flex_attention(query, key, key, lambda s, b, h, q, k: s - slopes[h] * (q - k), mask, enable_gqa=True)

    def dense(query, key, slopes, document):
        distance = torch.arange(256, device="cuda")[:, None] - torch.arange(256, device="cuda")
        hidden = (distance < 0) | (document[:, None] != document)
        bias = (-slopes[:, None, None] * distance).masked_fill(hidden, -torch.inf)
        return F.scaled_dot_product_attention(query, key, key, bias, enable_gqa=True)

    query, key = (torch.randn(1, heads, 256, 64, device="cuda", requires_grad=True) for heads in (4, 2))
    compiled, slopes = onerank.compile(fused, fullgraph=True), torch.rand(4, device="cuda") / 8
    for length in (50, 200):
        outputs = [each(query, key, slopes, torch.arange(256, device="cuda") // length) for each in (compiled, dense)]
        compare(*((each, torch.autograd.grad(each.sin().sum(), (query, key))) for each in outputs), 1e-2)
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

    compiled, whole = onerank.compile(step, fullgraph=True), torch.randn(2**22 + 1, device="cuda")
    for x in (whole[:-1], whole[1:]):  # aligned, then not
        compare(compiled(x), step(x))


def timing(prepare):
    """A bfloat16 training step of a model of about 1B parameters, on 8,192 tokens."""
    decoder.HEAD, decoder.LENGTH, decoder.VOCABULARY = (16, 16, 64) if ON_STAND_IN else (128, 2048, 32000)
    with torch.device("cuda"):
        model = (decoder.Decoder(1, 32, 32) if ON_STAND_IN else decoder.Decoder(18, 2048, 5632)).bfloat16()
        text = torch.randint(decoder.VOCABULARY, (4, decoder.LENGTH + 1))
    optimizer, step, times = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), prepare(model), []
    for _ in range(12):
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        loss = step(model, optimizer, text)[0].item()
        times.append(time.perf_counter() - started)
    size, peak = sum(each.numel() for each in model.parameters()), torch.cuda.max_memory_allocated()
    print(
        f"{size / 1e9:.2f}B parameters, first step {times[0]:.1f} s, "
        f"a step {1000 * statistics.median(times[2:]):.1f} ms, "
        f"peak {peak / 2**30:.2f} GiB, last loss {loss:.3f}"
    )


def timing_eager():
    timing(lambda model: train_step)


def timing_onerank():
    timing(lambda model: onerank.compile(train_step, fullgraph=True))


def timing_torch_compile():
    def by_block(model):
        for layer in model.layers:
            layer.compile()
        return train_step

    timing(by_block)


if __name__ == "__main__":
    torch.cuda.set_device(0)
    torch.manual_seed(0)
    if ON_STAND_IN:
        torch.backends.cuda.enable_cudnn_sdp(False)
    globals()[sys.argv[1]]()
    if dist.is_initialized():
        dist.destroy_process_group()
