"""A repeated block is traced, lowered and stored once, and the step stays what it is without that."""

import copy
import functools
import gc
import inspect
import re
import weakref

import pytest
import torch
import torch.nn.functional as F
from cluster import on_ranks
from support import assert_matches_eager, assert_same, both_backends, gradients, line, replayed, train_step
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import onerank
from onerank.artifact.cache import reading
from onerank.artifact.format import CODE
from onerank.capture.blocks import sharing
from onerank.capture.recorder import Recorder


class Block(nn.Module):
    def __init__(self, index, dropout):
        super().__init__()
        self.index, self.dropout = index, dropout
        self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, h):
        return h + F.dropout(self.down(F.gelu(self.up(self.norm(h)))), self.dropout)


def deep(depth=6, dropout=0.0, kind=Block):
    return nn.Sequential(*(kind(index, dropout) for index in range(depth)))


def printed(model):
    (program,) = replayed(train_step).capture(model, torch.optim.AdamW(model.parameters()), torch.ones(3, 4)).programs
    return str(program)


def copies_and_programs(model):
    """How many calls were copied, and the printed program with sharing and without."""
    copies = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharing, "BlockCopy", lambda *args, stock=sharing.BlockCopy: copies.append(0) or stock(*args))
        shared = printed(model)
        patch.setattr(sharing, "_FEWEST_BLOCKS", 99)
        return len(copies), shared, printed(model)


@pytest.mark.core
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_copies_have_the_ops_that_tracing_gives(dropout):
    copies, shared, traced = copies_and_programs(deep(dropout=dropout))
    assert copies == 5 and shared == traced


@pytest.mark.core
@pytest.mark.parametrize("layout", ["FSDP2", "tensor parallel", "sequence parallel"])
@on_ranks(2)
def test_sharded_copies_have_the_ops_that_tracing_gives(layout):
    model = deep()
    for block in model:
        if layout == "FSDP2":
            fully_shard(block, mesh=line())
        else:
            whole = Shard(0) if layout == "sequence parallel" else Replicate()
            plan = {"up": ColwiseParallel(input_layouts=whole), "down": RowwiseParallel(output_layouts=whole)}
            parallelize_module(block, line(), plan)
    copies, shared, traced = copies_and_programs(fully_shard(model, mesh=line()) if layout == "FSDP2" else model)
    assert copies == 5 and shared == traced


def test_more_blocks_add_only_calls(cache):
    def code(depth):
        model = deep(depth)
        replayed(train_step)(model, torch.optim.AdamW(model.parameters()), torch.ones(3, 4))
        (path,) = cache.rglob("*.onerank")
        with reading(path) as reader:
            text = reader.artifact().members[CODE].decode()
        path.unlink()
        return text.count("def "), text.count("aten.")

    assert code(4) == code(12)


class Scaled(Block):
    def forward(self, h):
        return super().forward(h) / (1.5 + self.index)


@both_backends
def test_blocks_that_differ_in_a_number_share_a_function(backend):
    def scenario(compile):
        model, step = deep(kind=Scaled), compile(train_step)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        return [step(model, optimizer, torch.randn(3, 4)) for _ in range(2)], list(model.parameters())

    assert_matches_eager(scenario, backend)
    assert printed(deep(4, kind=Scaled)).count("def ") == printed(deep(9, kind=Scaled)).count("def ")


class LookingUp(Block):
    def __init__(self, *args):
        super().__init__(*args)
        self.register_buffer("rows", torch.arange(3))

    def forward(self, h):
        return super().forward(h).index_select(0, self.rows).sqrt().nan_to_num()


def test_an_error_names_its_own_layer():
    model = deep(kind=LookingUp)
    model[4].rows[0] = 7
    with pytest.raises(IndexError) as raised:
        replayed(lambda model, x: model(x).detach())(model, torch.ones(3, 4))
    assert "model.4" in "\n".join([str(raised.value), *getattr(raised.value, "__notes__", ())])


def test_a_profile_names_each_layer():
    model, step = deep(), replayed(lambda model, x: model(x).detach())
    step(model, torch.ones(3, 4))
    with torch.profiler.profile() as profile:
        step(model, torch.ones(3, 4))
    assert {each for event in profile.events() for each in re.findall(r"model\.(\d)", event.name)} == set("012345")


def test_a_compile_keeps_neither_its_trace_nor_the_model():
    def left_by_a_compile(depth):
        model = deep(depth)
        replayed(train_step)(model, torch.optim.SGD(model.parameters()), torch.ones(3, 4))
        block, model = weakref.ref(model[3]), None
        gc.collect()
        return block(), sum(type(each) is Recorder for each in gc.get_objects())

    _, traces = left_by_a_compile(4)  # a module that a first trace imports may keep one of its overrides
    assert left_by_a_compile(5) == (None, traces)


class Plain(nn.Module):
    """Its `extra(self, h, *args)` follows a residual layer."""

    def __init__(self, index, extra):
        super().__init__()
        self.index, self.extra, self.layer = index, extra, nn.Linear(4, 4)
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, h, *args):
        return self.extra(self, h + self.layer(h).tanh(), *args)


def blocks_with(extra=lambda block, h: h):
    return nn.Sequential(*(Plain(index, extra) for index in range(6)))


def a_sum_kept_in_a_dict():
    def extra(block, h, state):
        state["sum"] = state["sum"] + h.mean()
        return h

    def run(h):
        state = {"sum": h.mean()}
        for block in model:
            h = block(h, state)
        return h * state["sum"]

    return (model := blocks_with(extra)), run


