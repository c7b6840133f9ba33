"""Each pass, and the verifier, on small graphs that are written by hand."""

import dataclasses

import pytest
import torch
from graphs import ALL_REDUCE, BACKWARD, BATCH, DRAW, Builder, aten, steps
from support import mlp, replayed, train_step

from onerank.graph import ir
from onerank.graph.extraction import Body, Extraction, identity
from onerank.graph.ir import Formula, Op, Symbol, Value
from onerank.graph.printer import as_python
from onerank.graph.verifier import InvalidGraph, verify
from onerank.lower.passes.buckets import bucket_collectives
from onerank.lower.passes.dead_code import prune
from onerank.lower.passes.frees import place_frees
from onerank.lower.passes.in_place import scatter_in_place
from onerank.lower.passes.layouts import conform_layouts
from onerank.lower.passes.products import mark_large_products
from onerank.lower.passes.recompute import recompute
from onerank.lower.passes.regions import cut_regions, group_regions
from onerank.lower.passes.waits import place_waits
from onerank.ops.basic import CHECK, FREE
from onerank.ops.seeds import GENERATOR_STATE


def test_pruning_keeps_writes_to_inputs_and_collectives():
    build = Builder()
    build.add(aten.sin.default, build.y)
    build.write(build.add(aten.cos.default, build.y), build.y)
    build.write(build.x, build.add(aten.exp.default, build.x))
    build.all_reduce(build.x)
    pruned = prune(build.graph())
    assert (steps(pruned), list(pruned.inputs)) == ("exp add_ all_reduce", ["x"])


def test_pruning_keeps_barriers_assertions_and_custom_ops():
    build = Builder()
    build.add(aten.sin.default, build.x, is_barrier=True)
    build.ops.append(Op(aten._assert_async.default, (build.x,)))
    build.add(DRAW, build.x)
    assert steps(prune(build.graph())) == "sin _assert_async draw"


def test_pruning_keeps_the_results_that_are_awaited_or_measured():
    build = Builder()
    reduced, found, size = build.all_reduce(build.x), build.add(aten.nonzero.default, build.x), Symbol("n")
    build.ops[-1].sizes = (ir.Size(size, found, "size(0)"),)
    assert [op.results for op in prune(build.graph(Formula.of(size))).ops] == [[reduced], [found]]


def test_pruning_keeps_a_view_that_is_an_op_for_its_size():
    build, size = Builder(), Symbol("n")
    measured, other = build.view(build.x), build.tensor()
    other.view, measured.view.sizes = measured.view, (ir.Size(size, measured, "size(0)"),)
    measured.view.results.append(other)
    build.ops.append(measured.view)
    assert prune(build.graph(Formula.of(size), other)).ops[0].results == [measured, other]


def test_a_write_through_an_alias_does_not_overtake_a_region():
    build = Builder()
    build.x.alias = build.y.alias = "shared"
    earlier = build.add(aten.sin.default, build.add(aten.cos.default, build.x))
    build.write(build.y, build.y)
    assert steps(cut_regions(group_regions(build.graph(earlier)))) == "Call add_"


def test_a_bucket_puts_off_the_work_between_its_members():
    build = Builder()
    first = build.add(aten.sin.default, build.all_reduce(build.x))
    assert steps(bucket_collectives(build.graph(first, build.all_reduce(build.y)))) == "all_reduce_bucket sin"


@pytest.mark.parametrize("obstacle", ["dependent", "large", "barrier", "batch"])
def test_what_stops_a_bucket(obstacle):
    build = Builder(1024 if obstacle == "large" else 4)
    first = build.all_reduce(build.x)
    build.add(aten.sin.default, build.y, is_barrier=obstacle == "barrier")
    second = build.all_reduce(first if obstacle == "dependent" else build.y, None if obstacle == "batch" else BATCH)
    assert "bucket" not in steps(bucket_collectives(build.graph(first, second)))


