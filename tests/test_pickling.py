"""Compiled functions and our errors in other processes, and a process whose stderr is not a file."""

import concurrent.futures
import copy
import io
import logging
import multiprocessing
import pickle
import random
import sys
import types
import weakref

import pytest
import torch
from cluster import on_ranks
from torch.nn.parallel import DistributedDataParallel

import onerank

DEEP_COPIES = pytest.mark.parametrize("again", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])


@onerank.compile(backend="eager")
def doubled(x):
    return x * 2


class Scaled(torch.nn.Linear):
    @onerank.compile(backend="eager")
    def forward(self, x):
        return super().forward(x) * 3


def test_a_decorated_function_and_a_model_run_in_a_spawned_process():
    model, x = compiled_in_each_way().requires_grad_(False), torch.ones(2)
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(doubled, torch.ones(1)).result() == 2
        assert torch.equal(model(x), pool.submit(model, x).result())


def test_a_decorated_method_and_a_wrapped_function_can_be_pickled():
    model, x = Scaled(2, 2), torch.ones(2)
    method, negated = pickle.loads(pickle.dumps((model.forward, onerank.compile(torch.neg, backend="eager"))))
    assert torch.equal(method(x), model(x))
    assert torch.equal(negated(x), -x) and negated.stats.compiled == 1


@DEEP_COPIES
def test_an_error_keeps_both_its_classes_and_its_notes(again):
    with pytest.raises(ValueError, match="`backend`") as caught:
        onerank.compile(torch.neg, backend="other")
    caught.value.add_note("a note")
    found = again(caught.value)
    assert isinstance(found, ValueError) and isinstance(found, onerank.Error)
    assert (str(found), found.__notes__) == (str(caught.value), ["a note"])


class Bound(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.inner = 1, self.scaled
        self.register_forward_hook(self.shifted)

    def scaled(self, x):
        return x * self.scale

    def shifted(self, _module, _args, output):
        return output + self.scale

    def forward(self, x):
        return self.inner(x)


class Remade(torch.nn.Module):
    def __init__(self, scale=1):
        super().__init__()
        self.scale = scale

    def __reduce__(self):
        return Remade, (self.scale,)

    def forward(self, x):
        return (x + 1) * self.scale


def bound_to_the_compiled_handle():
    model = onerank.compile(Bound(), backend="eager")
    model.inner = model.scaled
    return model


@DEEP_COPIES
@pytest.mark.parametrize("make", [Bound, Remade, bound_to_the_compiled_handle])
def test_a_copy_of_a_compiled_module_is_one_module_of_its_own(make, again):
    model, x = onerank.compile(make(), backend="eager"), torch.ones(1)
    (twin := again(again(model))).scale = 5
    assert (twin(x), model(x)) == (10, 2) and twin.stats.compiled + twin.stats.loaded == 1


@DEEP_COPIES
def test_a_module_and_its_compiled_handle_stay_one(again):
    plain, compiled = again((model := torch.nn.Dropout(1.0), onerank.compile(model, backend="eager")))
    plain.eval()
    assert compiled(torch.ones(1)) == 1 and model.training


@pytest.mark.parametrize("make", [lambda: torch.nn.Linear(1, 1), Remade])
def test_a_shallow_copy_has_its_own_attributes(make):
    model = onerank.compile(plain := make(), backend="eager")
    (twin := copy.copy(model)).eval()
    assert model.training and plain.training and twin(torch.ones(1)) == model(torch.ones(1))


def test_a_copy_keeps_a_parametrization_that_came_after_compiling():
    model = torch.nn.utils.parametrizations.weight_norm(onerank.compile(torch.nn.Linear(2, 2), backend="eager"))
    assert torch.equal(copy.deepcopy(model)(torch.ones(2)), model(torch.ones(2)))


@DEEP_COPIES
def test_a_hook_that_holds_the_plain_module_weakly_still_runs(again):
    (model := torch.nn.Linear(1, 1)).register_load_state_dict_pre_hook(count_loads)
    model = onerank.compile(model, backend="eager")
    for each in (again(model), model):
        each.load_state_dict(each.state_dict())
        assert each.loads == 1


def count_loads(module, *_):
    module.loads = getattr(module, "loads", 0) + 1


def test_a_scripted_module_is_turned_down_by_name():
    with pytest.raises(TypeError, match="Pass the original module"):
        onerank.compile(torch.jit.script(torch.nn.Tanh()))


class Weak(torch.nn.Tanh):
    def __getstate__(self):
        return super().__getstate__() | {"own": None}

    def __setstate__(self, state):
        self.__dict__ = state | {"own": weakref.ref(self)}


@DEEP_COPIES
@pytest.mark.parametrize("keeps_the_plain_one", [False, True])
def test_what_refers_to_a_compiled_module_refers_to_its_copy(keeps_the_plain_one, again):
    plain = Weak()
    model = onerank.compile(plain if keeps_the_plain_one else Weak(), backend="eager")
    model.box = [model]
    twin = again(model)
    assert twin.box[0] is twin and twin.own() is twin


def tenth(x):
    return x[9]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_an_error_in_a_loaders_worker_arrives(fullgraph):
    collate = onerank.compile(tenth, backend="eager", fullgraph=fullgraph)
    loader = torch.utils.data.DataLoader([torch.ones(2)], None, num_workers=1, collate_fn=collate, timeout=20)
    batches = iter(loader)
    with pytest.raises(IndexError, match="index 9 is out of bounds") as caught:
        next(batches)
    assert not list(batches)  # which also ends the worker
    assert isinstance(caught.value, onerank.Error) == fullgraph


def test_a_refusal_can_be_pickled():
    with pytest.raises(onerank.Error, match="random") as caught:
        onerank.compile(lambda x: x * random.random(), backend="eager", fullgraph=True)(torch.ones(1))
    found = pickle.loads(pickle.dumps(caught.value))
    assert (type(found), str(found)) == (type(caught.value), str(caught.value))


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def compiled_in_each_way():
    """A module, a `forward`, a decorated method and a function that a module keeps."""
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), Scaled(2, 2))
    model[0] = onerank.compile(model[0], backend="eager")
    model[1].forward = onerank.compile(model[1].forward, backend="eager")
    model.finish = onerank.compile(torch.neg, backend="eager")
    return model


@on_ranks(2)
@pytest.mark.parametrize("again", [copy.deepcopy, saved_and_loaded])
def test_a_copy_of_a_model_that_has_run_in_a_job_uses_its_own_weights(again):
    model, x = DistributedDataParallel(compiled_in_each_way()), torch.ones(2)
    for _ in range(3):
        (want := model(x)).sum().backward()
    twin = again(model)
    torch.nn.utils.vector_to_parameters(torch.zeros(18), model.parameters())
    assert torch.equal(twin.module.finish(twin(x)), -want) and not model(x).any()
    assert twin.module[0].stats.in_parts == twin.module[1].forward.stats.in_parts == 0


def test_stderr_needs_only_write_and_flush(monkeypatch):
    said = []
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(sys, "stderr", types.SimpleNamespace(write=said.append, flush=lambda: None))
    monkeypatch.setenv("ONERANK_VERIFY", "1")

    def negated(x):
        print("from the step", file=sys.stderr, flush=True)
        return -x

    assert onerank.compile(negated, backend="eager", fullgraph=True)(torch.ones(1)) == -1
    assert "compiled `negated`" in "".join(said) and said.count("from the step") == 1
