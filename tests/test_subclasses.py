"""Wrapper subclasses of the tests' own, against eager. `test_torchao.py` has real ones."""

import dataclasses
import gc
import json
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from cluster import ROOT, on_ranks, python, torchrun
from support import assert_matches_eager, assert_same, both_backends, line, logged, own_data, place, replayed
from test_verify import make_faulty
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils.checkpoint import checkpoint
from training_programs.judging import Settings
from training_programs.program import Program
from training_programs.workers import Workers, report
from wrappers import Both, Rounded, aten, both, shell

import onerank
from onerank.signature.call import Signature
from onerank.verify.tolerances import wrong_elements


@pytest.mark.core
@both_backends
def test_as_argument_parameter_gradient_state_and_result(backend):
    def scenario(compile):
        weight = nn.Parameter(both(4, 4))
        optimizer = torch.optim.AdamW([weight], 0.1, eps=1e-3)

        @compile
        def step(x):
            optimizer.zero_grad()
            (y := (x @ weight).sin()).square().mean().backward()
            optimizer.step()
            return y.detach()

        return [step(both(3, 4)) for _ in range(4)], weight, weight.grad, dict(optimizer.state[weight])

    assert_matches_eager(scenario, backend, programs=2)


@pytest.mark.core
@both_backends
def test_gradients_of_its_class_pass_through_one_program(backend):
    def scenario(compile):
        weight, step, found = both(4, 4).requires_grad_(), compile(lambda x, w: ((x @ w).sin(), x @ w + 1)), []
        for used in (0, 1, 0):
            results = step(x := both(3, 4).requires_grad_(), weight)
            results[used].sum().backward()
            found.append((results, x.grad))
        return found, weight.grad

    assert_matches_eager(scenario, backend)


@both_backends
@pytest.mark.parametrize(("given", "gradient"), [(torch.randn, both), (both, torch.randn)])
def test_a_gradient_of_another_class_than_its_result_has_its_own_program(given, gradient, backend):
    def scenario(compile):
        step, inputs = compile(lambda x: x.sin() * x), [given(2, 3).requires_grad_() for _ in range(3)]
        return [torch.autograd.grad(step(x), x, gradient(2, 3)) for x in inputs]

    assert_matches_eager(scenario, backend, programs=2)


def test_two_gradients_never_share_their_inner_tensors():
    def scenario(compile):
        a, b, step = both(3).requires_grad_(), both(3).requires_grad_(), compile(lambda a, b: (a + b.view(3)) * 2)
        for _ in range(3):
            step(a, b).sum().backward()
        return a.grad, b.grad

    assert_matches_eager(scenario)


class Swapped(Both):
    """Its attributes are in the order in which they were given."""

    def __new__(cls, *tensors, **named):
        return shell(cls, (*tensors, *named.values())[0])

    def __init__(self, *tensors, **named):
        vars(self).update(zip(("left", "right"), tensors), **named)


def test_a_gradient_whose_tensors_are_shared_or_in_another_order():
    def scenario(compile):
        step, (a, b) = compile(lambda x: x.sin()), torch.randn(2, 3)
        x = Swapped(torch.randn(3), torch.randn(3)).requires_grad_()
        return [torch.autograd.grad(step(x), x, e) for e in (Swapped(a, b), Swapped(a, a), Swapped(right=a, left=b))]

    assert_matches_eager(scenario, programs=None)


@dataclasses.dataclass
class Sides:
    left: torch.Tensor
    right: torch.Tensor


class Boxed(Both):
    left, right = property(lambda self: self.sides.left), property(lambda self: self.sides.right)

    def __init__(self, left, right):
        self.sides = Sides(left, right)


def test_tensors_that_it_keeps_in_an_object():
    def scenario(compile):
        step = compile(lambda a, b: (a + b).sin())
        a, b = (Boxed(*torch.randn(2, 3).clone().unbind()).requires_grad_() for _ in range(2))
        for _ in range(3):
            step(a, b).backward(Boxed(torch.randn(3), torch.randn(3)))
        return a.grad, b.grad

    assert_matches_eager(scenario)


def test_wrappers_that_refer_to_each_other(monkeypatch):
    monkeypatch.setenv("ONERANK_VERIFY", "1")

    def scenario(compile):
        x, y = both(3), both(3)
        x.other, y.other = y, x
        return compile(lambda x: x.other.mul_(x) + 1)(x), y

    assert_matches_eager(scenario)


