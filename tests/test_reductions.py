"""DDP and FSDP2 within a whole step reduce exactly when eager does. What a trace cannot follow is refused."""

import dataclasses
import types

import pytest
import torch
import torch.distributed as dist
from cluster import on_ranks
from support import assert_matches_eager, assert_same, gradients, line, own_data, replayed
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import onerank


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.scale = nn.Linear(4, 4), nn.Linear(4, 4), nn.Parameter(torch.ones(4))

    def forward(self, x, how=None):
        return how(self, x) if how else self.b(self.a(x).tanh()) * self.scale


def distribution(net, x):
    return torch.distributions.Normal(net.forward(x), 1.0, validate_args=False)


def stored(net, x):
    net.loss = net.forward(x).sin().sum()


def with_auxiliary(net, x):
    net.loss = (hidden := net.a(x)).square().sum()
    return net.b(hidden) * net.scale


def taken(model):
    return vars(getattr(model, "module", model)).pop("loss")


def reentrant(net, x):
    return checkpoint(net.a, net.b(x) * net.scale, use_reentrant=True)


def reentrant_twice(net, x):
    return checkpoint(net.a, reentrant(net, x), use_reentrant=True)


def reentrant_twice_at_the_start(net, x):
    hidden = checkpoint(net.a, x.clone().requires_grad_(), use_reentrant=True)
    return net.b(checkpoint(net.a, hidden, use_reentrant=True)) * net.scale


def only_a(net, x):
    return net.a(x)


def penalty(parameters):
    return sum(each.square().sum() for each in parameters)


def plain(model, x):
    model(x).sin().sum().backward()


def two_backward_passes(model, x):
    y = model(x)
    y.sum().backward(retain_graph=True)
    y.sin().sum().backward()


def two_forward_passes_apart(model, x):
    first, second = model(x), model(x * 2)
    first.sin().sum().backward()
    second.cos().sum().backward()


def in_two_halves(model, x):
    loss, parameters = model(x).sin().sum(), list(model.parameters())
    loss.backward(inputs=parameters[:2], retain_graph=True)
    loss.backward(inputs=parameters[2:])


def sync_decided_by_the_forward_pass(model, x):
    with model.no_sync():
        loss = model(x).sin().sum()
    loss.backward()
    before = [each.clone() for each in gradients(model)]
    loss = model(x).cos().sum()
    with model.no_sync():
        loss.backward()
    return before


def expecting_through_no_sync(model, x):
    model(x)
    with model.no_sync():
        plain(model, x)


def gradient_penalty(model, x):
    y = model(x := x.clone().requires_grad_()).sum()
    (y + torch.autograd.grad(y, x, create_graph=True)[0].square().sum()).backward()


def with_hook(register):
    def prepare(model):
        for each in model.parameters():
            register(each)

    return prepare


def clamp_gradient(parameter):
    parameter.grad.clamp_(-0.5, 0.5)


def descend(parameter):
    parameter.detach().sub_(parameter.grad, alpha=0.01)
    parameter.grad = None


def on_accumulator(hook):
    def register(parameter):
        def call(*_):
            hook(parameter)

        torch.autograd.graph.get_gradient_edge(parameter).node.register_hook(call)

    return with_hook(register)


def frozen_at_first(model):
    model.a.requires_grad_(False)
    wrapper = DistributedDataParallel(model)
    model.requires_grad_(True)
    return wrapper


def replicated(prepare=id, **options):
    def build(model):
        prepare(wrapper := DistributedDataParallel(model, **options))
        return wrapper

    return build


def sharded(prepare=id, blocks=True, mesh=line, **options):
    def build(model):
        for each in (model.a, model.b, model) if blocks else (model,):
            fully_shard(each, mesh=mesh(), **options)
        prepare(model)
        return model

    return build


def through(how):
    return lambda model, x: model(x, how).sin().sum().backward()


def likelihood(model, x):
    model(x, distribution).log_prob(x).sum().backward()


def from_attribute(model, x):
    model(x, stored)
    taken(model).backward()


def auxiliary(model, x):
    (model(x, with_auxiliary).sum() + taken(model)).backward()


def two_forward_passes(model, x):
    (model(x).sin() * model(x * 2)).sum().backward()


