"""`mode="reduce-overhead"`: values against the same step without CUDA graphs, and what each call launches."""

import collections
import copy
import functools
import gc
import sys
import threading
import time
import weakref

import check
import pytest
import torch
import torch.nn.functional as F
from samples import RANDOM, SAMPLES, with_gradients
from stand_in import runtime, values
from support import assert_same, both_backends
from test_samples import WITHOUT_VALUES
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import onerank
from onerank.runtime import graph_pool, replayer

MODE = "reduce-overhead"


@pytest.fixture(autouse=True, scope="module")
def computing():
    torch.cuda.set_device(1)
    with values.computed():
        yield


@pytest.fixture(autouse=True)
def every_capture_succeeds(caplog, request):
    yield
    stops = [each.getMessage() for each in caplog.get_records("call") if "no more CUDA graphs" in each.getMessage()]
    assert len(stops) == ("one_warning" in request.node.name), stops


def data(*shape):
    return torch.randn(shape or (4, 8)).cuda()


def network(*middle):
    return nn.Sequential(nn.Linear(8, 8), nn.GELU(), *middle, nn.Linear(8, 8), nn.Tanh()).cuda()


def chain(x):
    """Long enough for a graph on either back end."""
    return ((x @ x.mT).sin() @ x).cos().cumsum(-1) * 2


def train(model, optimizer, x):
    (loss := model(x).square().mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def graphed(fn, backend="eager", **options):
    return onerank.compile(fn, backend=backend, mode=MODE, **{"fullgraph": True, **options})


def counts_with_same_values(scenario, backend="eager", tolerance=1e-5, **options):
    """`scenario(compile)` yields after each call. All is compared at the end, so that an overwritten result shows."""
    found, counts = [], []
    for mode in (None, MODE):
        torch.manual_seed(0)
        calls = scenario(
            lambda fn, mode=mode: onerank.compile(fn, backend=backend, mode=mode, **{"fullgraph": True, **options})
        )
        found.append(results := [])
        counts.clear()
        while not results or results[-1] is not StopIteration:
            counts.append(
                runtime.counted(lambda calls=calls, results=results: results.append(next(calls, StopIteration)))
            )
    assert_same(found[1][:-1], found[0][:-1], tolerance)
    return counts[:-1]


def replays(counts):
    return [each["replays"] for each in counts]


def assert_settled(counts, graphs=1, launches=None):
    """Of the last call."""
    assert (counts[-1]["replays"], counts[-1]["captures"]) == (graphs, 0)
    assert launches is None or sum(counts[-1][name] for name in runtime.DEVICE_WORK) <= launches


def state(model):
    return [each.clone() for each in model.state_dict().values()]


# Inputs and results.


@both_backends
def test_results_last_over_many_calls(backend):
    def scenario(compile):
        step = compile(lambda x: (y := chain(x), y[1:].T, y.argmax(), x[0]))
        for x in [data() for _ in range(6)]:
            yield step(x)

    counts = counts_with_same_values(scenario, backend)
    assert replays(counts) == [0, 1, 1, 1, 1, 1]
    assert_settled(counts, launches=3)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.T[:4],
        lambda x: x[::2],
        lambda x: x[0].expand(4, 8),
        lambda x: x[0].unfold(0, 4, 1),
        lambda x: x[:0],
        lambda x: torch.complex(x, x + 1).conj().imag,
    ],
)
def test_a_batch_in_any_layout(view):
    def scenario(compile):
        step = compile(chain)
        for _ in range(4):
            yield step(view(data(8, 8)))

    assert_settled(counts_with_same_values(scenario))


@both_backends
def test_an_argument_that_is_written_to(backend):
    def scenario(compile):
        step = compile(lambda x: chain(chain(x.mul_(2)) + 1))
        for whole in [data(8, 8) for _ in range(4)]:
            yield step(whole[::2]), whole

    assert_settled(counts_with_same_values(scenario, backend))


@pytest.mark.parametrize("writes", [False, True])
def test_arguments_that_overlap(writes):
    def scenario(compile):
        step, wholes = compile(lambda a, b: chain(a.add_(1) if writes else a) + b), [data(5, 8) for _ in range(4)]
        for whole in (*wholes, wholes[0], wholes[0]):
            yield step(whole[:-1], whole[1:]), whole.clone()

    assert replays(counts_with_same_values(scenario)) == ([0, 0, 0, 0, 1, 1] if writes else [0, 1, 1, 1, 1, 1])


