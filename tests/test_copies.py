"""The passes that spare copies and launches, on small graphs; then buckets and writes in place, with values."""

import pytest
import torch
import torch.distributed as dist
from cluster import on_ranks
from graphs import BACKWARD, BLOCK, DRAW, GATHER, Builder, aten, steps
from support import assert_matches_eager, assert_same, gradients, line, own_data, peak_bytes, replayed
from torch import nn
from torch.distributed.fsdp import fully_shard

from onerank.capture.ranks import fsdp_blocks
from onerank.graph import ir
from onerank.graph.ir import Op
from onerank.graph.verifier import verify
from onerank.lower.passes.buckets import bucket_collectives
from onerank.lower.passes.buffers import share_buffers
from onerank.lower.passes.foreach import join_launches
from onerank.lower.passes.needless_copies import drop_copies
from onerank.lower.passes.wide_gradients import widen_gradients
from onerank.runtime import packing
from onerank.runtime.groups import Group

CLONE = aten.clone.default


def after(each, graph):
    verify(found := each(graph), graph)
    return found


@pytest.mark.parametrize("obstacle", [None, "an input", "used later", "returned", "kept by a custom op", "as_strided"])
def test_a_copy_of_a_tensor_that_is_not_used_again_is_dropped(obstacle):
    build = Builder()
    source = build.x if obstacle == "an input" else build.add(aten.sin.default, build.x)
    outputs = [build.add(DRAW, source)] if obstacle == "kept by a custom op" else []
    build.write(copy := build.add(CLONE, source), build.y)
    if obstacle == "as_strided":
        outputs.append(view := build.view(copy))
        view.view.target, view.view.args = aten.as_strided.default, (copy, [4, 4], [4, 1], 0)
    outputs += {"used later": lambda: [build.add(aten.cos.default, source)], "returned": lambda: [source]}.get(
        obstacle, list
    )()
    assert ("clone" in steps(after(drop_copies, build.graph(copy, *outputs)))) == bool(obstacle)


@pytest.mark.parametrize("is_written", [False, True])
def test_a_collective_sends_the_source_of_a_copy_that_is_unchanged(is_written):
    build = Builder()
    copy = build.add(CLONE, build.x)
    build.write(*((build.x, build.y) if is_written else (build.y, build.x)))
    assert ("clone" in steps(after(drop_copies, build.graph(build.all_reduce(copy))))) == is_written


def test_a_source_that_is_still_to_be_sent_is_not_taken_over_by_a_later_copy():
    build = Builder()
    source = build.add(aten.sin.default, build.x)
    sent, changed = build.add(CLONE, source), build.add(CLONE, source)
    build.write(changed, build.y)
    found = after(drop_copies, build.graph(changed, build.all_reduce(sent)))
    assert steps(found) == "sin clone add_ all_reduce"
    assert found.ops[-1].args[0] is not found.ops[-2].args[0]


def test_an_overwritten_tensor_gives_way_to_the_new_one():
    build = Builder()
    old = build.add(aten.sin.default, build.x)
    before, view = build.add(aten.cos.default, old), build.view(old)
    build.ops.append(Op(aten.copy_.default, (old, new := build.all_reduce(build.y)), results=[None], written=(old,)))
    found = after(drop_copies, build.graph(before, view))
    assert steps(found) == "sin cos all_reduce"
    assert found.ops[1].args == (old,) and found.outputs[1].base is new


@pytest.mark.parametrize("obstacle", [None, "forward", "small", "cpu", "float16", "used again"])
def test_a_gradients_product_gives_float32_itself(obstacle):
    build = Builder(64 if obstacle == "small" else 4096, "cpu" if obstacle == "cpu" else "cuda")
    dtype, origin = torch.float16 if obstacle == "float16" else torch.bfloat16, BACKWARD
    build.x, narrow = build.tensor(dtype), build.tensor(dtype)
    build.ops.append(Op(aten.mm.default, (build.x, build.x), results=[narrow]))
    wide = build.cast(narrow, torch.float32, origin=ir.Origin() if obstacle == "forward" else origin)
    found = after(widen_gradients, build.graph(wide, *[narrow] * (obstacle == "used again")))
    assert steps(found) == ("mm _to_copy" if obstacle else "wide_mm")