def partly_unused(model, x):
    model(x, lambda net, x: {"a": net.a(x), "b": net.b(x), "scale": net.scale * 2})["a"].sin().sum().backward()


def in_an_object(model, x):
    model(x, lambda net, x: types.SimpleNamespace(y=net.forward(x))).y.sin().sum().backward()


def wrt_parameters(model, x):
    return torch.autograd.grad(model(x).sin().sum(), list(model.parameters()), allow_unused=True)


def unused_in_the_last_pass(model, x):
    model.set_requires_gradient_sync(False)
    plain(model, x)
    model.set_requires_gradient_sync(True)
    through(only_a)(model, x)


def scale_weights(module, _):
    module.weight.data.mul_(0.5)


def scale_without_grad(module, _):
    with torch.no_grad():
        module.weight.mul_(0.5)


def scaling(hook):
    return lambda model: model.b.register_forward_pre_hook(hook)


def shard_written_between_passes(model, x):
    shard, y = model.b.weight, model(x)
    shard.detach().mul_(0.5)
    y.sin().sum().backward()


def written_between_backward_passes(model, x):
    y = model(x)
    y.sum().backward(retain_graph=True)
    model.scale.detach().mul_(0.5)
    y.sin().sum().backward()


def written_after_unshard(model, x):
    model.b.unshard()
    model.b.weight.detach().mul_(0.5)
    plain(model, x)


def shard_written_after_evaluation(model, x):
    shard = model.scale
    with torch.no_grad():
        model(x)
        shard.mul_(0.5)
    plain(model, x)


def written_and_left_gathered(model, x):
    with torch.no_grad():
        model(x)
        model.scale.mul_(0.5)


def used_before_the_forward_pass(model, x):
    model.unshard()
    plain(model, x * model.scale)


def renormed(net, x):
    return nn.functional.embedding(torch.arange(3), net.a.weight, max_norm=0.5) + net.b(x) * net.a.bias


def weights_only(net, x):
    return types.SimpleNamespace(y=net.forward(x), extra=net.scale.square().sum())


def alone():
    return dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicas", "shards"))


