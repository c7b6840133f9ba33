"""No device index may enter a graph. Fake CUDA tensors show that on any build; the tests marked `gpu` need a GPU."""

import pytest
import torch
import torch.nn.functional as F
from cluster import torchrun
from support import assert_matches_eager, assert_same, both_backends, mlp, replayed, train_step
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


@pytest.mark.gpu
@both_backends
def test_training_on_a_gpu(backend):
    def scenario(compile):
        model, step = mlp().cuda(), compile(train_step)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        return [step(model, optimizer, torch.randn(4, 8).cuda()) for _ in range(4)], model.state_dict()

    assert_matches_eager(scenario, backend, tolerance=1e-4)


@pytest.mark.gpu
@both_backends
def test_a_gpu_draws_what_the_cpu_draws(backend):
    results = []
    for device in ("cpu", "cuda"):
        torch.manual_seed(1)
        results.append(
            onerank.compile(torch.rand_like, backend=backend, fullgraph=True)(torch.ones(99, device=device)).cpu()
        )
    assert_same(*results, 0)


@pytest.mark.gpu
@both_backends
def test_each_rank_binds_its_own_gpu(backend, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    (tmp_path / "job.py").write_text(f"""
import os, torch, torch.distributed as dist, onerank
torch.cuda.set_device(index := int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
def fn(x):
    dist.all_reduce(x := x.sin() + torch.ones(3, device="cuda"))
    return x
step, x = onerank.compile(fn, backend="{backend}"), torch.ones(3, device="cuda")
torch.testing.assert_close(step(x), fn(x))
print(step.stats.compiled)
""")
    assert sorted(torchrun(2, tmp_path / "job.py", NCCL_SOCKET_IFNAME="lo").stdout.split()) == ["0", "1"]
