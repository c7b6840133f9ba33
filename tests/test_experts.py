"""Grouped matrix products, against a loop over the groups on whole tensors."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from cluster import on_ranks
from support import assert_same, both_backends, collectives_in, grid, line, place, programs_compiled, replayed
from torch import _grouped_mm as imported_early
from torch.distributed.tensor import Partial, Replicate, Shard

import onerank

# The operands' shapes for 6 groups, where 19 is the length that the offsets divide.
FORMS = {
    "2x3": ((19, 7), (6, 7, 10)),
    "3x3": ((6, 11, 7), (6, 7, 10)),
    "3x2": ((6, 11, 7), (7, 19)),
    "2x2": ((11, 19), (19, 10)),
}
ROUTINGS = [[3, 6, 9, 12, 15, 19], [0, 0, 5, 5, 11, 16], [0] * 6]


def looped(a, b, ends):
    if a.ndim == b.ndim == 3:
        return a @ b
    spans = [slice(*span) for span in itertools.pairwise([0, *ends.tolist()])]
    if a.ndim == b.ndim:
        return torch.stack([a[:, span] @ b[span] for span in spans])
    if a.ndim == 3:
        return looped(b.T, a.mT, ends).T
    return F.pad(torch.cat([a[span] @ each for span, each in zip(spans, b)]), (0, 0, 0, len(a) - ends[-1]))


def with_gradients(product, a, b, ends):
    out = product(a, b, None if a.ndim == b.ndim == 3 else ends)
    out = out.full_tensor() if hasattr(out, "full_tensor") else out
    return [out.detach(), *torch.autograd.grad(out.sin().sum(), (a, b))]


def grouped(a, b, ends):
    return with_gradients(lambda a, b, ends: F.grouped_mm(a, b, offs=ends), a, b, ends)


def offsets(ends):
    return torch.tensor(ends, dtype=torch.int32)


def test_a_column_major_operand_does_not_reach_the_stock_kernel():
    """On a GPU that kernel asserts on group sizes that 8 does not divide."""
    a, b = torch.randn(16, 16).bfloat16(), torch.randn(2, 16, 8).bfloat16()
    step, used = replayed(lambda a: torch._grouped_mm(a, b, torch.tensor([5, 16], dtype=torch.int32))), []
    for operand in (a, a.T):
        step(operand)
        with torch.profiler.profile() as profile:
            assert_same(step(operand), torch.cat([operand[:5] @ b[0], operand[5:] @ b[1]]), 1e-2)
        used.append(any(each.name == "aten::_grouped_mm" for each in profile.events()))
    assert used == [True, False]


@pytest.mark.core
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05), (torch.float16, 0.01)])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_and_dtype_in_one_program(form, dtype, tolerance):
    step, (a, b) = replayed(grouped), ((torch.randn(shape, dtype=dtype) / 3).requires_grad_() for shape in FORMS[form])
    for ends in map(offsets, ROUTINGS):
        got, want = step(a, b, ends), with_gradients(looped, a, b, ends)
        assert_same(got, want, tolerance)
        if form == "2x3":
            assert not got[0][ends[-1] :].any() and not got[1][ends[-1] :].any()
            assert not got[2][ends.diff(prepend=ends[:1] * 0) == 0].any()
    assert step.stats.compiled == 1


def test_the_stock_kernel_and_a_name_imported_earlier():
    a, b = (torch.randn(shape, dtype=torch.bfloat16).requires_grad_() for shape in ((24, 16), (3, 16, 8)))
    step, ends = replayed(lambda *args: with_gradients(imported_early, *args)), offsets([8, 8, 20])
    assert_same(step(a, b, ends), with_gradients(looped, a, b, ends), 0.05)


@pytest.mark.parametrize("form", FORMS)
@on_ranks(3)
def test_every_pair_of_placements(form):
    a, b = (torch.randn(shape).requires_grad_() for shape in FORMS[form])
    ends = offsets(ROUTINGS[1])
    want = with_gradients(looped, a, b, ends)
    for layouts in itertools.product(*([Replicate(), *map(Shard, range(each.ndim))] for each in (a, b))):
        sharded = [place(each.detach(), line(), layout).requires_grad_() for each, layout in zip((a, b), layouts)]
        out, *gradients = replayed(grouped)(*sharded, ends)
        assert_same([out, *(each.full_tensor() for each in gradients)], want, 1e-4)


@on_ranks()
def test_tokens_by_uneven_experts_on_two_axes():
    x, experts, ends = torch.randn(19, 7), torch.randn(5, 7, 3), offsets([4, 4, 9, 12, 17])
    step = replayed(lambda x, experts: torch._grouped_mm(x, experts, ends))
    out = step(place(x, grid(), Shard(0), Replicate()), place(experts, grid(), Replicate(), Shard(0)))
    assert out.placements == (Shard(0), Partial()) and programs_compiled(step) == 1
    assert_same(out.full_tensor(), looped(x, experts, ends))


@pytest.mark.parametrize("layouts", [(2, 1), (0, 0)], ids=["column then row", "by expert"])
@on_ranks()
def test_weights_never_travel(layouts):
    def step(x, up, down, ends):
        out = torch._grouped_mm(torch._grouped_mm(x, up, ends).relu(), down, ends).full_tensor()
        return torch.autograd.grad(out.sum(), (up, down))

    x = place(torch.randn(12, 6), line(), Replicate())
    weights = [
        place(torch.randn(shape), line(), Shard(dim)).requires_grad_()
        for shape, dim in zip(((8, 6, 14), (8, 14, 6)), layouts)
    ]
    (program,) = replayed(step).capture(x, *weights, offsets(range(1, 9))).programs
    found = collectives_in(program)
    assert found == ["all_reduce"] if layouts == (2, 1) else set(found) == {"all_reduce"} and len(found) == 3
    assert [each.placements for each in replayed(step)(x, *weights, offsets(range(1, 9)))] == [
        w.placements for w in weights
    ]


@pytest.mark.parametrize(
    ("ends", "said"),
    [
        (offsets([5, 3]), r"offs\[1\] is 3.*never decrease"),
        (offsets([-1, 3]), r"offs\[0\] is -1"),
        (offsets([3, 9]), "past the end"),
        (torch.tensor([3, 8]), "must be int32"),
        (offsets([3, 5, 8]), "length 3, but 2 groups"),
        (None, "must be a 1-D tensor"),
    ],
)
def test_bad_offsets_get_a_clear_error(ends, said):
    with pytest.raises(onerank.Error, match=said):
        replayed(lambda *args: torch._grouped_mm(*args))(torch.ones(8, 4), torch.ones(2, 4, 4), ends)


@pytest.mark.core
@both_backends
@on_ranks()
def test_an_all_to_all_sized_by_the_routing(backend):
    world = dist.group.WORLD

    def step(x, choice, weight):
        counts, order = F.one_hot(choice, 4).sum(0), choice.argsort()
        outgoing, incoming = counts.tolist(), functional.all_to_all_single(counts, None, None, world).tolist()
        tokens = functional.all_to_all_single(x[order], incoming, outgoing, world)
        y = functional.all_to_all_single(F.silu(tokens @ weight) * 2, outgoing, incoming, world)[order.argsort()]
        return y.detach(), torch.autograd.grad(y.square().sum(), x)[0]

    compiled, weights = onerank.compile(step, backend=backend, fullgraph=True), torch.randn(4, 5, 5)
    x = (torch.randn(6, 5) + dist.get_rank()).requires_grad_()
    lone = torch.tensor([1 if dist.get_rank() == 0 else 3, 3, 3, 3, 3, 3])  # one token for rank 1, none for 0 and 2
    for choice in (torch.arange(6) % 4, lone):
        want = F.silu(torch.einsum("ti,tio->to", x, weights[choice])) * 2
        assert_same(
            compiled(x, choice, weights[dist.get_rank()]), (want, *torch.autograd.grad(want.square().sum(), x)), 1e-4
        )
    assert programs_compiled(compiled) == 1