SEARCHING, STATIC = replicated(find_unused_parameters=True), replicated(static_graph=True)
AS_IN_EAGER = {
    "DDP: a distribution": (replicated(), likelihood),
    "DDP: an object": (replicated(), in_an_object),
    "DDP: nothing returned": (replicated(), from_attribute),
    "DDP: an auxiliary loss": (replicated(), auxiliary),
    "DDP: only a penalty": (replicated(), lambda m, x: (m(x), penalty(m.parameters()).backward())[1]),
    "DDP: its module alone": (replicated(), lambda m, x: plain(m.module, x)),
    "DDP: its module, after a forward pass": (replicated(), lambda m, x: (m(x), plain(m.module, x))[1]),
    "DDP: two forward passes": (replicated(), two_forward_passes),
    "DDP: two forward passes apart": (replicated(), two_forward_passes_apart),
    "DDP: two backward passes": (replicated(), two_backward_passes),
    "DDP: inputs in two halves": (replicated(), in_two_halves),
    "DDP: autograd.grad": (replicated(), wrt_parameters),
    "DDP: a gradient penalty": (replicated(), gradient_penalty),
    "DDP: no_sync": (replicated(), sync_decided_by_the_forward_pass),
    "DDP: no_sync, after a forward pass": (replicated(), expecting_through_no_sync),
    "DDP: a reentrant checkpoint": (replicated(), through(reentrant)),
    "DDP: a hook": (replicated(with_hook(lambda p: p.register_post_accumulate_grad_hook(clamp_gradient))), plain),
    "DDP: descent in a hook": (replicated(with_hook(lambda p: p.register_post_accumulate_grad_hook(descend))), plain),
    "DDP: a hook that reads": (replicated(on_accumulator(lambda p: p.grad.sum())), plain),
    "DDP: frozen when it was wrapped": (frozen_at_first, plain),
    "DDP: unused parameters": (SEARCHING, through(only_a)),
    "DDP: unused results": (SEARCHING, partly_unused),
    "DDP: a dataclass": (SEARCHING, lambda m, x: m(x, lambda net, x: Pair(net.a(x), x)).first.sum().backward()),
    "DDP: static, unused parameters": (STATIC, through(only_a)),
    "DDP: static, two reentrant checkpoints": (STATIC, through(reentrant_twice_at_the_start)),
    "DDP: static, two backward passes": (STATIC, two_backward_passes),
    "FSDP2: a distribution": (sharded(), likelihood),
    "FSDP2: nothing returned": (sharded(), from_attribute),
    "FSDP2: an object, and an input's gradient": (
        sharded(blocks=False),
        lambda m, x: in_an_object(m, x.clone().requires_grad_()),
    ),
    "FSDP2: an auxiliary loss": (sharded(), auxiliary),
    "FSDP2: a penalty on gathered weights": (sharded(), lambda m, x: (m(x).sum() + penalty([m.scale])).backward()),
    "FSDP2: a penalty on shards": (
        sharded(),
        lambda m, x: (penalty(m.parameters()).full_tensor() + m(x).sum()).backward(),
    ),
    "FSDP2: two forward passes": (sharded(), two_forward_passes),
    "FSDP2: two forward passes apart": (sharded(), two_forward_passes_apart),
    "FSDP2: two backward passes": (sharded(), two_backward_passes),
    "FSDP2: a reentrant checkpoint": (sharded(), through(reentrant)),
    "FSDP2: a write between backward passes": (sharded(), written_between_backward_passes),
    "FSDP2: reentrant checkpoints within": (sharded(blocks=False), through(reentrant_twice)),
    "FSDP2: unused in the last pass": (sharded(), unused_in_the_last_pass),
    "FSDP2: descent in a hook": (sharded(with_hook(lambda p: p.register_post_accumulate_grad_hook(descend))), plain),
    "FSDP2: hooks without sync": (
        sharded(with_hook(lambda p: p.register_post_accumulate_grad_hook(descend))),
        unused_in_the_last_pass,
    ),
    "FSDP2: a write to .data": (sharded(scaling(scale_weights)), plain),
    "FSDP2: a write in a hook": (sharded(scaling(scale_without_grad)), plain),
    "FSDP2: a write, kept gathered": (sharded(scaling(scale_weights), reshard_after_forward=False), plain),
    "FSDP2: a write, on one shard": (sharded(scaling(scale_weights), mesh=alone), plain),
    "FSDP2: max_norm": (sharded(blocks=False), through(renormed)),
    "FSDP2: a write between passes": (sharded(), shard_written_between_passes),
    "FSDP2: a write after unshard": (sharded(), written_after_unshard),
    "FSDP2: a write after an evaluation": (sharded(), shard_written_after_evaluation),
}
REFUSED = {
    "`scale` gets no gradient": (replicated(), through(only_a)),
    "`a.weight` gets no gradient": (replicated(lambda m: m.module.a.requires_grad_(False)), plain),
    "replaced` gets no gradient": (
        replicated(lambda m: setattr(m.module, "scale", nn.Parameter(torch.ones(4)))),
        plain,
    ),
    "`scale` gets no gradient, so": (replicated(), lambda m, x: (through(only_a)(m, x), plain(m, x))),
    "`a.bias` gets a gradient that": (replicated(), through(reentrant_twice)),
    "does not come through the module's result": (SEARCHING, likelihood),
    "needs the loss to come from tensors": (STATIC, likelihood),
    "must give the parameters": (STATIC, wrt_parameters),
    "gradients that have a graph": (replicated(), lambda m, x: m(x).sin().sum().backward(create_graph=True)),
    "a hook changes the gradient": (replicated(on_accumulator(clamp_gradient)), plain),
    "would leave a gradient": (sharded(blocks=False), likelihood),
    "gradient of this backward pass unreduced": (sharded(), used_before_the_forward_pass),
    "of this backward pass": (
        sharded(blocks=False),
        lambda m, x: m(x.clone().requires_grad_(), weights_only).extra.backward(),
    ),
    "checkpoint with use_reentrant=False": (sharded(), through(reentrant_twice)),
    "several forward passes": (sharded(scaling(scale_weights), reshard_after_forward=False), two_forward_passes),
    "no part of the graph": (sharded(), wrt_parameters),
    "is given FSDP2's gathered": (sharded(), in_two_halves),
    "that FSDP2 has freed": (sharded(reshard_after_forward=True), likelihood),
    "leaves them gathered": (sharded(), written_and_left_gathered),
    "leaves a hook": (sharded(scaling(lambda m, _: m.weight.register_hook(torch.neg) and None)), plain),
    "uses the `.grad`": (sharded(lambda m: m.b.register_full_backward_hook(lambda b, *_: b.weight.grad)), plain),
    "outside FSDP2's forward pass": (
        sharded(with_hook(lambda p: p.register_hook(torch.neg))),
        lambda m, x: penalty(m.parameters()).full_tensor().backward(),
    ),
    "several reentrant checkpoints": (
        sharded(with_hook(lambda p: p.register_post_accumulate_grad_hook(descend)), blocks=False),
        through(reentrant_twice),
    ),
}


