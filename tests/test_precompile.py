"""`onerank precompile`, and jobs that start from its cache with compiling forbidden."""

import json
import re

import pytest
import torch
from cluster import python, torchrun

from onerank.program.gpus import GPUS, gpu_named

HEADER = """
import os, sys, torch, torch.distributed as dist, onerank
from torch import nn
from torch.distributed import get_rank
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
dist.init_process_group("gloo")
size = dist.get_world_size()
compile = onerank.compile(backend=os.environ.get("BACKEND", "eager"), fullgraph="in_parts" not in sys.argv)
"""
TRAINING = """
mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("dp", "tp"))
model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 4))
parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()})
model.offset = 10 * mesh.get_local_rank("tp")
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
@compile
def step(model, optimizer, x):
    loss = (model(x) + model.offset + get_rank()).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(loss := loss.detach(), group=mesh.get_group("dp"))
    return loss
for _ in range(5):
    step(model, optimizer, torch.randn(3, 4)).item()
torch.save(model.offset, sys.argv[1])
dist.destroy_process_group()
"""


@pytest.fixture
def script(tmp_path):
    def write(body):
        (tmp_path / "job.py").write_text(HEADER + body)
        return tmp_path / "job.py"

    return write


def precompile(world_size, *arguments, **options):
    return python("-m", "onerank", "precompile", "--world-size", world_size, *arguments, **options)


def probed(done):
    spans = [each.split("-") for each in done.stdout.rpartition("Probed rank")[2].strip("s .\n").split(", ")]
    return sum(int(span[-1]) - int(span[0]) + 1 for span in spans)


@pytest.mark.core
def test_a_job_starts_from_a_copied_cache_with_no_compiler(script, tmp_path):
    job, saved = script(TRAINING), tmp_path / "saved.pt"
    done = precompile(4, "--cache-dir", tmp_path / "made", job, saved, BACKEND="inductor")
    assert "2 programs" in done.stdout and done.stdout.count("step: ranks 0-3") == 2  # momentum's first step is apart
    assert "--calls" not in done.stderr
    assert not saved.exists() and len(list((tmp_path / "made").iterdir())) == 2
    copied = (tmp_path / "made").rename(tmp_path / "copied")
    torchrun(4, job, saved, ONERANK_CACHE_DIR=copied, ONERANK_COMPILE="never", BACKEND="inductor", PATH="")
    assert saved.exists()


def test_a_script_gets_the_back_end_that_it_asked_for_and_the_objects_that_it_sends(script, cache):
    job = script("""
dist.monitored_barrier() if dist.get_backend() == "gloo" else dist.barrier()
dist.broadcast_object_list(scale := [3 if get_rank() == 0 else None])
dist.scatter_object_list(shift := [None], [10, 20] if get_rank() == 0 else None)
assert dist.get_backend() == "gloo" and shift == [10 + 10 * get_rank()]
step = compile(lambda x: x * scale[0] + (dist.get_backend() == "gloo"))
assert [step(torch.ones(())) for _ in range(2)] == [4, 4]
""")
    assert "No program takes a gradient" in precompile(2, job).stderr
    torchrun(2, job, ONERANK_COMPILE="never")
    job.write_text(job.read_text().replace('group("gloo")', 'group("cpu:gloo")').replace("assert dist.get_b", "# "))
    assert "the back end of world: gloo -> cpu:gloo" in torchrun(2, job, ONERANK_COMPILE="never", check=False).stderr


def test_thousands_of_ranks_take_a_few_probes(script, tmp_path):
    script(TRAINING)
    done = precompile(4096, "-m", "job", "saved.pt", cwd=tmp_path)
    assert done.stdout.count("step: ranks 0-4095") == 2 and probed(done) <= 6


def test_conditions_stages_and_stored_flags_are_all_covered(script, cache):
    job = script("""
stage = [nn.Tanh(), nn.ReLU(), nn.GELU(), nn.SiLU()][int(os.environ["RANK"]) * 4 // size]
is_special = dist.get_rank() == 5
step = compile(lambda x: stage(x) * is_special + (1 if dist.get_rank() == size - 2 else 0))
for _ in range(3):
    step(torch.ones(2))
""")
    done = precompile(256, job)
    assert "6 programs" in done.stdout and probed(done) < 40, done.stdout
    before = sorted(cache.iterdir())
    precompile(256, *(f"--probe={rank}" for rank in (5, 77, 130, 200, 254)), job)
    assert sorted(cache.iterdir()) == before


def test_a_condition_on_an_argument_names_the_scripts_line(script, cache):
    job = script("""
from torch.distributed.tensor import Shard, ones
x = ones(5, device_mesh=init_device_mesh("cpu", (size,)), placements=[Shard(0)])
compile(lambda x: x.to_local().squeeze() + 1)(x)
""")
    programs, _ = precompile(4, job).stdout.split("The most memory")
    assert re.findall(r"\((\w+\.py):\d+\)", programs) == ["job.py"] * 2