def a_buffer_replaced_in_its_table():
    def extra(block, h):
        block._buffers["mean"] = block.mean + h.detach().mean(0)
        return h

    return (model := blocks_with(extra)), model


def a_set_of_blocks():
    model = blocks_with(lambda block, h: h / 2 if block in chosen else h)
    chosen = {model[4]}
    return model, model


def a_set_of_weights():
    model = blocks_with(lambda block, h: h / 2 if block.layer.weight in chosen else h)
    chosen = frozenset({model[4].layer.weight})
    return model, model


def a_weak_reference():
    model = blocks_with(lambda block, h: h / 2 if block is last() else h)
    last = weakref.ref(model[5])
    return model, model


def a_warm_cache():
    scale = functools.cache(lambda block: 1 / (1 + block.index))
    list(map(scale, model := blocks_with(lambda block, h: h * scale(block))))
    return model, model


def a_hook_on_a_node():
    for block in (model := blocks_with()):
        block.register_backward_hook(lambda module, sent, _: (sent[0], sent[1] / 2))
    return model, model


def with_a_change_before_each(extra, change):
    def run(h):
        for index, block in enumerate(model):
            change(index)
            h = block(h)
        return h

    return (model := blocks_with(extra)), run


def a_dict_in_another_order():
    def change(index):
        if index >= 4:
            table[key] = table.pop(key := next(iter(table)))

    table = {"first": 1, "second": 2}
    return with_a_change_before_each(lambda block, h: h / next(iter(table.values())), change)


def a_table_of_attributes():
    table = vars(other := nn.Identity())
    other.level = 1
    return with_a_change_before_each(lambda block, h: h / table["level"], lambda at: setattr(other, "level", at + 1))


def a_class_made_in_the_step():
    def run(h):
        class Counter:
            def now(self):
                return index

        counter = Counter()
        for index, block in enumerate(model):  # noqa: B007
            h = block(h, counter)
        return h

    return (model := blocks_with(lambda block, h, counter: h / (1 + counter.now()))), run


def a_static_attribute():
    return (model := blocks_with(lambda block, h: h / (1 + inspect.getattr_static(block, "index")))), model


def one_list_returned_twice():
    def run(h):
        for block in model:
            first, second = block(h)
            first[0] = first[0] / 2
            h = second[0]
        return h

    return (model := blocks_with(lambda block, h: ([h],) * 2)), run


def rows_of_a_weight():
    return (model := blocks_with(lambda block, h: h * block.layer.weight[0].unsqueeze(0))), model


def a_row_chosen_by_data():
    return (model := blocks_with(lambda block, h: h + block.layer.weight[h.sum(0).argmax().item()].view(1, 4))), model


def stock_attention():
    layers = (nn.TransformerDecoderLayer(4, 2, 8, dropout=0.0) for _ in range(4))
    model = nn.ModuleList(layers)
    return model, lambda h: functools.reduce(lambda h, layer: layer(h, h.sin()), model, h)


CASES = (
    a_sum_kept_in_a_dict,
    a_buffer_replaced_in_its_table,
    a_set_of_blocks,
    a_set_of_weights,
    a_weak_reference,
    a_warm_cache,
    a_hook_on_a_node,
    a_dict_in_another_order,
    a_table_of_attributes,
    a_class_made_in_the_step,
    a_static_attribute,
    one_list_returned_twice,
    rows_of_a_weight,
    a_row_chosen_by_data,
    stock_attention,
)


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("case", CASES)
def test_what_a_copy_could_miss(case):
    def scenario(compile):
        model, run = case()
        compile(lambda x: run(x).square().mean().backward())(torch.randn(3, 4))
        return gradients(model), list(model.buffers())

    assert_matches_eager(scenario)


def test_a_weight_that_autocast_casts_once_for_two_calls():
    def step(model, x):
        with torch.autocast("cpu"):
            total = (model(x) + model(2 * x)).sum()
        total.backward()
        return x @ x.T

    model, x = blocks_with(), torch.randn(3, 4)
    twin = copy.deepcopy(model)
    assert_same((replayed(step)(model, x), gradients(model)), (step(twin, x), gradients(twin)))
    assert not torch.is_autocast_enabled("cpu")


def test_a_printed_result_shows_the_node_that_made_it(capsys):
    replayed(lambda model, x: print(model(x)))(blocks_with(), torch.ones(1, 4))
    assert "grad_fn=<AddBackward0>" in capsys.readouterr().out


def test_compiled_blocks_that_look_themselves_up_by_id():
    def scenario(compile):
        model = blocks_with(lambda block, h: h * gains.get(id(block), 1))
        gains = {id(model[4]): 0.5}
        for block in model:
            block.forward = compile(block.forward)
        return model(torch.ones(3, 4))

    assert_matches_eager(scenario, programs=None)


def test_a_hook_that_changes_the_gradient_of_a_watched_result_is_not_guessed_at():
    def forward(model, x):
        hidden = model[0](x)
        hidden.register_hook(lambda gradient: gradient * 2)
        return hidden, model[1](hidden)

    def run(forward, model):
        seen = []
        hidden, last = forward(model, torch.ones(3, 4))
        hidden.register_hook(seen.append)
        last.sum().backward()
        return seen, gradients(model)

    model = blocks_with()[:2]
    with pytest.raises(onerank.Error, match="Register the hook outside"):
        run(replayed(forward), model)
