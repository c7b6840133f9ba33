"""Heads and their losses in chunks. Most tests chunk small logits, and fuse nothing."""

import functools
import operator

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from cluster import on_ranks
from drawn_losses import CONDITIONS, LENGTHS, TRAINING, check, is_chunked, loops_in, program, small_chunks, source_of
from support import assert_matches_eager, gradients, line, own_data, place
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import loss_parallel
from torch.utils.checkpoint import checkpoint

SAME_SIZES = [each for each in CONDITIONS if each not in LENGTHS]


@pytest.mark.parametrize("seed", range(12))
def test_a_drawn_loss_is_chunked_and_matches_eager(seed):
    assert all(map(is_chunked, check(source_of(seed))))


def test_a_fused_chunk_in_bfloat16_with_masked_classes_and_shifted_rows():
    lines = [
        "z = F.linear(x, p.weight, p.bias)[:, :-1].tanh().masked_fill(a.banned, -math.inf)",
        "return F.cross_entropy(z.mT, y[:, 1:]) + z.logsumexp(-1).mean(), z.detach().max(), z",
    ]
    assert all(map(is_chunked, check(program(lines, precision="bfloat16"), "inductor", SAME_SIZES)))


def with_a_head(lines, training=TRAINING[0]):
    head = "logits = z = F.linear(x, p.weight, p.bias); safe = y.clamp_min(0)[:, None]"
    return program([head, lines, "return loss, loss.detach(), logits"], training, is_flat=True)


CHUNKED = {
    "fills of other shapes": "loss = F.cross_entropy(z, y) + (z.new_ones(150) * w).sum() + z.new_zeros(3, 150).sum()",
    "a write to an input": "w.add_(z.detach().logsumexp(1)); loss = (z.logsumexp(1) * w).mean()",
    "labels that change": "r = z.logsumexp(1) - z.gather(1, safe)[:, 0]; y.fill_(3); loss = r.square().mean()",
    "one row": "loss = F.cross_entropy(z, y) + z[:1].logsumexp(1).sum()",
    "no row": "loss = F.cross_entropy(z[:0], y[:0], reduction='sum') + z.logsumexp(1).mean()",
    "rows chosen by data": "keep = y != -100; loss = F.cross_entropy(x[keep] @ p.columns, y[keep], reduction='sum')",
    "two shifts": "loss = F.cross_entropy(z[:-1], y[1:]) + F.cross_entropy(z[:-2], y[2:])",
    "one class": "loss = F.cross_entropy(z, y) + z[:, 3:4].sigmoid().mean()",
    "a short index": "loss = z.log_softmax(1).gather(1, safe[:99]).mean()",
    "a short scatter": "loss = z.scatter(1, safe[:99], w[:, None].expand(-1, 3)).logsumexp(1).mean()",
    "a margin": "z = z * 1; z[torch.arange(150), safe[:, 0]] -= 0.3; loss = F.cross_entropy(z, y)",
    "a clipped ratio": "q, v = z.logsumexp(1) - 4.3, w - 0.5; loss = (q * v).minimum(q.clamp(1, 2) * v).mean()",
    "a narrow maximum": "loss = (z[:, :5] * 2).amax(1).mean() + z.logsumexp(1).mean()",
    "its own labels": "loss = F.cross_entropy(z, z.argmax(1))",
    "soft targets": "loss = F.cross_entropy(z, (x.detach() @ a.teacher.T).softmax(1))",
    "a teacher that learns": "loss = F.kl_div(z.log_softmax(1), (x @ p.columns).softmax(1), reduction='batchmean')",
    "two heads": "loss = F.cross_entropy(z, y) + F.cross_entropy(x[:-1] @ p.columns, y[1:])",
    "a number from the loss": "loss = F.cross_entropy(z * z.logsumexp(1).mean().tanh().nan_to_num().item(), y)",
    "a gradient penalty": "loss = torch.autograd.grad(F.cross_entropy(z, y), x, create_graph=True)[0].square().sum()",
}
LEFT_WHOLE = {
    "a write to a few numbers a row": "k = z.topk(4).values * 1; k += z[:, :4]; loss = k.square().mean()",
    "a weight that changes": "loss = F.cross_entropy(z, y); p.weight.data.mul_(2)",
    "rows along the classes": "loss = F.cross_entropy(z - z.logsumexp(1), y)",
    "transposed": "loss = F.cross_entropy(z.T, y)",
    "a row for all": "loss = (z - z[:1]).logsumexp(1).mean()",
    "neighbouring rows": "loss = (z[1:] - z[:-1]).logsumexp(1).mean()",
    "positions as classes": "loss = F.nll_loss(z.log_softmax(1)[None], y[None])",
    "a branch": "loss = F.cross_entropy(z, y)\nif loss > 5: loss = loss * 2",
    "an out argument": "torch.sum(z.detach(), (0, 1), out=(k := torch.empty(()))); loss = F.cross_entropy(z, y) + k",
}