@pytest.mark.parametrize("obstacle", ["kind", "option", "size"])
def test_only_like_collectives_of_known_size_are_joined(obstacle):
    build = Builder(Formula("4") if obstacle == "size" else 4)
    target = ir.Collective("broadcast", "world") if obstacle == "kind" else ALL_REDUCE
    results = [
        build.add(target, build.x, how, batch=BATCH) for how in ("sum", "max" if obstacle == "option" else "sum")
    ]
    assert "bucket" not in steps(bucket_collectives(build.graph(*results)))


def test_a_collective_that_joins_no_bucket_keeps_its_place():
    build = Builder()
    build.all_reduce(build.x)
    build.add(ALL_REDUCE, build.y, "sum", batch=BATCH)
    build.ops[-1].results = [Value((1024, 1024), (1024, 1), torch.float32, "cpu")]
    large = build.ops[-1]
    build.all_reduce(build.y)
    assert bucket_collectives(build.graph()).ops[1] is large


@pytest.mark.parametrize("later", ["write", "draw", "helper"])
def test_what_may_not_overtake_the_work_that_a_bucket_puts_off(later):
    build = Builder()
    other = build.add(aten.cos.default, build.y)
    build.add(aten.mul.Tensor if later == "write" else DRAW, build.all_reduce(build.x), other)
    if later == "write":
        build.write(other, build.y)
    else:
        build.add(DRAW if later == "draw" else GENERATOR_STATE, build.y)
    first, second = build.ops[-2:]
    build.all_reduce(build.y)
    assert bucket_collectives(build.graph()).ops[-2:] == [first, second]


def test_regions_that_differ_in_an_op_a_device_or_their_wiring_are_not_shared():
    def identity_of(target, right, **kwargs):
        build = Builder()
        total = build.add(aten.add.Tensor, build.x, build.y)
        result = build.add(target, total, {"x": build.x, "y": build.y}[right], kwargs=kwargs)
        return identity(Extraction([Body(build.ops, [result])]).graphs[0])

    kinds = [(aten.mul.Tensor, "x"), (aten.mul.Tensor, "y"), (aten.sub.Tensor, "x")]
    found = [identity_of(*each, device=torch.device(name)) for each in kinds for name in ("cuda:0", "cuda:1", "cpu")]
    assert len(set(found)) == 6


def test_a_region_ends_at_a_barrier():
    build = Builder()
    result = build.add(aten.sin.default, build.add(aten.cos.default, build.x))
    build.add(aten.tan.default, build.y, is_barrier=True)
    assert steps(cut_regions(group_regions(build.graph(result)))) == "Call tan"


def test_equal_regions_share_one_call():
    build = Builder()
    value = build.x
    for _ in range(3):
        value = build.add(aten.mm.default, build.add(aten.sin.default, build.add(aten.cos.default, value)), build.y)
    graph = cut_regions(group_regions(build.graph(value)))
    assert steps(graph) == "Call mm Call mm Call mm"
    assert [steps(callee.graph) for callee in {op.callee for op in graph.ops[::2]}] == ["cos sin"]


def test_a_wait_comes_only_before_a_use_of_the_result_or_a_write_to_the_input():
    build = Builder()
    first, second = build.all_reduce(build.x), build.all_reduce(build.y)
    build.add(aten.mm.default, build.x, build.y)
    build.write(build.y, build.x)
    graph = place_waits(build.graph(build.add(aten.sin.default, build.view(first)), second))
    assert steps(graph) == "all_reduce all_reduce mm Wait add_ Wait t sin"


@pytest.mark.parametrize(
    ("kind", "wanted"), [("all_reduce", "all_reduce Wait sin"), (ir.EXCHANGE, "exchange sin Wait")]
)
def test_a_barrier_waits_for_collectives_but_not_for_messages(kind, wanted):
    build = Builder()
    build.add(ir.Collective(kind, "world"), build.x)
    build.add(aten.sin.default, build.y, is_barrier=True)
    assert steps(place_waits(build.graph())) == wanted