# Those in which eager runs, and leaves a model that can go on.
IN_PARTS = ["would leave a gradient", "no part of the graph", "leaves them gathered", "several forward passes"]


@pytest.mark.parametrize("said", IN_PARTS)
@on_ranks(2)
def test_in_parts_they_are_eagers_between_whole_programs(said):
    def scenario(compile):
        build, fn = REFUSED[said]
        model, refused, whole, seen = build(Net()), compile(fn), compile(plain), []
        for call in (whole, refused, refused, whole):
            call(model, own_data(3, 4))
            seen.append([each if each is None else each.clone() for each in gradients(model)])
        return seen

    torch.manual_seed(0)
    want = scenario(lambda fn: fn)
    torch.manual_seed(0)
    assert_same(scenario(lambda fn: replayed(fn, fullgraph=False)), want, 1e-4)


@pytest.mark.parametrize("name", AS_IN_EAGER)
@on_ranks(2)
def test_as_in_eager_and_between_eager_calls(name):
    build, fn = AS_IN_EAGER[name]

    def scenario(compile):
        model, step, seen = build(Net()), compile(fn), []
        for call in (step, fn, step):
            seen.append([call(model, own_data(3, 4)), gradients(model)])
            model.zero_grad()
        return seen, model.state_dict()

    assert_matches_eager(scenario, programs=None, tolerance=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("said", REFUSED)
@on_ranks(2)
def test_what_is_refused(said):
    build, fn = REFUSED[said]
    with pytest.raises(onerank.Error, match=said):
        replayed(fn)(build(Net()), own_data(3, 4))


@on_ranks(4)
def test_a_write_to_parameters_that_are_resharded_to_part_of_the_mesh():
    whole = sharded(scaling(scale_weights), reshard_after_forward=True)(Net())
    (step := replayed(plain))(whole, own_data(3, 4))
    with pytest.raises(onerank.Error, match="part of the mesh"):
        step(sharded(scaling(scale_weights), reshard_after_forward=2)(Net()), own_data(3, 4))


@on_ranks(2)
def test_a_backward_pass_outside_the_step_is_left_to_eagers_reducer():
    model = replicated()(Net())
    with pytest.raises(onerank.Error, match="DistributedDataParallel is inside the step"):
        replayed(lambda x: model(x))(own_data(3, 4)).sum().backward()


@on_ranks(2)
def test_a_hook_left_by_eager_code_on_a_gathered_parameter_is_refused():
    model, step = sharded()(Net()), replayed(plain)
    for _ in range(3):
        step(model, own_data(3, 4))
    model.unshard()
    model.scale.register_hook(torch.neg)
    model.reshard()
    with pytest.raises(onerank.Error, match="a hook on a gathered parameter"):
        step(model, own_data(3, 4))


@on_ranks(2)
def test_a_head_that_is_written_between_the_passes_is_not_taken_for_the_same():
    """The logits are large enough for the loss to go in chunks, which would use one weight for both passes."""

    def step(model, x, labels):
        loss = nn.functional.cross_entropy(model(x), labels)
        model.weight.detach().mul_(0.5)
        loss.backward()

    def scenario(compile):
        model = fully_shard(nn.Linear(8, 4096, bias=False), mesh=line(), reshard_after_forward=True)
        compile(step)(model, x := own_data(1100, 8).requires_grad_(), torch.randint(4096, (1100,)))
        return x.grad * 1100

    assert_matches_eager(scenario, "inductor", tolerance=1e-3)