@pytest.mark.parametrize("name", [*CHUNKED, *LEFT_WHOLE])
def test_an_unusual_loss(name):
    graphs = check(with_a_head((CHUNKED | LEFT_WHOLE)[name]), conditions=SAME_SIZES)
    assert all(map(is_chunked, graphs)) == (name in CHUNKED)


CALLERS = {
    "gives them a gradient too": "(loss + z.square().mean()).backward()",
    "gives only them a gradient": "z.tanh().mean().backward()",
    "changes them": "z.detach().mul_(2); loss.backward(retain_graph=True); loss.backward()",
    "changes the head and its input": "p.weight.data.mul_(2); p.bias.data.neg_(); a.x.data.add_(1); loss.backward()",
}


@pytest.mark.parametrize("name", CALLERS)
def test_a_caller_that_gets_the_logits(name):
    training = f"forward = compile(loss_of)\ndef run(p, a): loss, _, z = forward(p, a); {CALLERS[name]}; return loss, z"
    (graph,) = check(with_a_head("loss = F.cross_entropy(z, y)", training), conditions=SAME_SIZES)
    assert len(loops_in(graph)) == 2


def test_the_backward_pass_reads_logits_that_the_caller_has_changed_as_eager_does():
    training = "forward = compile(loss_of)\ndef run(p, a): loss, _, z = forward(p, a); z.data.mul_(2); loss.backward()"
    lines = "loss = F.cross_entropy(z, y) + z.logsumexp(1).mean()"
    (graph,) = check(with_a_head(lines, training), conditions=SAME_SIZES)
    assert len(loops_in(graph)) == 2


def test_a_bad_label_is_rejected_where_only_the_gradient_is_used():
    training = "run = compile(lambda p, a: loss_of(p, a)[0].backward(a.w))"
    lines = "loss = F.cross_entropy(z, y, reduction='none')"
    assert all(map(is_chunked, check(with_a_head(lines, training), conditions=["a bad label"])))


def labels_for(*shape, classes=150):
    return torch.randint(classes, shape).masked_fill(torch.rand(shape) < 0.2, -100)


@pytest.mark.parametrize(("name", "calls"), [("llama", 3), ("gemma2", 1), ("gpt2", 1)])
def test_a_stock_model_as_both_sizes_of_its_batch_change(name, calls):
    sizes = {"vocab_size": 1000, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "use_cache": False}
    rest = {"intermediate_size": 8, "num_key_value_heads": 2, "head_dim": 4, "bos_token_id": 1, "eos_token_id": 2}

    def step(model, tokens, labels):
        loss = model(tokens, labels=labels).loss
        return loss.detach(), torch.autograd.grad(loss, list(model.parameters()))

    def scenario(compile):
        config = transformers.AutoConfig.for_model(name, **sizes, **rest)
        model, compiled = transformers.AutoModelForCausalLM.from_config(config).eval(), compile(step)
        shapes = [(3, 50), (4, 40), (5, 30)][:calls]
        return [compiled(model, torch.randint(3, 1000, each), labels_for(*each, classes=1000)) for each in shapes]

    with small_chunks() as graphs:
        assert_matches_eager(scenario, programs=min(calls, 2))
    assert all(len(loops_in(each)) == 1 for each in graphs)
    assert not [value for each in graphs for op in each.ops for value in op.values if value.shape[-1:] == (1000,)]