def test_views_of_one_that_was_made_in_inference_mode():
    def scenario(compile):
        with torch.inference_mode():
            step, x = compile(lambda x: x.mul_(2).t()[1:]), both(3, 2)
            return [step(x) + 0 for _ in range(3)]

    assert_matches_eager(scenario)


def test_one_within_another():
    def scenario(compile):
        step = compile(lambda x: (x.mul_(2).sum(0), x))
        x = Both(Rounded.of(torch.randn(3, 4)), Rounded.of(torch.randn(3, 4)))
        copy = compile(lambda x, y: x.copy_(x * y))
        return [copy(x, torch.randn(4)) for _ in range(3)], step(both(2, 2))

    assert_matches_eager(scenario, programs=2)


def test_sizes_that_vary_are_symbols():
    def scenario(compile):
        step = compile(lambda x: (x * 2).sum(1, keepdim=True) + x)
        return [step(both(rows, 3)) for rows in (2, 4, 5, 6, 6, 6, 7)]

    assert_matches_eager(scenario, programs=2)


def test_inner_tensors_that_are_shared_or_come_to_be():
    def scenario(compile):
        step, shared = compile(lambda x, y: (x.add_(1), y * 2)[1]), torch.zeros(3)
        pairs = [(both(3), both(3)) for _ in range(3)] + [(Both(shared, torch.ones(3)), Both(torch.ones(3), shared[:]))]
        return [step(*pair) for pair in pairs], shared

    assert_matches_eager(scenario, programs=2)


def test_its_context_and_what_its_dispatch_reads_are_guarded(monkeypatch):
    def scenario(compile):
        step, x, found = compile(lambda x, y: (x.copy_(y) + 0, x.note)), Rounded.of(torch.randn(2, 8), "first"), []
        for change in (None, None, None, "note", None, "levels", None):
            if change == "note":
                x.note = "second"
            monkeypatch.setattr(Rounded, "levels", 7 if change == "levels" else 127)
            found.append(step(x, torch.randn(2, 8)))
        return found

    assert_matches_eager(scenario, programs=3)


@pytest.mark.parametrize("is_made_inside", [False, True])
def test_its_dispatch_is_guarded_with_its_closure(is_made_inside):
    def scenario(compile):
        def dispatch_with(factors):
            return classmethod(lambda cls, op, types, args=(), kwargs=None: op(args[0].left * factors[0], *args[1:]))

        factors = [2]

        class Scaled(Both):
            __torch_dispatch__ = dispatch_with(factors)

        step = compile(lambda x: (Scaled(x, x) if is_made_inside else x) + 1)
        x, found = torch.ones(2) if is_made_inside else Scaled(torch.ones(2), torch.ones(2)), []
        for call in range(6):
            if call == 3:
                factors[0] = 3
            if call == 5:
                Scaled.__torch_dispatch__ = dispatch_with([4])
            found.append(step(x))
        return found

    assert_matches_eager(scenario, programs=None)


