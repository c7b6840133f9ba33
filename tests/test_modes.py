"""The modes of `torch.compile`, where there is no GPU. `tests/cuda/test_graphs.py` has what they do on one."""

import copy
import pickle

import pytest
import torch
from support import assert_same, mlp
from torch._inductor import list_mode_options

import onerank


@pytest.mark.core
@pytest.mark.skipif(torch.cuda.is_available(), reason="there a mode may change the program")
def test_every_mode_gives_the_same_program(cache):
    model, x = mlp(), torch.randn(4, 8)
    for mode in (None, *list_mode_options()):
        step = onerank.compile(backend="eager", mode=mode)(lambda model, x: model(x).sum())
        assert_same([step(model, x) for _ in range(3)], [model(x).sum()] * 3)
        assert (step.stats.compiled, step.stats.loaded) == (mode is None, mode is not None)
    assert len(list(cache.iterdir())) == 1


def test_a_copy_of_a_module_takes_the_mode():
    model, x = onerank.compile(plain := mlp(), backend="eager", mode="reduce-overhead"), torch.randn(4, 8)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(each(x), plain(x))


@pytest.mark.parametrize("mode", ["reduce_overhead", ["default"], 1])
def test_an_unknown_mode_is_named(mode):
    with pytest.raises(ValueError, match=r"`mode` is .*Choose one of 'default', .*'reduce-overhead'"):
        onerank.compile(torch.sin, mode=mode)
