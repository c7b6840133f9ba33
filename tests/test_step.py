"""A compiled step means what the plain function means, in a job of one."""

import collections
import dataclasses
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_eager, assert_same, both_backends, mlp, replayed, train_step
from torch import nn

import onerank

pytestmark = pytest.mark.core


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(11, 8), nn.BatchNorm1d(8), nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, tokens):
        self.seen = self.seen + len(tokens)
        return self.head(self.norm(self.embed(tokens)).tanh())


@both_backends
def test_whole_step_with_buffers_tied_weights_and_a_changing_rate(backend):
    def step(model, optimizer, tokens):
        loss = F.cross_entropy(model(tokens), tokens.roll(1))
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": loss, "norm": [norm, loss.item()]}

    def scenario(compile):
        model, compiled, results = Tied(), compile(step), []
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-4)
        for rate in (0.0, 0.1, 0, 0.03, 0.03, 0.02):
            optimizer.param_groups[0]["lr"] = rate
            results.append(compiled(model, optimizer, torch.randint(11, (6,))))
        assert model.head.weight is model.embed.weight
        return results, model.state_dict(), optimizer.state_dict()["state"], [p.grad for p in model.parameters()]

    assert_matches_eager(scenario, backend, tolerance=1e-4)


def test_gradients_are_left_and_accumulate():
    def scenario(compile):
        model = mlp()
        step = compile(lambda x, weight: (model(x).sum() * weight).backward())
        inputs = [torch.randn(3, 8, requires_grad=True) for _ in range(6)]
        for number, x in enumerate(inputs):
            if number == 3:
                model.zero_grad()
            step(x, 0.5 * number)
        return [each.grad for each in (*model.parameters(), *inputs)]

    assert_matches_eager(scenario, programs=2)


def test_keyword_order_does_not_matter():
    step = replayed(lambda a, b, *, scale=2: (a - b) * scale)
    a, b = torch.randn(3), torch.randn(3)
    for result in (step(a, b), step(b=b, a=a), step(a, b=b), step(a=a, b=b)):
        assert_same(result, (a - b) * 2)
    assert step.stats.compiled == 1


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Report:
    total: torch.Tensor
    label: str


def test_outputs_keep_their_types_and_identities():
    def fn(x):
        y = x * 2
        return Pair(x, y), Report(y.sum(), "sum"), collections.OrderedDict(again=y), x.max(0), x.shape, x.dtype, None

    x = torch.randn(3)
    pair, report, ordered, best, *rest = replayed(fn)(x)
    assert type(pair) is Pair and pair.first is x and pair.second is ordered["again"]
    assert report.label == "sum" and torch.equal(report.total, (x * 2).sum())
    assert type(ordered) is collections.OrderedDict and best.indices == x.argmax()
    assert rest == [x.shape, x.dtype, None]


@both_backends
def test_writes_views_and_overlapping_inputs(backend):
    def step(a, b):
        a.mul_(2).add_(1)
        own = torch.tensor([1.0, 2.0, 3.0, 4.0])
        own[1:].add_(b[:3])
        return b + 1, a[1:], own.unsqueeze_(0).transpose_(0, 1), a.clone(), a.clone()

    def scenario(compile):
        compiled, results = compile(step), []
        for overlap in (False, True, False, True, True, False):
            whole = torch.randn(8)
            result = compiled(whole[:4], whole[2:6] if overlap else whole[2:6].clone())
            result[1].neg_()  # still a view of the input
            result[3].zero_()  # and these two are apart
            results.append((result, whole))
        return results

    assert_matches_eager(scenario, backend, programs=2)


def test_expanded_and_transposed_examples_are_not_baked_in():
    def scenario(compile):
        step = compile(lambda x: (x + 1).flatten())
        return [step(x) for x in (torch.randn(3).expand(2, 3), torch.randn(2, 3), torch.randn(3, 2).T)]

    assert_matches_eager(scenario, programs=3)


def test_works_as_a_decorator_on_functions_and_methods_and_nests():
    @onerank.compile(backend="eager")
    def double(x):
        return x * 2

    class Trainer:
        def __init__(self):
            self.offset, self.history = torch.ones(2), []

        @onerank.compile(backend="eager")
        def step(self, x):
            return double(x) + self.offset

    trainer = Trainer()
    for number in range(4):
        trainer.history.append(number)  # the step never reads it
        assert_same(trainer.step(torch.full((2,), float(number))), torch.full((2,), 2.0 * number + 1))
    assert (Trainer.step.stats.compiled, double.stats.compiled, double.__name__) == (1, 0, "double")