@both_backends
@pytest.mark.parametrize("change", ["replaced", "moved", "state loaded"])
def test_what_moves_on_the_third_call_is_never_stale(change, backend):
    def scenario(compile):
        model, step, old = network(nn.BatchNorm1d(8)), compile(train), []
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, eps=1e-3, fused=True)
        for call in range(6):
            old += [*(each.data for each in model.parameters()), optimizer.state_dict()]
            if call == 2 and change == "replaced":
                model[0].weight, model[2].running_mean = nn.Parameter(data(8, 8)), data(8)
            elif call == 2 and change == "moved":
                model[0].weight.data = model[0].weight.data * 2
            elif call == 2:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            model.zero_grad()
            yield step(model, optimizer, data()), state(model)

    assert replays(counts_with_same_values(scenario, backend, 1e-4)) == [0, 1, 0, 1, 1, 1]


def test_a_tensor_that_the_step_replaces():
    def step(cell, x):
        cell.hidden = chain(x + cell.hidden)

    def scenario(compile):
        cell, compiled = nn.Module(), compile(step)
        cell.hidden = data()
        for _ in range(6):
            compiled(cell, data())
            yield cell.hidden

    assert_settled(counts_with_same_values(scenario))


@both_backends
def test_sizes_in_turns(backend):
    def scenario(compile):
        step = compile(lambda x: chain(x) / len(x))
        for rows in (3, 5, 9) * 3:
            yield step(data(rows, 8))

    assert replays(counts_with_same_values(scenario, backend, dynamic=True)) == [0] * 3 + [1] * 6


def test_too_many_sizes_give_one_warning(monkeypatch):
    def scenario(compile):
        step = compile(chain)
        for rows in (3, 3, 4, 4, 5, 5, 6, 6, 3):
            yield step(data(rows, 8))

    monkeypatch.setattr(replayer, "_MOST_CAPTURES", 2)
    assert replays(counts_with_same_values(scenario, dynamic=True)) == [0, 1, 0, 1, 0, 0, 0, 0, 1]


def test_an_int_that_is_new_on_every_call():
    def scenario(compile):
        step = compile(lambda x, count: chain(chain(x)[count % 4] + count + x))
        for count in range(2, 8):
            yield step(data(), count)

    assert_settled(counts_with_same_values(scenario), graphs=2)


def test_two_steps_in_turns_share_their_memory():
    def scenario(compile):
        first, second, x = compile(chain), compile(lambda x: chain(x.T + 1).T / 9), data()
        for _ in range(4):
            yield (y := first(x)), (x := second(y))

    assert_settled(counts_with_same_values(scenario), graphs=2)
    steps = [graphed(lambda x, n=n: chain(x) + n) for n in range(4)]
    reserved = [(step(x := data()), step(x), torch.cuda.memory_reserved())[2] for step in steps]
    assert len(set(reserved[1:])) == 1


# Numbers.

