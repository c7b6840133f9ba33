"""`flex_attention`, `torch.cond` and `while_loop`."""

import functools

import pytest
import torch
import torch.distributed as dist
from cluster import on_ranks, python
from support import assert_matches_eager, assert_same, both_backends, gradients, mlp, own_data, replayed
from torch._higher_order_ops import scan, while_loop
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import onerank

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def within_documents(document):
    length = len(document)
    return create_block_mask(
        lambda b, h, q, k: (q >= k) & (document[q] == document[k]), None, None, length, length, "cpu", 32
    )


@pytest.mark.core
@both_backends
def test_attention_over_documents_that_change_is_one_program(backend):
    def step(query, memory, slopes, document, given, cap):
        def biased(score, b, h, q, k):
            return (score / cap).tanh() * cap - slopes[1:][h] * (q - k)

        made = flex_attention(query, memory, memory, biased, within_documents(document), enable_gqa=True)
        return made, flex_attention(memory.transpose(0, 1), memory.transpose(0, 1), memory.transpose(0, 1), None, given)

    def scenario(compile):
        compiled, seen = compile(step), []
        for size in (9, 40, 70):
            documents = [torch.arange(80) // each for each in (size, size + 3)]
            tensors = torch.randn(2, 4, 80, 16), torch.randn(2, 2, 80, 16), torch.rand(5)
            seen.append(compiled(*tensors, documents[0], within_documents(documents[1]), size / 3))
        return seen

    with torch.compiler.set_stance("force_eager"):  # else the reference goes through Dynamo
        assert_matches_eager(scenario, backend, tolerance=1e-4)


@on_ranks(4)
def test_each_ranks_offset_in_the_sequence_is_an_input():
    def step(query, memory):
        offset = dist.get_rank() * query.size(2)
        mask = create_block_mask(lambda b, h, q, k: q + offset >= k, None, None, query.size(2), memory.size(2), "cpu")
        return flex_attention(query, memory, memory, lambda s, b, h, q, k: s - 0.1 * (offset + q - k), mask)

    assert_matches_eager(lambda compile: compile(step)(own_data(1, 2, 16, 16), torch.randn(1, 2, 64, 16)), "inductor")


def test_attention_makes_no_dense_scores_and_serves_other_lengths():
    def step(x):
        return flex_attention(x, x, x, lambda score, b, h, q, k: torch.where(q >= k, score, -torch.inf))

    compiled = onerank.compile(step, dynamic=True, fullgraph=True)
    for length in (300, 1024):
        x = torch.randn(1, 2, length, 16)
        assert_same(compiled(x), torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True), 1e-4)
    with torch.profiler.profile(profile_memory=True) as profile:
        compiled(x)
    assert max(each.self_cpu_memory_usage for each in profile.events()) < 1024 * 1024 * 4
    assert compiled.stats.compiled == 1


