"""Grouped matrix products whose offsets stay on the GPU, against a loop over the groups."""

import pytest
import torch
import torch.distributed as dist
from stand_in import runtime, values
from support import assert_same
from test_experts import grouped, looped, with_gradients
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import onerank
from onerank.ops import grouped_mm

ROUTINGS = [[3, 6, 9, 24], [0, 5, 5, 16], [0] * 4]


def shapes(form, inner, outer):
    """For 4 groups that divide a length of 24."""
    return {
        "2x3": ((24, inner), (4, inner, outer)),
        "3x2": ((4, outer, inner), (inner, 24)),
        "2x2": ((inner, 24), (24, outer)),
    }[form]


def operand(shape, is_column_major=False):
    tensor = (torch.randn(shape) / 3).bfloat16()
    return (tensor.mT.contiguous().mT if is_column_major else tensor).cuda().requires_grad_()


def offsets(ends):
    return torch.tensor(ends, dtype=torch.int32).cuda()


@pytest.fixture(autouse=True, scope="module")
def strict_kernel():
    """The stock kernel, with the demands that it makes only on a real GPU, and NaN wherever it need not write."""

    def strictly(a, b, ends, stock=grouped_mm.stock_grouped_mm):
        assert a.ndim == 2 and (a.stride(1) == 1 if b.ndim == 3 else a.stride(0) == b.stride(1) == 1)
        out = stock(a, b, ends)
        if b.ndim == 3:
            return out.masked_fill_((torch.arange(len(a), device="cuda") >= ends[-1])[:, None], torch.nan)
        return out.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], torch.nan)

    with values.computed(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(grouped_mm, "stock_grouped_mm", strictly)
        yield


def assert_right_with_no_sync(step, a, b):
    for ends in map(offsets, ROUTINGS):
        assert_same(step(a, b, ends), with_gradients(looped, a, b, ends.cpu()), 0.05)
    assert runtime.counted(step, a, b, ends)["syncs"] == 0


@pytest.mark.parametrize("is_column_major", [False, True])
@pytest.mark.parametrize("widths", [(16, 8), (7, 10)], ids=str)
@pytest.mark.parametrize("form", ["2x3", "3x2", "2x2"])
def test_every_form_and_layout(form, widths, is_column_major):
    a, b = (operand(shape, is_column_major) for shape in shapes(form, *widths))
    assert_right_with_no_sync(onerank.compile(grouped, backend="eager", fullgraph=True), a, b)


def test_fused():
    assert_right_with_no_sync(onerank.compile(grouped, fullgraph=True), *map(operand, shapes("2x3", 16, 8)))


def test_no_rows():
    a, b, ends = operand((0, 8)), operand((4, 8, 8)), offsets([0] * 4)
    out, of_a, of_b = onerank.compile(grouped, backend="eager", fullgraph=True)(a, b, ends)
    assert out.shape == of_a.shape == (0, 8) and not of_b.any()


@pytest.mark.parametrize(("form", "backend"), [("2x3", "inductor"), ("2x3", "eager"), ("3x2", "eager")])
def test_a_rank_with_the_later_experts(form, backend):
    def own_part(product, a, b, ends):
        out = product(a, b, ends)
        return [out.detach(), *torch.autograd.grad(out.sin().sum(), (a, b))]

    def sharded(a, b, ends):
        placed = (DTensor.from_local(each, mesh, [Shard(0) if each.ndim == 3 else Replicate()]) for each in (a, b))
        return torch._grouped_mm(*placed, ends).to_local()

    def with_idle_experts(a, b, ends):
        return looped(*(torch.cat([each * 0, each]) if each.ndim == 3 else each for each in (a, b)), ends.cpu())

    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        mesh = init_device_mesh("cuda", (2,))
        a, b = (operand((2, *shape[1:]) if len(shape) == 3 else shape) for shape in shapes(form, 16, 8))
        step = onerank.compile(lambda *args: own_part(sharded, *args), backend=backend, fullgraph=True)
        for ends in map(offsets, ROUTINGS):
            assert_same(step(a, b, ends), own_part(with_idle_experts, a, b, ends), 0.05)
        assert runtime.counted(step, a, b, ends)["syncs"] == 0
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("ends", [[3, 2, 9, 24], [-1, 6, 9, 24], [3, 6, 9, 25]], ids=str)
def test_bad_offsets_fail_and_reach_no_kernel(ends, monkeypatch):
    step, (a, b) = onerank.compile(grouped, backend="eager", fullgraph=True), map(operand, shapes("2x3", 16, 8))
    with pytest.raises(RuntimeError, match="offsets must never decrease"):
        step(a, b, offsets(ends))
    monkeypatch.setattr(grouped_mm, "assert_on_device", lambda *_: None)  # on a GPU the host goes on meanwhile
    bounds = torch.ops.onerank.gpu_group_bounds(offsets(ends), 24).tolist()
    assert bounds == sorted(bounds) and bounds[0] == 0 and bounds[-1] <= 24


def test_in_float32_the_host_names_the_bad_offset():
    a, b = (operand(shape).float() for shape in shapes("2x3", 16, 8))
    with pytest.raises(onerank.Error, match=r"offs\[1\] is 2"):
        onerank.compile(grouped, backend="eager", fullgraph=True)(a, b, offsets([3, 2, 9, 24]))