def test_a_view_is_taken_once_and_also_if_it_is_only_returned():
    build = Builder()
    used, returned = build.view(build.x), build.view(build.y)
    result = build.add(aten.sin.default, used)
    build.ops.append(used.view)
    assert steps(place_waits(build.graph(result, returned))) == "t sin t"


def test_layouts_are_conformed_and_tensors_freed_after_their_last_use():
    build = Builder()
    graph = place_waits(build.graph(build.add(aten.cos.default, build.view(build.add(aten.sin.default, build.x)))))
    assert steps(conform_layouts(graph)) == "sin Conform t cos Conform"
    assert as_python(place_frees(graph), "f").splitlines()[1:] == [
        "    v0 = aten.sin.default(x)",
        "    v1 = aten.t.default(v0)",
        "    del v0",
        "    v2 = aten.cos.default(v1)",
        "    del v1",
        "    return [v2]",
    ]


@pytest.mark.parametrize(
    "change", [{}, {"dtype": torch.float64}, {"device": "cuda"}, {"shape": (256, Formula("n"))}, {"shape": (256, 8)}]
)
def test_only_large_float32_products_on_cpu_are_marked(change):
    build = Builder(256)
    build.x = dataclasses.replace(build.x, **change)
    build.add(aten.mul.Tensor, build.add(aten.mm.default, build.x, build.y), build.y)
    assert steps(mark_large_products(build.graph())) == ("mm mul" if change else "Large_Mm mul")


@pytest.mark.parametrize("is_overwritten", [False, True])
def test_a_cheap_result_is_computed_again_unless_its_input_changes(is_overwritten):
    build = Builder(256)
    product = build.add(aten.mm.default, build.x, build.y)
    cheap = build.add(aten.sin.default, product)
    result = build.add(aten.mm.default, cheap, build.y)
    if is_overwritten:
        build.write(product, build.y)
    gradient = build.add(aten.mm.default, cheap, product, origin=ir.Origin(phase=ir.Phase.BACKWARD))
    assert steps(recompute(build.graph(result, gradient))) == f"mm sin mm {'add_' if is_overwritten else 'sin'} mm"


@pytest.mark.parametrize("obstacle", [None, "returned", "viewed", "an input"])
def test_a_scatter_writes_into_zeros_that_nothing_else_sees(obstacle):
    build = Builder()
    zeros = build.add(aten.zeros_like.default, build.x)
    build.y.dtype = torch.int64
    result = build.add(aten.scatter_add.default, build.x if obstacle == "an input" else zeros, 0, build.y, build.x)
    others = {"returned": [zeros], "viewed": [build.view(zeros)]}.get(obstacle, [])
    verify(graph := scatter_in_place(build.graph(result, *others)))
    assert steps(graph) == f"zeros_like scatter_add{'' if obstacle else '_'}"


@pytest.mark.parametrize("lookup", ["same", "changed since", "other indices"])
def test_a_gradient_skips_the_check_only_of_indices_that_a_lookup_has_checked(lookup):
    build = Builder()
    found = build.add(aten.index.Tensor, build.x, [build.x if lookup == "other indices" else build.y])
    if lookup == "changed since":
        build.write(build.y, build.x)
    zeros = build.add(aten.zeros_like.default, build.x, origin=BACKWARD)
    gradient = build.add(aten.index_put.default, zeros, [build.y], found, True, origin=BACKWARD)
    graph = scatter_in_place(build.graph(gradient))
    assert steps(graph).split()[-1] == ("_index_put_impl_" if lookup == "same" else "index_put_")
    assert graph.ops[0].keeps_kernel == (lookup == "same")