def test_attention_runs_on_any_number_of_threads(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    step, (query, key, value) = onerank.compile(flex_attention, fullgraph=True), torch.randn(3, 4, 8, 256, 16)
    for threads in (1, 32):
        torch.set_num_threads(threads)
        assert_same(step(query, key, value), torch.nn.functional.scaled_dot_product_attention(query, key, value), 1e-4)


def test_attentions_gradients_reach_what_its_function_captures(monkeypatch):
    """PyTorch has them only on a GPU, so its check is lifted and its dense operator runs."""
    monkeypatch.setattr(torch.nn.attention.flex_attention, "_validate_device", lambda *_: None)

    def dense(x, bias):
        scores = (x @ x.mT / 4).tanh() * (bias * 2)[:, None, None]
        return scores.softmax(-1) @ x, scores.logsumexp(-1)

    def fused(x, bias):
        doubled = bias * 2
        out, aux = flex_attention(x, x, x, lambda s, b, h, q, k: s.tanh() * doubled[h], return_aux=AuxRequest(lse=True))
        return out, aux.lse

    inputs, found = (torch.randn(2, 3, 8, 16, requires_grad=True), torch.randn(3, requires_grad=True)), []
    for step in (replayed(fused), dense):
        out, lse = step(*inputs)
        found.append(torch.autograd.grad(out.sin().sum() + lse.square().sum(), inputs))
    assert_same(*found, 1e-4)


@pytest.mark.core
@both_backends
def test_a_cond_in_each_layer_is_one_program_with_gradients(backend):
    def step(cond, layers, x):
        for layer in layers:
            scale = layer[0].weight.sum()  # captured beside the weight that it comes from
            x = cond(x.sum() > 0, lambda x, f=layer, s=scale: f(x).sin() * s, lambda x: x.t().cos().t() - 1, (x,))
        x.square().sum().backward()
        return x.detach()

    def in_python(pred, true_fn, false_fn, operands):
        return (true_fn if pred else false_fn)(*operands)

    layers, compiled = [mlp(4, 4) for _ in range(3)], onerank.compile(step, backend=backend, fullgraph=True)
    for _ in range(6):
        x, found = torch.randn(2, 4, requires_grad=True), []
        for each, cond in ((compiled, torch.cond), (step, in_python)):
            x.grad = None
            for parameter in (parameters := [each for layer in layers for each in layer.parameters()]):
                parameter.grad = torch.zeros_like(parameter)
            found.append((each(cond, layers, x), x.grad, [each.grad for each in parameters]))
        assert_same(*found, 1e-4)
    assert compiled.stats.compiled == 1


@both_backends
def test_a_loop_of_any_length_is_one_program_with_gradients(backend):
    class Halved(torch.autograd.Function):  # its gradient is not that of its ops
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient / 2)

    def run(loop, weight, x, turns):
        def body(turn, x):
            x = torch.cond(turn % 2 == 0, lambda x: x * Halved.apply(weight), lambda x: x + weight, (x,))
            return turn + 1, x.tanh()

        return loop(lambda turn, x: turn < turns, body, (torch.tensor(0), x))

    def in_python(test, body, carried):
        while test(*carried):
            carried = body(*carried)
        return carried

    compiled, weight = onerank.compile(run, backend=backend, fullgraph=True), torch.rand(3, requires_grad=True)
    for turns in (0, 3, 300):
        x, found = torch.randn(3, requires_grad=True), []
        for each, loop in ((compiled, while_loop), (run, in_python)):
            with torch.compiler.set_stance("default"), pytest.MonkeyPatch.context() as patch:
                if loop is in_python:
                    patch.setattr(torch, "cond", lambda pred, yes, no, operands: (yes if pred else no)(*operands))
                count, y = each(loop, weight, x, torch.tensor(turns))
            found.append((count, y.detach(), torch.autograd.grad(y.sum(), (x, weight), materialize_grads=True)))
        assert_same(*found, 1e-4)
    assert compiled.stats.compiled == 1


def test_a_cond_under_a_checkpoint_and_autocast():
    def scenario(compile):
        def block(x):
            return torch.cond(x.mean() > 0, lambda x: model(x), lambda x: model(-x) * 2, (x,))

        def step(x):
            with torch.autocast("cpu"):
                checkpoint(block, x.exp() - 1, use_reentrant=False).float().sum().backward()

        model = mlp()
        compile(step)(torch.randn(4, 8))
        return gradients(model)

    assert_matches_eager(scenario, tolerance=2e-2)


@on_ranks(2)
def test_sides_that_communicate_or_count_become_branches_on_data():
    def summed(x):
        seen.append("summed")
        dist.all_reduce(x := x.clone())
        return x

    seen, step = [], replayed(lambda x, flag: torch.cond(flag, summed, lambda x: x[:1] * 2, (x,)))
    assert [step(torch.ones(2), torch.tensor(flag)).tolist() for flag in (False, True, False)] == [[2], [2, 2], [2]]
    assert seen == ["summed"]


def test_a_loop_that_carries_an_int_or_draws_runs_as_python():
    def step(x):
        return while_loop(lambda n, x: n < 2, lambda n, x: (n + 1, torch.cat([x, torch.rand(1)])), (0, x))

    count, x = replayed(step)(torch.ones(1))
    assert count == 2 and len(set(x.tolist())) == 3


def test_other_higher_order_ops_are_refused_by_name():
    with pytest.raises(onerank.Error, match=r"test_higher_order.py:\d+.*`scan`"):
        replayed(lambda x: scan(lambda total, x: (total + x, total * x), x[0], x))(torch.ones(3, 2))


FIRST_USE_OF_DYNAMO = """
import torch, onerank
from torch.nn.attention.flex_attention import flex_attention
def step(model, optimizer, x):
    model(flex_attention(x, x, x)).sum().backward()
    optimizer.step()
model = torch.nn.Linear(16, 16)
optimizer = torch.optim.AdamW(model.parameters())
onerank.compile(step, backend="eager", fullgraph=True)(model, optimizer, torch.ones(1, 1, 8, 16))
print(int(optimizer.state[model.weight]["step"]))
"""


def test_a_step_in_which_flex_attention_starts_dynamo_compiles_and_loads():
    """Dynamo patches modules and optimizers once in a process, and here in the midst of the trace."""
    for may_compile in ("auto", "never"):
        assert python("-c", FIRST_USE_OF_DYNAMO, ONERANK_COMPILE=may_compile).stdout == "1\n"