OPTIMIZERS = {
    "AdamW": (torch.optim.AdamW, {"eps": 1e-3}),
    "fused AdamW": (torch.optim.AdamW, {"eps": 1e-3, "fused": True}),
    "fused SGD": (torch.optim.SGD, {"momentum": 0.9, "fused": True}),
    "capturable Adam": (torch.optim.Adam, {"eps": 1e-3, "capturable": True}),
    "Adam by tensor": (torch.optim.Adam, {"eps": 1e-3, "foreach": False}),
    "SGD": (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    "RMSprop": (torch.optim.RMSprop, {"eps": 1e-3}),
}


@both_backends
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_scheduled_rate(name, backend):
    def step(model, optimizer, scheduler, x):
        loss = train(model, optimizer, x)
        scheduler.step()
        return loss

    def scenario(compile):
        (kind, options), model, compiled = OPTIMIZERS[name], network(), compile(step)
        optimizer = kind(model.parameters(), 0.05, **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        for x in [data() for _ in range(5)]:
            yield compiled(model, optimizer, scheduler, x), list(model.parameters())

    counts = counts_with_same_values(scenario, backend, 1e-4)
    assert counts[-1]["syncs"] == 0
    assert_settled(counts, launches=8)


def test_a_scheduler_that_changes_the_momentum_too():
    def scenario(compile):
        model, step = network(), compile(train)
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3, fused=True)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
        for _ in range(6):
            yield step(model, optimizer, data()), state(model), scheduler.step()

    assert_settled(counts_with_same_values(scenario))


FLOAT_USES = {
    "mul": lambda x, f: x * f,
    "div": lambda x, f: x / f,
    "add": lambda x, f: x.add_(f),
    "sub": lambda x, f: x - f,
    "rsub": lambda x, f: f - x,
    "lerp": lambda x, f: x.lerp(x.sin(), f),
    "alpha": lambda x, f: x.add(x[0], alpha=f).sub_(x.cos(), alpha=f * 2),
    "value": lambda x, f: x.addcmul(x.sin(), x, value=f).addcdiv_(x[:1], x.exp(), value=-f),
    "foreach": lambda x, f: torch._foreach_div(torch._foreach_mul([x, x + 1], f), f + 1)[1],
}
OTHER_FLOAT_USES = {
    "clamp": lambda x, f: x.clamp(max=f),
    "bfloat16": lambda x, f: (x.bfloat16() * f).float(),
    "float64": lambda x, f: (x.double() + 1e6 * f).frac().float(),
    "rounded": lambda x, f: x.div(f, rounding_mode="floor"),
    "expanded": lambda x, f: x.addcmul(x[0].expand(4, 8), x, value=f),
    "on the host": lambda x, f: x * torch.full((), f),
}


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "eager") for name in FLOAT_USES | OTHER_FLOAT_USES), ("value", "inductor"), ("bfloat16", "inductor")],
)
def test_a_float_that_varies(name, backend):
    def scenario(compile):
        use = (FLOAT_USES | OTHER_FLOAT_USES)[name]
        step = compile(lambda x, f: chain(use(chain(x), f) / 16))
        for f in (0.3, 0.7, 1.1, 0.1):
            yield step(data(), f)

    assert_settled(counts_with_same_values(scenario, backend, 1e-4), graphs=1 if name in FLOAT_USES else 2)


@both_backends
def test_masks_are_fresh_and_follow_the_generator(backend):
    def scenario(compile):
        step, x = compile(lambda x: F.dropout(chain(x))), data()
        for call in range(7):
            if call == 2:
                saved = torch.cuda.get_rng_state()
            if call == 4:
                torch.cuda.set_rng_state(saved)
            if call == 6:
                torch.manual_seed(0)
            masks.append(tuple((result := step(x)).eq(0).flatten().tolist()))
            yield result

    masks = []
    assert_settled(counts_with_same_values(scenario, backend))
    assert list(map(masks.index, masks[7:])) == [0, 1, 2, 3, 2, 3, 0]


# What runs between graphs.

kept = []


@torch.library.custom_op("test_graphs::keep", mutates_args=())
def keep(x: torch.Tensor) -> torch.Tensor:
    kept.append(x)
    return x + len(kept)


keep.register_fake(torch.empty_like)
inner_step = functools.cache(lambda: graphed(chain))


@torch.library.custom_op("test_graphs::nested", mutates_args=())
def nested(x: torch.Tensor) -> torch.Tensor:
    return inner_step()(x)


nested.register_fake(torch.empty_like)

BETWEEN = {
    "item": lambda x: x * x.sum().item(),
    "branch": lambda x: x.sin() if x[0, 0] > 0 else x.cos(),
    "host": lambda x: x.cpu().flip(0).cuda(),
    "sizes from data": lambda x: x + x[x > 0].sum(),
    "masked assignment": lambda x: x.index_put_((x[:, 0] > 0,), x[0].clone()),
    "a fill value on the GPU": lambda x: x.masked_fill_(x > 0, x.mean()),
    "a stock draw": lambda x: x + x.softmax(1).multinomial(1),
    "attention that draws": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.5)[0, 0],
    "cond": lambda x: torch.cond(x[0, 0] > 0, torch.sin, torch.cos, (x,)),
    "synchronize": lambda x: (torch.cuda.synchronize(), x)[1],
    "custom op": keep,
    "another step": nested,
}