def test_a_write_before_the_backward_pass_raises_as_in_eager():
    weight = Rounded.of(torch.randn(4, 4))
    y = replayed(lambda x, weight: x @ weight)(torch.randn(2, 4, requires_grad=True), weight)
    weight.copy_(torch.randn(4, 4))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_write_within_the_step_counts_as_a_change():
    weight = Rounded.of(torch.randn(4, 4))
    y = torch.randn(2, 4, requires_grad=True) @ weight
    replayed(lambda weight: weight.copy_(torch.ones(4, 4)))(weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def assert_writes_to_results_count(make):
    x = make().requires_grad_()
    saved, view = replayed(lambda x: (x.exp(), x.detach()[1:]))(x)
    first, second = replayed(lambda x: ((y := x.detach() * 2), y[1:]))(x)
    data = replayed(lambda x: x.data)(x)
    for written, loss in (
        (saved, saved.sum()),
        (view, x.sin().sum()),
        (second, (make().requires_grad_() * first).sum()),
    ):
        data.mul_(2)
        torch.autograd.backward(loss, retain_graph=True)
        written.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_write_to_a_result_counts_as_a_change_to_what_it_is_a_view_of():
    assert_writes_to_results_count(lambda: both(4))


@on_ranks()
def test_a_write_to_a_dtensor_that_is_a_result_counts_likewise():
    assert_writes_to_results_count(lambda: place(torch.randn(4, 4), line(), Shard(1)))


def assert_differentiable_views_keep_their_base(make):
    weight = make().requires_grad_()
    view, hidden = replayed(lambda x: x[1:])(weight), weight * 2
    loss = view.square().sum()
    assert_same(*(torch.autograd.grad(each, weight, retain_graph=True) for each in (loss, weight[1:].square().sum())))
    with torch.no_grad():
        weight.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    for result in (replayed(lambda x: x[1:])(hidden), *replayed(lambda x: ((y := x * 2), y[1:]))(weight)):
        with pytest.raises(RuntimeError, match="is a view and is being modified inplace"):
            result.mul_(3)
    replayed(lambda x: (x * 2)[1:])(weight).mul_(3)

    def written_through_a_view(view_of):
        view_of(hidden := weight * 2).mul_(3)
        return torch.autograd.grad(hidden.sum(), weight)

    step = onerank.compile(transposed := lambda x: x.t(), backend="eager")
    assert_same(written_through_a_view(step), written_through_a_view(transposed))
    assert step.stats.in_parts == 1


def test_a_result_that_needs_a_gradient_stays_a_view_of_its_base():
    assert_differentiable_views_keep_their_base(lambda: both(4, 4))


@on_ranks()
def test_so_does_a_dtensor():
    assert_differentiable_views_keep_their_base(lambda: place(torch.randn(4, 4), line(), Shard(1)))


@pytest.mark.parametrize("branches", [False, True])
def test_a_call_is_not_run_again_on_one_that_has_been_written_to(branches):
    def fn(x, flag):
        y = x + shift
        return y.sin() if not branches or flag else y

    shift, x = both(2), both(2).requires_grad_()
    for _ in range(3):
        y = replayed(fn)(x, torch.tensor(True))
    shift.add_(1)
    with pytest.raises(onerank.Error, match=r"shift>`, which has since been written to"):
        torch.autograd.grad(y, x, both(2), create_graph=True)


def test_a_call_that_wrote_to_one_itself_is_run_again():
    def scenario(compile):
        count, x = both(2), both(2).requires_grad_()
        step = compile(lambda x: (x + count.add_(1)).sin())
        return [torch.autograd.grad(y, x, both(2), create_graph=True) for y in (step(x), step(x))]

    assert_matches_eager(scenario, programs=None)


@pytest.mark.parametrize("make", [torch.ones, both])
def test_an_attribute_that_starts_like_one_of_pytorchs_marks(make):
    step, x = replayed(lambda x: x * getattr(x, "_is_param_frozen", 2)), make(2)
    for x._is_param_frozen in (0, 1):
        assert_same(step(x), x * x._is_param_frozen)


def test_printing_dropout_and_checkpoints(capsys):
    def step(x, weight):
        y = checkpoint(lambda x: (x @ weight).tanh(), x, use_reentrant=False)
        y.sum().backward()
        print(y.detach(), f"{weight.grad}")
        return F.dropout(y.detach(), 0.5)

    x, weight = both(40, 2), both(2, 2).requires_grad_()
    step(x, weight)
    wanted, weight.grad = capsys.readouterr().out, None
    dropped = replayed(step)(x, weight)
    assert capsys.readouterr().out == wanted
    assert 20 < (dropped.left == 0).sum() < 60


class Growing(Both):
    """Its sizes are always those of the tensors that it has."""

    def __new__(cls, left, right):
        return shell(cls, left, dispatch_sizes_strides_policy="sizes", dispatch_device=True)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is aten.size.default or op is aten.sym_size.default:
            return args[0].left.shape
        return super().__torch_dispatch__(op, types, args, kwargs)


def test_metadata_that_comes_by_dispatch():
    def step(x):
        x.left, x.right = x.left.repeat(2), x.right.repeat(2)
        return x.shape[0], Growing(x.left + 1, x.right)

    x, compiled = Growing(torch.ones(2), torch.ones(2)), replayed(step)
    assert [compiled(x)[0] for _ in range(2)] == [4, 8]
    (result := compiled(x)[1]).left = torch.ones(3)
    assert result.shape == (3,)


def test_steady_calls_take_the_fast_path_and_keep_no_wrapper(monkeypatch):
    step = replayed(lambda x, weight: x @ weight)
    for _ in range(2):
        step(both(2, 4), Rounded.of(torch.randn(4, 4)))
    monkeypatch.setattr(Signature, "walk", None)
    x, weight = both(2, 4), Rounded.of(torch.randn(4, 4))
    torch.testing.assert_close(step(x, weight).right, x.right @ weight)
    inner = weakref.ref(x.left)
    del x
    gc.collect()
    assert inner() is None


class Tagged(torch.Tensor):
    pass


class Opaque(torch.Tensor):
    def __new__(cls, inner):
        (wrapper := shell(cls, inner)).inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return op(*(each.inner if isinstance(each, cls) else each for each in args))


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda x: x.as_subclass(Tagged), "a Tagged, which cannot be flattened"),
        (Opaque, "a Opaque, which cannot be flattened"),
        (torch.Tensor.to_sparse, "of layout torch.sparse_coo"),
        (lambda x: torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged), "a NestedTensor that is nested"),
    ],
)
def test_any_other_kind_runs_in_parts_with_a_warning_that_names_it(make, named):
    step, x = onerank.compile(lambda x: (x * 2).sum(), backend="eager"), make(torch.randn(2, 3))
    with logged() as lines:
        assert step(x) == (x * 2).sum()
    assert step.stats.in_parts == 1
    assert any(named in each for each in lines), lines