BREAKAGES = {
    "not waited for": lambda start, wait, use, other, rest: [start, use, wait, other, rest],
    "freed": lambda start, wait, use, other, rest: [start, wait, Op(FREE, use.args), use, other, rest],
    "twice": lambda start, wait, use, other, rest: [start, wait, wait, use, other, rest],
    "nothing waits": lambda start, wait, use, other, rest: [start, wait, use, other],
    "are now": lambda start, wait, use, other, rest: [other, start, wait, use, rest],
    "symbol n": lambda *ops: [*ops, Op(CHECK, (Formula.of(Symbol("n")),))],
    "under way": lambda start, *ops: [start, Op(aten.zero_.default, start.args[:1], written=start.args[:1]), *ops],
}


@pytest.mark.parametrize("said", BREAKAGES)
def test_the_verifier_rejects(said):
    build = Builder()
    result = build.add(aten.sin.default, build.all_reduce(build.x))
    build.add(ir.Collective("broadcast", "world"), build.y, 0)
    verify(graph := place_waits(build.graph(result)))
    with pytest.raises(InvalidGraph, match=said):
        verify(dataclasses.replace(graph, ops=BREAKAGES[said](*graph.ops)), graph)


@pytest.mark.parametrize("change", [{"dtype": torch.float64}, {"shape": (4, 5)}])
@pytest.mark.parametrize("place", ["graph", "function", "argument"])
def test_the_verifier_rejects_a_wrong_type(change, place):
    inner, outer = Builder(), Builder()
    graph = inner.graph(result := inner.add(aten.mm.default, inner.x, inner.y))
    if place != "graph":
        graph = outer.graph(outer.add(ir.Call(ir.Function(graph, ir.Role.BLOCK)), outer.x, outer.y))
    verify(graph)
    for value in {"graph": [result], "function": [result, *graph.outputs], "argument": [outer.y]}[place]:
        vars(value).update(change)
    with pytest.raises(InvalidGraph, match="argument 1" if place == "argument" else r"aten.mm.default.* as result 0"):
        verify(graph)


@pytest.mark.parametrize("order", [(1, 0, 2, 3), (0, 2, 1, 3), (0, 3, 2, 1)])
def test_the_verifier_keeps_a_write_in_its_place(order):
    build = Builder()
    first = build.add(aten.sin.default, build.view(build.x))
    build.write(build.x, build.y)
    second = build.add(aten.cos.default, build.x)
    build.write(build.x, build.y)
    graph = build.graph(first, second)
    with pytest.raises(InvalidGraph, match="has passed an op"):
        verify(dataclasses.replace(graph, ops=[graph.ops[at] for at in order]), graph)


def test_the_verifier_rejects_a_call_that_hides_a_write():
    inner, outer = Builder(), Builder()
    inner.write(inner.x, inner.y)
    outer.ops.append(Op(ir.Call(ir.Function(inner.graph(), ir.Role.BLOCK)), (outer.x, outer.y)))
    with pytest.raises(InvalidGraph, match="does not say so"):
        verify(outer.graph())


def test_the_verifier_looks_at_results_and_through_views():
    build = Builder()
    for result in (build.tensor(), build.view(build.tensor())):
        with pytest.raises(InvalidGraph, match="the result uses a variable"):
            verify(build.graph(result))


def test_each_op_knows_its_line_module_and_phase(monkeypatch):
    graphs, model = [], mlp()
    monkeypatch.setattr("onerank.lower.passes.order.run_pass", lambda each, graph: graphs.append(graph) or each(graph))
    replayed(train_step).capture(model, torch.optim.SGD(model.parameters()), torch.ones(2, 8))
    origins = {op.traits.family: op.origin for op in graphs[0].ops}
    assert (origins["gelu"].module, origins["gelu"].phase) == ("model.1", "forward")
    assert origins["gelu_backward"] == dataclasses.replace(origins["gelu"], phase="backward")
    assert origins["add_"].phase == "optimizer"
    assert origins["add_"].line == f"support.py:{train_step.__code__.co_firstlineno + 3}"