def test_calls_reaches_later_steps_and_nothing_is_saved(script, cache, tmp_path):
    job = script("""
train, evaluate = compile(lambda x: x + 1), compile(lambda x: x * 2)
for _ in range(3):
    train(torch.ones(1))
result = evaluate(torch.ones(1))
with open(sys.argv[1], "w") as file:
    file.write(str(result))
""")
    assert "1 program " in precompile(2, job, tmp_path / "out").stdout
    done = precompile(2, "--calls", 9, job, tmp_path / "out")
    assert "2 programs" in done.stdout and "made-up results" in done.stderr and not (tmp_path / "out").exists()
    assert "Stopped at job.py:" in done.stderr
    report = json.loads(python("-m", "onerank", "inspect", cache, "--json").stdout)
    assert [each["ranks"] for each in report["programs"]] == [[0, 1], [0, 1]]


@pytest.mark.parametrize(
    ("body", "said"), [("", "never called a compiled step"), ("1 / 0", "ZeroDivisionError"), (None, "does not exist")]
)
def test_a_script_that_reaches_no_step_gets_a_clear_error(body, said, script):
    done = precompile(2, "missing.py" if body is None else script(body), check=False)
    assert done.returncode == 1 and said in done.stderr.splitlines()[-1]


def test_an_unknown_gpu_gets_the_known_ones(script):
    done = precompile(2, "--gpu=v100", script(""), check=False)
    assert done.returncode == 1 and "'v100' is not known. Choose one of a100-40gb, a100-80gb, h100" in done.stderr


def test_a_gpu_goes_by_several_names():
    assert gpu_named("A100") is gpu_named("nvidia a100-sxm4-80gb") is GPUS["a100-80gb"]


@pytest.mark.skipif(torch.version.cuda is not None, reason="tests/cuda has the CUDA build's tests")
def test_a_gpu_needs_a_cuda_build(script):
    done = precompile(2, "--gpu=h100", script(""), check=False)
    assert done.returncode == 1 and f"this is torch {torch.__version__}. Install the CUDA build" in done.stderr


def test_blocks_with_their_backward_passes_and_both_sides_of_a_branch(script):
    job = script("""
from torch.distributed.fsdp import fully_shard
blocks = [compile(nn.Sequential(nn.Linear(4, 4), nn.Tanh())) for _ in range(3)]
model = nn.Sequential(*blocks)
for module in (*blocks, model):
    fully_shard(module, mesh=init_device_mesh("cpu", (size,)))
clipped = compile(lambda loss: loss / 2 if loss > 0 else loss * 2)
for sign in (1, -1, 1):
    clipped(sign * model(torch.ones(2, 4, requires_grad=True)).square().sum()).backward()
assert blocks[0][0].weight.grad.full_tensor().any()
""")
    assert precompile(2, job).stdout.count("forward: ranks 0-1") == 1
    torchrun(2, job, ONERANK_COMPILE="never")


def test_the_rank_as_a_list_index_gets_advice_and_a_limit(script):
    job = script("""
def step(x):
    parts = [x * 0] * size
    parts[get_rank()] = x
    return torch.stack(parts)
compile(step)(torch.ones(2))
""")
    done = precompile(4, "--max-programs=2", job, check=False)
    first, *_, last = (each for each in done.stderr.splitlines() if "index a tensor instead" in each)
    assert done.returncode == 1 and "job.py:" in first and "job.py:" in last and "--max-programs" in last
    assert "4 programs" in precompile(4, "--max-programs=4", job).stdout


REPLICATED = """
import copy, numpy as np
from torch.nn.parallel import DistributedDataParallel
torch.manual_seed(0)
def make(compile, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model = compile(DistributedDataParallel(model, **options))
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
def whole(model, optimizer, x):
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
def in_parts(model, optimizer, x):
    whole(model, optimizer, x * np.random.rand())
plain = lambda fn: fn
form = sys.argv[1]
step = compile(globals()[form]) if form != "module" else whole
ours, theirs = make(compile if form == "module" else plain, static_graph=form == "module"), make(plain)
for call in range(5):
    x = torch.randn(size, 3, 4)[get_rank()]
    np.random.seed(call)
    step(*ours, x)
    np.random.seed(call)
    globals().get(form, whole)(*theirs, x)
if os.environ["ONERANK_COMPILE"] == "never":
    torch.testing.assert_close(ours[0].state_dict(), theirs[0].state_dict())
    assert (ours[0] if form == "module" else step).stats.in_parts == 5 * (form == "in_parts")
dist.destroy_process_group()
"""


@pytest.mark.parametrize("form", ["module", "whole", "in_parts"])
def test_a_script_with_ddp(script, form):
    said = precompile(2, "--probe", 1, job := script(REPLICATED), form).stdout
    torchrun(2, job, form, ONERANK_COMPILE="never")
    if form == "in_parts":
        assert re.search(r"runs in parts: job.py:\d+.*np.random.rand", said)
        assert re.search(r"in parts +job.py:\d+.*np.random.rand", python("-m", "onerank", "inspect").stdout)


def test_a_refused_side_of_a_branch_leaves_the_other_whole(script):
    job = script("""
import time
@compile
def step(x):
    return x * time.time() if x.isnan().any() else x + 1
for _ in range(3):
    step(torch.ones(2))
assert step.stats.in_parts == 0
""")
    assert "runs in parts" not in precompile(1, job, "in_parts").stdout
    torchrun(1, job, "in_parts", ONERANK_COMPILE="never")