def test_one_that_cannot_be_flattened_is_refused_within_the_step_too():
    with pytest.raises(onerank.Error, match="Opaque, which cannot be flattened"):
        replayed(lambda x: Opaque(x) * 2)(torch.ones(2))


def test_verify_undoes_its_trials_and_finds_a_difference_within_a_wrapper(monkeypatch):
    monkeypatch.setenv("ONERANK_VERIFY", "2")
    x = Both(torch.ones(2), torch.ones(2))
    replayed(lambda x: setattr(x.add_(1), "right", x.right * 3))(x)
    assert (x.left.tolist(), x.right.tolist()) == ([2, 2], [6, 6])
    make_faulty(monkeypatch, lambda value: value * 1.05 if value is x.right else value)
    with pytest.raises(onerank.Error, match=r"the result\.right differs"):
        replayed(lambda x: x * 2)(x)


def test_verify_allows_codes_within_the_spread_of_shifted_gradients():
    got, *outcomes = torch.tensor([[128, 0x34, 126, 7], [129, 0x35, 129, 8], [127, 0x44, 127, 8]], dtype=torch.uint8)
    assert wrong_elements(got, outcomes, ()).tolist() == [False, False, True, True]
    assert wrong_elements(got, outcomes[:1], ()).all()


@pytest.mark.core
@pytest.mark.parametrize("rows", [8, 11])
@on_ranks()
def test_within_a_dtensor_ranks_share_a_program_even_where_shards_differ(rows):
    def scenario(compile):
        local = Rounded.of(place(torch.randn(rows, 4), line(), Shard(0)).to_local())
        weight = DTensor.from_local(local, line(), [Shard(0)], shape=(rows, 4), stride=(4, 1))
        step = compile(lambda x, weight: (F.linear(x, weight.copy_(weight * 0.5)).full_tensor(), weight.detach()))
        return [step(place(torch.randn(3, 4), line(), Replicate()), weight) for _ in range(3)]

    assert_matches_eager(scenario)


@on_ranks()
def test_a_dtensor_of_wrappers_is_redistributed_by_their_own_ops():
    def scenario(compile):
        step = compile(lambda x: (x.redistribute(placements=[Replicate()]) * 2, x.sum(1).full_tensor()))
        return [step(DTensor.from_local(Both(own_data(4, 2), own_data(4, 2)), line(), [Shard(1)])) for _ in range(3)]

    assert_matches_eager(scenario)


@on_ranks()
def test_a_dtensor_whose_shard_becomes_a_wrapper_is_another_program():
    def scenario(compile):
        step, shards = compile(lambda x: x * 2), [*torch.randn(4, 3, 4).unbind(), Rounded.of(torch.randn(3, 4))]
        return [step(DTensor.from_local(each, line(), [Shard(0)])) for each in shards]

    assert_matches_eager(scenario, programs=2)


class Louder(DTensor):
    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return op(args[0]._local_tensor * 10, *args[1:])


@on_ranks()
def test_a_subclass_of_dtensor_is_not_taken_for_one():
    def louder(x):
        return Louder(x._local_tensor, x._spec, requires_grad=False)

    x = place(torch.ones(4), line(), Replicate())
    for step, given in ((lambda x: x + 1, louder(x)), (lambda x: louder(x) + 1, x), (louder, x)):
        with pytest.raises(onerank.Error, match="a Louder, which is a subclass of DTensor"):
            replayed(step)(given)


