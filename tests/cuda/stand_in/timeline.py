"""Simulates an H100's timeline for a step that really runs, while no kernel does. docs/gpus.md has the model."""

import collections
import contextlib
import dataclasses
import gc
import math
import re
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from onerank._torch.eager_kernels import intercepted
from stand_in import runtime, sources

MEMORY_RATE, FLOP_RATE, LAUNCH_SECONDS = 3e12, 700e12, 2e-6
WITHIN_HOST_RATE, ACROSS_HOSTS_RATE, COLLECTIVE_SECONDS = 300e9, 120e9, 20e-6
HOST = 8  # neighbouring ranks

# Ops go by their names, without a trailing underscore.
ATTENTION = "_scaled_dot_product"
PRODUCTS = {"mm": "self", "bmm": "self", "_scaled_mm": "self", "addmm": "mat1", "baddbmm": "batch1"}  # the left factor
OVERWRITES = {"copy", "fill", "zero", "_foreach_copy", "_foreach_zero"}  # these do not read what they write
LOOKUPS = {"gather", "index", "index_select", "nll_loss_forward"}  # these read only as many elements as they give
SCATTERS = {"scatter", "scatter_add", "index_put", "_index_put_impl", "index_add", "index_copy"}


@dataclasses.dataclass(frozen=True)
class Costs:
    """Of one step. The times and bytes are simulated, and the rest is counted."""

    step_ms: float
    exposed_communication_ms: float  # how much shorter the step would be if collectives took no time
    moved_bytes: int  # by all but matrix products, attention and collectives
    launches: int  # of kernels, copies and collectives
    syncs: int
    peak_bytes: int
    moved_by_op: dict[str, int]


@contextlib.contextmanager
def first_of(ranks):
    """Enter it first. This process is then rank 0 of a job whose groups are NCCL's, and no large tensor is touched.

    The default group goes by the name "fake", which tells onerank to wait for no peer.
    """

    def nccl(common, _):
        return dist.ProcessGroupNCCL(common.store, common.group_rank, common.group_size)

    runtime.variable("most_bytes").value = 2**16
    sources.keep()
    torch.cuda.set_device(0)
    dist.Backend.register_backend("fake", nccl, extended_api=True, devices=["cuda"])
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


def simulate(step):
    """Of a call after the third."""
    for _ in range(3):
        step()
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    counts, peak, timeline = runtime.counted(step), torch.cuda.max_memory_allocated(), Timeline()
    with timeline.noting():
        watched = runtime.counted(step)
    assert all(watched[name] == counts[name] for name in runtime.DEVICE_WORK), f"steps differ: {counts}, {watched}"
    assert timeline.products >= counts["products"], "an op that is not among PRODUCTS calls cuBLAS"
    return Costs(
        step_ms=timeline.seconds() * 1e3,
        exposed_communication_ms=(timeline.seconds() - timeline.seconds(with_collectives=False)) * 1e3,
        moved_bytes=timeline.moved.total(),
        launches=sum(counts[name] for name in runtime.DEVICE_WORK),
        syncs=counts["syncs"],
        peak_bytes=peak,
        moved_by_op=dict((+timeline.moved).most_common()),
    )


def span(tensor):
    """Its bytes, with a broadcast element counted once."""
    return tensor.element_size() * math.prod(size for size, step in zip(tensor.shape, tensor.stride()) if step)


def spans(things):
    return [span(each) for each in tree_leaves(things) if torch.is_tensor(each) and each.is_cuda]


def flops_of(name, named, result):
    if name.startswith(ATTENTION):
        forward = 4 * named["query"].numel() * named["key"].size(-2) / (2 if named.get("is_causal") else 1)
        return forward * (2.5 if name.endswith("backward") else 1)
    each = 1 if name == "_scaled_mm" else 2  # float8 runs at twice the rate
    return each * result.numel() * named[PRODUCTS[name]].size(-1) if name in PRODUCTS else 0


def bytes_of(name, op, named, result):
    """What the op's own kernels read and write. An op that it calls, such as `zero_`, counts by itself."""
    changed = [formal for formal in op._schema.arguments if formal.alias_info and formal.alias_info.is_write]
    written = spans([named.get(formal.name) for formal in changed] if changed else result)
    unread = [formal.name for formal in changed if formal.is_out or name in OVERWRITES]
    read = spans([each for key, each in named.items() if key not in unread])
    if name in LOOKUPS:
        return sum(read[1:]) + 2 * sum(written)
    if name in SCATTERS:
        return 2 * sum(read[1:])
    if name == "nll_loss_backward":
        return 2 * span(named["target"])
    return sum(read) + sum(written)


def block_bytes(address):
    """From an address to the end of the allocator's block."""
    for segment in torch.cuda.memory_snapshot():
        end = segment["address"]
        for block in segment["blocks"] if 0 <= address - end < segment["total_size"] else ():
            if address < (end := end + block["size"]):
                return end - address
    return 0