def test_hooks_on_modules_and_tensors_run():
    def scenario(compile):
        model = mlp()
        model[0].register_forward_hook(lambda module, inputs, output: output * 3)
        step = compile(lambda x: model(x).sum().backward())
        for number in range(5):
            if number == 3:
                model[2].weight.register_hook(lambda gradient: gradient * 10)
            model.zero_grad()
            step(torch.randn(2, 8))
        return [p.grad for p in model.parameters()]

    assert_matches_eager(scenario, programs=2)


def test_evaluation_beside_training_and_eager_calls_in_between():
    def scenario(compile):
        model = nn.Sequential(nn.BatchNorm1d(8), mlp())
        optimizer, results = torch.optim.Adam(model.parameters()), []
        train, evaluate = compile(train_step), compile(lambda x: model(x))
        for number in range(4):
            results.append((train_step if number == 2 else train)(model.train(), optimizer, torch.randn(4, 8)))
            model.eval()
            with torch.inference_mode() if number % 2 else torch.no_grad():
                results.append(evaluate(torch.randn(4, 8)))
                assert results[-1].is_inference() == bool(number % 2) and not results[-1].requires_grad
        return results

    assert_matches_eager(scenario, programs=3)


@both_backends
def test_autocast_and_floats_that_vary(backend):
    def step(model, x, scale):
        with torch.autocast("cpu", torch.bfloat16):
            y = model(x) * scale
        y.float().sum().backward()
        return y.detach()

    def scenario(compile):
        model, compiled, results = mlp(), compile(step), []
        for scale in (0.999, 2.5, -1.0):
            model.zero_grad()
            results.append((compiled(model, torch.randn(4, 8), scale), model[0].weight.grad))
        return results

    assert_matches_eager(scenario, backend, tolerance=2e-2)


@both_backends
def test_a_marked_dimension_is_one_program(backend):
    def scenario(compile):
        model, step = mlp(), compile(train_step)
        optimizer, batches = torch.optim.SGD(model.parameters(), 0.1), [torch.randn(n, 8) for n in (4, 7, 2, 40, 1)]
        torch._dynamo.mark_dynamic(batches[0], 0)
        return [step(model, optimizer, batch) for batch in batches], model.state_dict()

    assert_matches_eager(scenario, backend, programs=2)  # a size of 1 is apart


def test_a_short_last_batch_is_one_more_program():
    def scenario(compile):
        step = compile(lambda x: x.mean(0))
        return [step(torch.randn(rows, 3)) for rows in (4, 4, 4, 3) * 3]

    assert_matches_eager(scenario, programs=2)


@both_backends
def test_sizes_that_depend_on_data(backend):
    def scenario(compile):
        step = compile(lambda x: (x[x > 0].sqrt() + 1, len(x.nonzero().T)))
        return [step(x) for x in (torch.randn(9), -torch.ones(9), torch.eye(9)[0])]

    assert_matches_eager(scenario, backend)


def test_eager_autograd_sees_that_a_step_changed_a_parameter():
    model = mlp()
    optimizer, loss = torch.optim.SGD(model.parameters(), 0.1), model(torch.randn(2, 8)).sum()
    replayed(train_step)(model, optimizer, torch.randn(2, 8))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_capture_only_traces(cache):
    model = mlp()
    optimizer, step = torch.optim.AdamW(model.parameters()), onerank.compile(train_step)
    before = [p.clone() for p in model.parameters()]
    (program,) = step.capture(model, optimizer, torch.randn(2, 8)).programs
    compile(str(program), "graph", "exec")
    assert program.ranks == (0,) and "aten.addmm" in str(program)
    assert_same(list(model.parameters()), before, 0)
    assert not optimizer.state and not cache.exists() and step.stats.compiled == 0


def test_a_step_does_not_keep_a_deleted_model_alive():
    model, step = mlp(), replayed(lambda model, x: model(x))
    for _ in range(3):
        step(model, torch.randn(2, 8))
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize(
    ("options", "named"), [({"backend": "cuda"}, "`backend`"), ({"cache_dir": 3}, "`cache_dir`"), ({"fn": 1}, "`fn`")]
)
def test_bad_arguments_are_named(options, named):
    with pytest.raises(onerank.Error, match=named):
        onerank.compile(**{"fn": abs, **options})


def test_a_recurrent_layer_and_a_tensor_kept_on_a_module():
    class Recurrent(nn.LSTM):
        def forward(self, x):
            output, self.memory = super().forward(x)
            return output

    def scenario(compile):
        model, step = Recurrent(8, 8), compile(train_step)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return [(step(model, optimizer, torch.randn(3, 2, 8)), model.memory) for _ in range(3)], model.state_dict()

    assert_matches_eager(scenario, programs=2)  # the second finds `memory` set