@on_ranks()
def test_around_dtensors():
    def scenario(compile):
        def sharded():
            return Both(*(place(torch.randn(7, 4), line(), Shard(0)) for _ in range(2)))

        step, x = compile(lambda x, y: x.mul_(y).sum(0).right.full_tensor()), sharded()
        return [step(x, sharded()) for _ in range(3)], x

    assert_matches_eager(scenario)


@on_ranks()
def test_a_plain_collective_on_a_wrapper_is_refused():
    with pytest.raises(onerank.Error, match="a Both cannot be used here"):
        replayed(lambda x: dist.all_reduce(x))(both(2))


@on_ranks()
def test_ddp_broadcasts_a_buffer_of_its_class():
    def scenario(compile):
        model = nn.Linear(4, 4)
        model.register_buffer("mean", both(4))
        model = nn.parallel.DistributedDataParallel(model)

        @compile
        def step(x):
            model(x).sum().backward()
            model.zero_grad()
            return model.module.mean.add_(x.mean(0)).clone()

        return [step(own_data(3, 4)) for _ in range(3)]

    assert_matches_eager(scenario)


class Counted(torch.Tensor):
    """Each gather sends the shard with a number that grows, so none may be left out or repeated."""

    def __new__(cls, floats, count):
        return shell(cls, floats)

    def __init__(self, floats, count):
        self.floats, self.count = floats, count

    __tensor_flatten__ = lambda self: (["floats", "count"], None)  # noqa: E731
    __tensor_unflatten__ = staticmethod(lambda inner, *_: Counted(**inner))

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        result = op(*torch.utils._pytree.tree_map_only(cls, lambda each: each.floats, args), **kwargs or {})
        if not (op.is_view or op in (aten.new_zeros.default, aten.clone.default)):
            return result
        return torch.utils._pytree.tree_map_only(torch.Tensor, lambda each: cls(each, args[0].count), result)

    def fsdp_pre_all_gather(self, mesh):
        return (self.floats.half(),), self.count.add_(0.01).clone()

    def fsdp_post_all_gather(self, gathered, count, dtype, *, out=None):
        whole = gathered[0].to(dtype) + count
        if out is None:
            return whole, (whole,)
        out.data.copy_(whole)


@pytest.mark.core
@on_ranks()
def test_an_extension_with_state_runs_as_often_as_in_eager():
    def scenario(compile):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
        for each in model:
            each.weight = nn.Parameter(Counted(each.weight.detach(), torch.zeros(())))
            fully_shard(each, mesh=line())
        optimizer = torch.optim.Adam(fully_shard(model, mesh=line()).parameters(), 0.01, eps=1e-3)

        @compile
        def step(x):
            (loss := model(x).square().mean()).backward()
            optimizer.step(), optimizer.zero_grad()
            return loss.detach()

        return [step(own_data(3, 4)) for _ in range(3)], list(model.parameters())

    assert_matches_eager(scenario)


def test_the_example_is_precompiled_and_its_job_then_traces_nothing(cache):
    script = ROOT / "examples/float8.py"
    said = python("-m", "onerank", "precompile", "--world-size", 2, "--json", script, "--backend", "eager").stdout
    (planned,) = json.loads(said)["programs"]
    assert "loss" in torchrun(2, script, "--backend", "eager", ONERANK_COMPILE="never").stdout
    (found,) = json.loads(python("-m", "onerank", "inspect", "--json", cache).stdout)["programs"]
    weights = [each for each in found["inputs"] if each["path"].endswith("weight._local_tensor._tensor")]
    assert weights and all(each["written"] for each in weights)
    assert planned["memory"] == found["memory"]
    assert found["memory"]["kinds"]["optimizer state"] > 2 * 4 * len(weights) * 64 * 256 / 2


def test_a_context_that_was_taken_to_be_only_written():
    drawn = "a subclass with slots + a dict + a table of rules + no function + its own device + wrapped results"
    with Workers(1, Settings()) as workers:
        assert workers.verdict(Program.named(f"{drawn}; Adam; clears before; ops on a wrapper")).kind == "whole"


@pytest.mark.parametrize(("ranks", "count"), [(1, 8), (2, 3)])
def test_drawn_programs_with_subclasses(ranks, count):
    with Workers(ranks, Settings()) as workers:
        for seed in range(count):
            if (verdict := workers.verdict(program := Program.drawn(seed, ranks, has_subclass=True))).is_failure:
                pytest.fail(report(f"seed {seed}", *workers.shrunk(program, verdict)), pytrace=False)