class Timeline:
    """Notes what a step gives to the device, in order, and then plays it."""

    def __init__(self):
        self.notes = []
        self.moved = collections.Counter()  # bytes, by op
        self.charged = self.products = 0  # launches that some op has paid for, and those of them paid in FLOPs
        self.in_attention, self.within_host = False, groups_within_host()
        self.spans = {}  # of the tensors whose addresses were taken since the last Triton launch
        self.events = set()  # since the last sync. The host is ahead, so none is done

    def kernel(self, name, stream, launches, size, flops):
        self.moved[name] += 0 if flops else size
        self.notes.append(("kernel", stream, max(size / MEMORY_RATE, flops / FLOP_RATE) + launches * LAUNCH_SECONDS))

    def uncharged(self):
        return sum(runtime.variable(name).value for name in ("launches", "products", "copies")) - self.charged

    def aten(self, op, real, args, kwargs):
        if self.in_attention:
            return real()
        name, before = op.overloadpacket.__name__.rstrip("_"), self.uncharged()
        self.in_attention = name.startswith(ATTENTION)
        try:
            result = real()
        finally:
            self.in_attention = False
        if launches := self.uncharged() - before:
            self.charged += launches
            self.products += launches * (name in PRODUCTS)
            named = runtime.by_name(op, args, kwargs)
            size, flops = bytes_of(name, op, named, result), flops_of(name, named, result)
            self.kernel(name, runtime.current_stream(), launches, size, flops)
        return result

    def triton(self, handle, addresses, stream, *_):
        """Each load or store moves at most one element for each point of the kernel's loops, and no tensor twice."""
        kernel, size = sources.kernels[handle], 0
        assert "tl.dot(" not in kernel.source, "the FLOPs of a Triton kernel are not modelled"
        numbers = {name: int.from_bytes(data, "little") for name, data in kernel.arguments(addresses).items()}
        loops = [number for name, number in numbers.items() if name.endswith("numel")]
        for name, kind in kernel.parameters.items():
            if kind.startswith("*"):
                whole = self.spans.get(numbers[name]) or block_bytes(numbers[name])
                uses = [len(re.findall(rf"tl\.{how}\({name}\b", kernel.source)) for how in ("load", r"(?:st|atom)\w+")]
                each = math.prod(loops) * sources.width(kind) if loops else whole
                size += sum(min(whole, count * each) for count in uses) or whole
        self.spans.clear()
        self.kernel("triton", stream, 1, size, 0)

    def collective(self, *words):
        call = runtime.Collective(*words)
        assert call.kind not in ("send", "receive"), "the time of a send or a receive is not modelled"
        passes = {"all_gather": call.size, "all_reduce": 2}.get(call.kind, 1)
        wire = passes * call.nbytes * (call.size - 1) / call.size
        rate = WITHIN_HOST_RATE if call.group in self.within_host else ACROSS_HOSTS_RATE
        self.notes.append(("collective", call.stream, call.group, COLLECTIVE_SECONDS + wire / rate))

    def record(self, event, stream):
        self.events.add(event)
        runtime.set_pending(event, True)
        self.notes.append(("record", event, stream))

    def sync(self, clock=None):
        while self.events:
            runtime.set_pending(self.events.pop(), False)
        self.notes.append(("sync", clock))

    @contextlib.contextmanager
    def noting(self):
        def data_ptr(tensor, stock=torch.Tensor.data_ptr):
            address = stock(tensor)
            self.spans[address] = max(self.spans.get(address, 0), span(tensor))
            return address

        handlers = {"launch": self.triton, "collective": self.collective, "record": self.record}
        handlers |= {"wait": lambda event, stream: self.notes.append(("wait", stream, event))}
        handlers |= dict.fromkeys(("sync_stream", "sync_event", "sync_device"), self.sync)
        self.charged = self.uncharged()
        with (
            intercepted(self.aten),
            runtime.listening(**handlers),
            mock.patch.object(torch.Tensor, "data_ptr", data_ptr),
        ):
            yield
            self.sync()
        assert not self.uncharged(), f"{self.uncharged()} launches came from no known op, so their cost is unknown"

    def seconds(self, with_collectives=True):
        clocks, host = collections.defaultdict(float), 0.0  # of streams, events and groups
        for note in self.notes:
            match note:
                case "kernel", stream, seconds:
                    clocks[stream] = max(clocks[stream], host) + seconds
                case "collective", stream, group, seconds if with_collectives:
                    clocks[stream] = clocks[group] = max(clocks[stream], clocks[group], host) + seconds
                case "record", event, stream:
                    clocks[event] = clocks[stream]
                case "wait", stream, event:
                    clocks[stream] = max(clocks[stream], clocks[event])
                case "sync", clock:
                    host = max([host, *clocks.values()]) if clock is None else max(host, clocks[clock])
        return host


def groups_within_host():
    """NCCL is not told a group's ranks, so each group shows which is its own by a collective."""
    found = set()
    with runtime.listening(collective=lambda *words: found.add(runtime.Collective(*words).group)):
        for group, ranks in dist.distributed_c10d._world.pg_group_ranks.items():
            if 0 in ranks and max(ranks) < HOST:
                dist.all_reduce(torch.zeros(1, device="cuda"), group=group)
    return found
