"""Compiled functions and our errors in other processes, and a process whose stderr is not a file."""

import concurrent.futures
import copy
import logging
import multiprocessing
import pickle
import sys
import types

import pytest
import torch

import onerank


@onerank.compile(backend="eager")
def doubled(x):
    return x * 2


class Scaled(torch.nn.Linear):
    @onerank.compile(backend="eager")
    def forward(self, x):
        return super().forward(x) * 3


def test_a_decorated_function_runs_in_a_spawned_process():
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(doubled, torch.ones(1)).result() == 2


def test_a_decorated_method_and_a_wrapped_function_can_be_pickled():
    model, x = Scaled(2, 2), torch.ones(2)
    method, negated = pickle.loads(pickle.dumps((model.forward, onerank.compile(torch.neg, backend="eager"))))
    assert torch.equal(method(x), model(x))
    assert torch.equal(negated(x), -x) and negated.stats.compiled == 1


@pytest.mark.parametrize("again", [copy.deepcopy, lambda error: pickle.loads(pickle.dumps(error))])
def test_an_error_keeps_both_its_classes_and_its_notes(again):
    with pytest.raises(ValueError, match="`backend`") as caught:
        onerank.compile(torch.neg, backend="other")
    caught.value.add_note("a note")
    found = again(caught.value)
    assert isinstance(found, ValueError) and isinstance(found, onerank.Error)
    assert (str(found), found.__notes__) == (str(caught.value), ["a note"])


def test_stderr_needs_only_write_and_flush(monkeypatch):
    said = []
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(sys, "stderr", types.SimpleNamespace(write=said.append, flush=lambda: None))
    assert onerank.compile(torch.neg, backend="eager")(torch.ones(1)) == -1
    assert "compiled `neg`" in "".join(said)