@pytest.mark.parametrize("obstacle", [None, "an input", "used later", "used before", "returned"])
def test_an_all_reduce_overwrites_only_what_nothing_else_reads(obstacle):
    build = Builder()
    source = build.x if obstacle == "an input" else build.add(aten.sin.default, build.x)
    others = [build.add(aten.cos.default, source)] if obstacle == "used before" else [source] * (obstacle == "returned")
    reduced = build.all_reduce(source)
    others += [build.add(aten.cos.default, source)] if obstacle == "used later" else []
    (op,) = (op for op in after(share_buffers, build.graph(reduced, *others)).ops if op.collective)
    assert op.kwargs.get("may_overwrite", False) == (not obstacle)


@pytest.mark.parametrize("is_returned", [False, True])
def test_a_result_is_never_left_within_a_buckets_buffer(is_returned):
    build = Builder()
    first, _ = (build.all_reduce(each) for each in (build.x, build.y))
    reduced = build.all_reduce(build.all_reduce(first, None), None)
    found = after(share_buffers, bucket_collectives(build.graph(reduced if is_returned else build.add(CLONE, reduced))))
    bucket, *others = (op.kwargs for op in found.ops if op.collective)
    assert bucket["may_share"] and [each["may_overwrite"] for each in others] == [True, not is_returned]


@pytest.mark.parametrize("is_written", [False, True])
def test_a_bucket_casts_as_it_packs(is_written):
    build = Builder()
    casts = [build.cast(each, torch.bfloat16) for each in (build.x, build.y)]
    if is_written:
        build.write(build.x, build.y)
    gathered = [build.add(GATHER, each, batch=BLOCK) for each in casts]
    found = after(share_buffers, bucket_collectives(build.graph(*gathered)))
    assert steps(found).count("_to_copy") == is_written
    assert found.ops[-1].kwargs == {"dtype": torch.bfloat16}


@pytest.mark.parametrize("obstacle", [None, "cpu", "one tensor twice", "the factor is scaled"])
def test_scaling_many_tensors_is_one_launch(obstacle):
    build = Builder(device="cpu" if obstacle == "cpu" else "cuda")
    factor = build.scalar(aten.sum.default, build.x)
    tensors = [build.add(aten.sin.default, build.x) for _ in range(4)]
    tensors += {"one tensor twice": tensors[:1], "the factor is scaled": [factor]}.get(obstacle, [])
    build.ops += [Op(aten.mul_.Tensor, (each, factor), results=[None], written=(each,)) for each in tensors]
    assert ("_foreach_mul_" in steps(after(join_launches, build.graph(*tensors)))) == (not obstacle)


@on_ranks(2)
def test_buckets_give_the_same_whichever_tensors_go_alone():
    group, rank = Group(dist.group.WORLD), dist.get_rank()
    torch.manual_seed(0)
    everyones = [torch.randn(2, *shape).bfloat16() for shape in ((4,), (64, 300), (6, 3), (2, 20000), (6, 3), (8,))]
    own, means = [each[rank] for each in everyones], [each.float().mean(0) for each in everyones]
    with pytest.MonkeyPatch.context() as patch:
        for least in (1, 40, 100, 2**17, 2**25):
            patch.setattr(packing, "SENT_ALONE_BYTES", least)
            mixed = [own[0].float(), *own[1:]]
            gathered = group.all_gather_into_tensor_bucket(mixed, torch.float32).wait()
            torch.testing.assert_close(gathered, [each.flatten(0, 1).float() for each in everyones])
            for tensors, may_share in ((own, True), (mixed, True), (own, False)):
                shards = group.reduce_scatter_tensor_bucket(tensors, "avg", torch.float32, may_share).wait()
                torch.testing.assert_close(shards, [each.chunk(2)[rank] for each in means])
                shards = shards if rank else [each.clone() for each in shards]  # one rank packs, and one need not
                sums = group.all_reduce_bucket(shards, "sum", True, may_share).wait()
                torch.testing.assert_close(sums, [sum(each.chunk(2)) for each in means])
                assert (len({each.untyped_storage().data_ptr() for each in sums}) == 1) == may_share