class Predictor(nn.Linear):
    def forward(self, x, labels):
        return F.cross_entropy(super().forward(x)[:-1], labels[1:])


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_heads_that_are_blocks(is_checkpointed):
    def step(heads, x, labels):
        run = functools.partial(checkpoint, use_reentrant=True) if is_checkpointed else operator.call
        (loss := sum(run(each, x, labels) for each in heads)).backward()
        return loss.detach()

    def scenario(compile):
        heads, compiled, found = nn.ModuleList(Predictor(8, 150) for _ in range(4)), compile(step), []
        for rows in (150, 170, 190):
            found += compiled(heads, x := torch.randn(rows, 8).requires_grad_(), labels_for(rows)), x.grad
            found += gradients(heads)
            heads.zero_grad()
        return found

    with small_chunks() as graphs:
        assert_matches_eager(scenario, programs=2)
    assert all(map(is_chunked, graphs))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 151)

    def forward(self, x, labels):
        logits = self.head(self.body(x))
        return F.cross_entropy(logits, labels, reduction="sum") + logits.logsumexp(1).square().mean()


@pytest.mark.parametrize(
    ("wrapper", "is_whole_step"),
    [("DDP", True), ("FSDP2", True), ("FSDP2", False)],
)
@on_ranks(2)
def test_data_parallel_ranks_with_a_collective_before_the_backward_pass(wrapper, is_whole_step):
    def loss_of(model, x, labels):
        loss = model(x, labels)
        dist.all_reduce(count := (labels != -100).sum())
        dist.all_reduce(total := loss.detach().clone())
        return loss / count, total

    def step(model, x, labels):
        loss, total = loss_of(model, x, labels)
        loss.backward()
        return loss.detach(), total

    def scenario(compile):
        model, compiled, found = Model(), compile(step if is_whole_step else loss_of), []
        if wrapper == "FSDP2":
            fully_shard(model.head, mesh=line())
        model = nn.parallel.DistributedDataParallel(model) if wrapper == "DDP" else fully_shard(model, mesh=line())
        for _ in range(2):
            found.append(compiled(model, own_data(150, 8), labels_for(2, 150)[dist.get_rank()].clone()))
            is_whole_step or found[-1][0].backward()
        return found, gradients(model)

    with small_chunks() as graphs:
        assert_matches_eager(scenario, programs=None)
    assert all(map(is_chunked, graphs))
    loops = 2 if wrapper == "DDP" else 1  # a bad label must raise before the step's first collective
    assert not is_whole_step or all(len(loops_in(each)) == loops for each in graphs)


SHARDED_LOSSES = {
    "shifted": lambda z, y: F.cross_entropy(z[:, :-1].flatten(0, 1).float(), y[:, 1:].flatten()),
    "soft cap": lambda z, y: F.cross_entropy(z.flatten(0, 1).tanh(), y.flatten(), reduction="none").square().mean(),
}


@pytest.mark.parametrize("name", SHARDED_LOSSES)
@on_ranks(2)
def test_loss_parallel_with_an_uneven_vocabulary_as_lengths_change(name):
    def step(x, weight, bias, labels):
        with loss_parallel():
            loss = SHARDED_LOSSES[name](F.linear(x, weight, bias), labels)
            return loss.detach(), torch.autograd.grad(loss, (x, weight, bias))

    def scenario(compile):
        compiled, found = compile(step), []
        head = [place(torch.randn(each) / 3, line(), Shard(0)).requires_grad_() for each in ((301, 8), 301)]
        for length in (50, 60, 70):
            x, labels = torch.randn(3, length, 8), labels_for(3, length, classes=301)
            x, labels = (place(each, line(), Replicate()) for each in (x, labels))
            found.append(compiled(x.requires_grad_(), *head, labels))
        return found

    with small_chunks() as graphs:
        assert_matches_eager(scenario, programs=2)
    assert all(map(is_chunked, graphs))