@pytest.mark.parametrize("name", BETWEEN)
def test_what_cannot_be_captured(name):
    def scenario(compile):
        middle = BETWEEN[name]
        step = compile(lambda x: chain(middle(y := chain(x)) / 16) + y)
        kept.clear()
        for _ in range(9):
            yield step(data()), kept.copy()

    assert_settled(counts_with_same_values(scenario), graphs=2)


def test_a_failed_capture_gives_one_warning(monkeypatch):
    def scenario(compile):
        step = compile(lambda x: chain((y := chain(x.add_(1))) * y[0, 0].item()).index_put_((x > 0,), y[0, 0]) + y)
        for x in [data() for _ in range(4)]:
            yield step(x), x

    monkeypatch.setattr("onerank.graph.ir.TAKE_MASKS", ())  # so that an op which syncs is taken for one that does not
    assert replays(counts_with_same_values(scenario)) == [0, 1, 0, 0]
    step = graphed(chain)
    assert [runtime.counted(step, data())["replays"] for _ in range(2)] == [0, 1]


def test_an_error_between_graphs_leaves_the_step_usable():
    def scenario(compile):
        step = compile(lambda x, order: chain(chain(x).cpu()[order].cuda()))
        for last in (3, 9, 3, 9, 3):
            try:
                yield step(data(), torch.tensor([2, 1, 0, last]))
            except IndexError:
                yield None

    assert_settled(counts_with_same_values(scenario), graphs=2)


def test_a_step_that_raises_has_made_only_the_writes_before_that():
    def step(model, optimizer, x):
        model.batches.add_(1)
        return train(model, optimizer, failing(x))

    model, compiled = network(), graphed(step)
    model.batches, optimizer = torch.zeros(()).cuda(), torch.optim.AdamW(model.parameters())
    compiled(model, optimizer, data())
    with pytest.raises(ValueError, match="a bad batch"):
        compiled(model, optimizer, data() * torch.nan)
    assert optimizer.state[model[0].weight]["step"] == 1 and model.batches == 2


@torch.library.custom_op("test_graphs::failing", mutates_args=())
def failing(x: torch.Tensor) -> torch.Tensor:
    if x.isnan().any():
        raise ValueError("a bad batch")
    return x.clone()


failing.register_fake(torch.empty_like)


# Modules, and calls in parts.


@both_backends
def test_two_forward_passes_before_their_backward_passes(backend):
    def scenario(compile):
        model = compile(network(nn.LayerNorm(8), nn.Dropout()))
        for _ in range(3):
            inputs = [data().requires_grad_() for _ in range(2)]
            for output in (outputs := list(map(model, inputs))):
                output.sin().sum().backward()
            yield outputs, [each.grad.clone() for each in (*inputs, *model.parameters())]

    assert_settled(counts_with_same_values(scenario, backend), graphs=4)


def test_a_loss_in_chunks(monkeypatch, cache):
    def step(x, weight, labels):
        loss = F.cross_entropy((x @ x.T @ x / 64) @ weight.T, labels)
        return loss.detach(), torch.autograd.grad(loss, (x, weight))

    def scenario(compile):
        compiled = compile(step)
        for _ in range(3):
            yield compiled(
                data(80, 4).requires_grad_(), data(128, 4).requires_grad_(), torch.randint(128, (80,)).cuda()
            )

    monkeypatch.setattr("onerank.lower.passes.losses.chunking._FEWEST_BYTES", 0)
    monkeypatch.setattr("onerank.lower.passes.losses.chunking.rows_at_once", lambda *_: 32)
    assert_settled(counts_with_same_values(scenario, "inductor"))
    assert all(b"in_chunks(" in path.read_bytes() for path in cache.iterdir())


def test_gradients_that_the_optimizer_clips_are_left_clipped():
    def step(model, optimizer, x):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return chain(x)

    def scenario(compile):
        model, compiled = network(), compile(step)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            for each in model.parameters():
                each.grad = data(*each.shape)
            compiled(model, optimizer, data())
            yield state(model), [each.grad for each in model.parameters()]

    assert_settled(counts_with_same_values(scenario, "inductor"))