@pytest.mark.parametrize("writer", ["every rank", "one rank", "the caller"])
@on_ranks(2)
def test_a_backward_pass_sees_writes_to_a_block_whose_tiny_parameters_stay_gathered(writer):
    def scenario(compile):
        def write(parameter):
            parameter.detach().to_local().data.mul_(2)

        def step(x):
            y = model(x)
            if writer == "every rank" or dist.get_rank() == 0:
                write(block[0 if writer == "every rank" else 1].weight)
            if writer == "every rank":
                write(last.weight)
            y.square().sum().backward()

        block = fully_shard(nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 20)), mesh=line())
        last = fully_shard(nn.Linear(20, 3), mesh=line())  # which stays gathered as a whole
        model = fully_shard(nn.Sequential(nn.Linear(6, 6), block, last), mesh=line())
        if writer == "the caller":
            y = compile(model)(own_data(3, 6))
            write(block[0].weight)
            y.square().sum().backward()
        else:
            compile(step)(own_data(3, 6))
        return gradients(model)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fsdp_blocks, "_NEGLIGIBLE", 8)
        assert_matches_eager(scenario, programs=None)


@pytest.mark.parametrize("decides", ["the step", "its caller"])
@on_ranks(2)
def test_a_write_by_one_rank_to_a_block_that_stays_gathered_leads_to_parts(decides):
    def gradients_with(compile):
        def step(x, writes):
            y = model(x)
            if writes or (decides == "the step" and dist.get_rank() == 0):
                last.weight.detach().to_local().data.mul_(2)
            y.square().sum().backward()

        torch.manual_seed(0)
        last = fully_shard(nn.Linear(6, 4), mesh=line())
        model = fully_shard(nn.Sequential(nn.Linear(6, 6), last), mesh=line())
        (step := compile(step))(own_data(3, 6), decides == "its caller" and dist.get_rank() == 0)
        return gradients(model), step

    got, step = gradients_with(lambda fn: replayed(fn, fullgraph=False))
    assert_same(got, gradients_with(lambda fn: fn)[0])
    assert step.stats.in_parts == 1


def swap(a, b):
    old = a * 1
    a.copy_(b * 2)
    b.copy_(old + a)


def plain_swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def old_value_returned(a, b):
    old = a + 0
    a.mul_(b).add_(1)
    return old, a * 1, a.clone()


WRITES = {
    "update": lambda a, b: (a.mul_(0.9).addcmul_(b, b, value=0.1), b.addcdiv_(b, a.abs() + 1))[:0],
    "swap": swap,
    "plain swap": plain_swap,
    "old value returned": old_value_returned,
    "transposed": lambda a, b: a.add_((a * 2).T).mul_(b).sum(),
    "flipped": lambda a, b: a.copy_(a.flip(0) + b).sum(),
    "row sums": lambda a, b: a.div_(a.square().sum(1, True)).sub_(a.mean(0)).sum(),
    "only overwritten": lambda a, b: a.copy_(b.softmax(1) + b.T)[:0].sum(),
    "equal results": lambda a, b: (a.copy_(b.sin() + 1), b.copy_(a))[:0],
}


@pytest.mark.core
@pytest.mark.parametrize("name", WRITES)
def test_a_region_that_writes_to_its_inputs(name):
    def scenario(compile):
        a, b, step = torch.randn(40, 40), torch.randn(40, 40), compile(WRITES[name])
        return [step(a, b) for _ in range(2)], a, b

    assert_matches_eager(scenario, "inductor", tolerance=1e-4)


def test_an_elementwise_update_needs_no_second_tensor():
    def scenario(compile):
        a, b, step = torch.randn(512, 512), torch.randn(512, 512), compile(WRITES["update"])
        step(a, b)
        peaks.append(peak_bytes(lambda: (step(a, b), torch.empty(1))))
        return a, b

    peaks = []
    assert_matches_eager(scenario, "inductor", tolerance=1e-4)
    assert peaks[1] < 2**19 < peaks[0]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_loss_keeps_narrow_logits_that_the_caller_may_change_and_not_their_scores(reduction):
    def loss_of(logits, labels):
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels, reduction=reduction)

    def scenario(compile):
        leaf, labels, step = torch.randn(2, 1024, 2048).bfloat16() * 4, torch.randint(2048, (2048,)), compile(loss_of)
        leaf[..., 5], labels = -torch.inf, labels.where(labels % 5 != 0, -100)
        loss = step(logits := leaf.requires_grad_() * 1, labels)
        logits.detach().zero_()
        loss.square().sum().backward()
        peaks.append(peak_bytes(step, logits, labels))
        with pytest.raises(IndexError):
            step(logits, labels + 2048)
        return loss.detach(), leaf.grad

    peaks = []
    assert_matches_eager(scenario, "inductor", tolerance=1e-2)
    assert peaks[1] < 2048 * 2048 * 3 < peaks[0]
