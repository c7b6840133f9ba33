"""No device index may enter a graph. Fake CUDA tensors show that on any build."""

import pytest
import torch
import torch.nn.functional as F
from support import replayed
from torch._subclasses.fake_tensor import FakeTensorMode

import onerank
from onerank.signature.arguments import Arguments, parameters_of


def moves_and_creates(x, where):
    ramp = torch.arange(4, device=x.device) + torch.ones(4).to(where)
    return F.dropout(x @ x.T, 0.5) + ramp + torch.rand_like(x), x.sum().cpu()


@pytest.mark.core
def test_neither_graph_nor_key_holds_a_device_index():
    step, seen = replayed(moves_and_creates), set()
    for index in (0, 3):
        with FakeTensorMode():
            call = torch.empty(4, 4, device=f"cuda:{index}"), torch.device("cuda", index)
        (program,) = step.capture(*call).programs
        seen.add((str(program), step._resolver.describe(Arguments(parameters_of(moves_and_creates), call, {})).key))
    [(text, _)] = seen
    assert "device=device" in text and "cuda" not in text


def test_two_devices_on_one_rank_are_refused():
    with FakeTensorMode():
        a, b = torch.empty(1, device="cuda:0"), torch.empty(1, device="cuda:1")
    with pytest.raises(onerank.Error, match="one device a rank"):
        replayed(lambda a, b: (a + 1, b + 1)).capture(a, b)