def test_gradient_accumulation():
    def step(model, optimizer, x, is_last):
        model(x).square().mean().backward()
        if is_last:
            optimizer.step()
            optimizer.zero_grad()

    def scenario(compile):
        model, compiled = network(), compile(step)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for call in range(9):
            compiled(model, optimizer, data(), call % 3 == 2)
            yield state(model), [each.grad for each in model.parameters()]

    assert replays(counts_with_same_values(scenario)) == [0] * 3 + [1] * 6


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        heads = self.mix(self.norm(x))[None, None]
        return x + F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)[0, 0].tanh()


def layers():
    return nn.Sequential(*(Layer() for _ in range(4))).cuda()


@pytest.mark.parametrize(
    ("way", "backend", "graphs"), [("whole", "inductor", 1), ("by block", "eager", 8), ("in parts", "eager", 3)]
)
def test_a_model_of_equal_blocks(way, backend, graphs):
    def refused(*args):
        time.time()
        return train(*args)

    def scenario(compile):
        model = layers()
        for at in range(4) if way == "by block" else ():
            model[at] = compile(model[at])
        step = train if way == "by block" else compile(train if way == "whole" else refused)
        optimizer = torch.optim.RMSprop(model.parameters(), eps=1e-3)
        for _ in range(4):
            yield step(model, optimizer, data()), state(model)

    assert_settled(counts_with_same_values(scenario, backend, 1e-4, fullgraph=way != "in parts"), graphs)


@both_backends
def test_flex_attention_is_captured_where_it_is_fused(backend):
    def attend(x):
        return flex_attention(x, x @ x, x, lambda score, b, h, q, k: score - (q - k) / 8, mask) @ x @ x

    def scenario(compile):
        step = compile(attend)
        for _ in range(3):
            yield step(data(1, 1, 16, 16))

    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 16, 16, "cuda")
    assert replays(counts_with_same_values(scenario, backend)) == [0, *[backend == "inductor"] * 2]


@pytest.mark.parametrize(("dtype", "launches"), [(torch.bfloat16, 3), (torch.float32, None)], ids=str)
def test_experts_with_new_routing(dtype, launches):
    def scenario(compile):
        step = compile(with_gradients(lambda a, b, ends: torch._grouped_mm(chain(a), b, ends)))
        for ends in ([1, 4], [0, 2], [3, 3], [2, 4]):
            yield step(
                *(data(*shape).to(dtype).requires_grad_() for shape in ((4, 8), (2, 8, 8))),
                torch.tensor(ends).int().cuda(),
            )

    counts = counts_with_same_values(scenario)
    assert counts[-1]["replays"] == 1 if launches else counts[-1]["replays"] > 1


def test_every_common_op_is_captured_or_known_not_to_be():
    replayed = collections.Counter()
    for name in (SAMPLES | RANDOM).keys() - WITHOUT_VALUES:
        function, args = (SAMPLES | RANDOM)[name](torch.float32)
        step, results = graphed(with_gradients(function)), []
        for _ in range(3):
            torch.manual_seed(0)
            given = copy.deepcopy(args)
            replayed[name] += runtime.counted(
                lambda step=step, given=given, results=results: results.append(step(*given))
            )["replays"]
        assert_same(results[1:], results[:1] * 2, 0)
    assert len(+replayed) > 20


# The surroundings of a call.


def test_observed_calls_and_other_captures_run_plainly():
    model, x = layers().requires_grad_(False), data()
    step = functools.partial(graphed(lambda model, x: model(x)), model)
    wanted, results = [step(x) for _ in range(2)][-1], []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert runtime.counted(lambda: results.append(step(x)))["replays"] == 0
    assert {"model.0.mix", "model.3.mix"} <= {each.name for each in profile.events()}
    with torch.autograd.set_detect_anomaly(True):
        assert runtime.counted(lambda: results.append(step(x)))["replays"] == 0
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results.append(step(x))
    graph.replay()
    assert_same(results, [wanted] * 3)


def test_an_error_in_a_block_names_its_module():
    model = nn.Sequential(*(nn.Sequential(nn.Embedding(8, 8), Rounded(at)) for at in (7, 7, 7, 7, 7))).cuda()
    model[2][0].weight.data.fill_(torch.nan)
    with pytest.raises(IndexError, match=r"in `model\.3\.0`"), torch.no_grad():
        graphed(lambda model, x: model(x))(model, torch.arange(4).cuda())


class Rounded(nn.Module):
    def __init__(self, most):
        super().__init__()
        self.most = most

    def forward(self, x):
        return x.sum(-1).clamp(0, self.most).long()


def test_a_call_on_another_stream_waits_for_the_last():
    step, x = graphed(chain), data()
    step(x), step(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert [runtime.counted(step, x)["waits"] for _ in range(2)] == [1, 0]


def test_a_call_runs_plainly_while_another_thread_replays():
    step, x, counts = graphed(chain), data(), []
    step(x), step(x)

    def call():
        torch.cuda.set_device(x.device)
        counts.append(runtime.counted(step, x)["replays"])

    with replayer._in_use:
        (thread := threading.Thread(target=call)).start()
        thread.join()
    call()
    assert counts == [0, 1]


def test_inference_mode_and_training_in_turns():
    def scenario(compile):
        model = compile(network())
        for _ in range(3):
            with torch.inference_mode():
                yield model(data())
            yield torch.autograd.grad(model(data()).sum(), list(model.parameters()))

    assert replays(counts_with_same_values(scenario)) == [0, 0, 1, 2, 1, 2]


def test_graphs_are_freed_with_their_step():
    step, x = graphed(chain), data()
    step(x), step(x)
    graphs = [each for each in gc.get_objects() if type(each) is torch.cuda.CUDAGraph]
    references = list(map(weakref.ref, graphs))
    del step, graphs
    inner_step.cache_clear()
    gc.collect()
    assert references and not any(each() for each in references) and not graph_pool.GraphPool._by_device


@pytest.mark.parametrize("variable", [{"ONERANK_VERIFY": "5"}, {"ONERANK_COMPILE": "never"}], ids=str)
def test_verified_or_restarted(variable, monkeypatch):
    def run(step):
        torch.manual_seed(0)
        model = network(nn.Dropout())
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, eps=1e-3)
        losses = [step(model, optimizer, data()) for _ in range(4)]
        assert runtime.counted(step, model, optimizer, data())["replays"]
        return losses, state(model)

    wanted = run(graphed(train, "inductor"))
    monkeypatch.setenv(*next(iter(variable.items())))
    assert_same(run(step := graphed(train, "inductor")), wanted, 0)
    assert (step.stats.compiled, step.stats.loaded) == (0, 1)


# Ranks.

ON_RANKS = """
import gc, torch, torch.distributed as dist, onerank, parts
from stand_in import runtime
def chain(x):
    return ((x @ x.mT).sin() @ x).cos().cumsum(-1)
def reduced(x, group=None):
    dist.all_reduce(y := chain(x), group=group)
    return chain(y)
def with_a_message(x):
    peer = 1 - dist.get_rank()
    works = dist.batch_isend_irecv([dist.P2POp(dist.isend, x, peer), dist.P2POp(dist.irecv, got := x * 0, peer)])
    y = reduced(x)
    [each.wait() for each in works]
    return y + got
def last_counts(fn, *others):
    steps.append(step := onerank.compile(fn, backend="eager", fullgraph=True, mode="reduce-overhead"))
    for x in torch.randn(3, 2, 4, 8)[:, parts.RANK].cuda():
        counts = runtime.counted(lambda: parts.compare(step(x, *others), fn(x, *others)))
    return counts["replays"], counts["collectives"]
def graphs():
    return sum(type(each) is torch.cuda.CUDAGraph for each in gc.get_objects())
steps = []
with parts.on_a_gpu():
    parts.join()
    said = [last_counts(reduced), last_counts(reduced, dist.new_group(backend="gloo")), graphs()]
    dist.destroy_process_group(dist.new_group())
    said += [graphs(), last_counts(with_a_message)[0]]
print(said)
"""


def test_groups_of_each_kind_and_their_end(tmp_path):
    said = check.job([sys.executable, "-c", ON_RANKS], 2, tmp_path, time.monotonic() + 150)
    assert said == "[(1, 1), (0, 0), 2, 0, 2]"
