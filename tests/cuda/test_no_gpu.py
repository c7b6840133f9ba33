"""`onerank precompile --gpu` in a plain process, and the guards on a GPU's properties.

The part `precompiled` of the GPU check, which test_values.py runs, does the same for FSDP2 on two ranks.
"""

import dataclasses
import json
import sys
import time

import check
import pytest
import torch
import torch.nn.functional as F
import triton
from cluster import python
from support import artifact_in

import onerank
from onerank._torch import gpu_properties
from onerank.artifact import toolchain


def precompile(gpu, world_size, script, *arguments, **options):
    command = "-m", "onerank", "precompile", f"--gpu={gpu}", f"--world-size={world_size}", script, *arguments
    return python(*command, **check.WITHOUT_A_GPU, **options)


def guards_in(folder):
    return {name: value for name, value in artifact_in(folder).program.toolchain.items() if name.startswith("gpu")}


JOB = """
import contextlib, os, sys, stand_in, torch, torch.distributed as dist, onerank
from stand_in import sources
from torch import nn
from onerank.program.gpus import gpu_named
from onerank.stand_in import library

def step(model, x, tokens):
    two = torch.tensor(2.0, device="cuda")  # a trace computes with literals, and keeps what comes of them
    scale, table = (two * two + 1).item(), torch.tensor([0.5] * 70_000, device="cuda")
    loss = (model(x).sin() * scale).sum() / tokens + table.sum()
    loss.backward()
    gradients = [each.grad for each in model.parameters()]
    model.zero_grad()
    return loss.detach(), gradients, torch.cuda.get_device_name()

with contextlib.ExitStack() as stack:
    if stand_in.IS_ACTIVE:
        from stand_in import values
        library.describe(gpu_named(sys.argv[1]), 2)
        stack.enter_context(values.computed())
    sources.record()  # the tests' stand-in runs a kernel from its source
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    store = f"file://{os.environ.get('CHECK_STORE')}"
    dist.init_process_group("nccl", store, rank=int(os.environ["RANK"]), world_size=2)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.GELU()).cuda())
    compiled = onerank.compile(step, fullgraph=True)
    for _ in range(2):
        x, tokens = torch.randn(4, 8, device="cuda"), int((torch.arange(8, device="cuda") > 2).sum())
        got, wanted = compiled(model, x, tokens), step(model, x, tokens)
        if stand_in.IS_ACTIVE:
            torch.testing.assert_close(got[:2], wanted[:2])
    print(got[2], compiled.stats.compiled)
    dist.destroy_process_group()
"""


def test_a_job_runs_what_was_precompiled_for_its_gpu_and_for_no_other(tmp_path):
    def run_on(gpu):
        return check.job([sys.executable, script, gpu], 2, tmp_path, time.monotonic() + 150, ONERANK_COMPILE="never")

    (script := tmp_path / "job.py").write_text(JOB)
    assert "1 program for 2 ranks" in precompile("H200", 2, script, ONERANK_CACHE_DIR=tmp_path / "ONERANK").stdout
    assert run_on("h200") == "NVIDIA H200 0"
    with pytest.raises(check.Failed) as miss:
        run_on("a100")
    for difference in ("gpu: sm_90 -> sm_80", "multi_processor_count: 132 -> 108", "name: NVIDIA H200 -> NVIDIA A100"):
        assert difference in str(miss.value)


LARGE = """
import json, resource, torch, torch.nn.functional as F, onerank
from torch import nn

def layers():
    return nn.Sequential(nn.Embedding(2**15, 2**13), *(nn.Linear(2**13, 2**13) for _ in range(4)))  # 2 GiB

before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
with torch.device("meta"):
    from_meta = layers()
for each in from_meta.to_empty(device="cuda").parameters():
    nn.init.trunc_normal_(each)
nn.init.trunc_normal_((on_host := layers())[0].weight)
on_host.load_state_dict(layers().state_dict())
moved, cast = on_host.cuda(), layers().bfloat16().to("cuda")
torch.set_default_device("cuda")
in_place, batch = layers(), torch.randn(2**7, 16, 2**12, 128, dtype=torch.bfloat16)
features = nn.Conv2d(3, 4, 3)(torch.ones(1, 3, 8, 8))
nn.init.orthogonal_(square := torch.empty(4, 4))
try:
    nn.LSTM(4, 4)
except onerank.Error as error:
    refusal = str(error)
print(json.dumps({
    "grown_mib": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**10,
    "refusal": refusal,
    "gpus": [torch.cuda.device_count(), torch.cuda.get_device_properties().total_memory],
    "values": [*features.shape, bool(features.any()), round((square @ square.T).trace().item()), batch.sum().item()],
}))
onerank.compile(lambda x: F.scaled_dot_product_attention(x, x, x), backend="eager", fullgraph=True)(batch)
"""


def test_large_tensors_take_no_memory_and_small_ones_have_values(tmp_path, cache):
    (script := tmp_path / "large.py").write_text(LARGE)
    said = precompile("b200", 1, script, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True").stdout
    found = json.loads(said.splitlines()[0])
    assert found["grown_mib"] < 400 and found["gpus"] == [1, 182_631 * 2**20]
    assert found["values"] == [1, 4, 6, 6, True, 4, 0]
    assert found["refusal"].startswith("large.py:") and "needs cuDNN" in found["refusal"]
    assert guards_in(cache) == {"gpu": "sm_100", "gpu cudnn version": str(torch.backends.cudnn.version())}
    assert b"_scaled_dot_product_" in artifact_in(cache).members["program.py"]  # and not the math kernel's ops


ORDINARY = """
import json, torch, onerank
from torch import nn

def step(x):
    two = torch.tensor(2.0, device="cuda")
    return x * (torch.pow(3, two) + torch.copysign(two, -1) + torch.ldexp(two, two.int())).item()

near, far = (torch.arange(3.0, device=f"cuda:{index}") for index in (0, 1))
with torch.profiler.profile() as profile:
    near.sin()
large, stale = torch.arange(70_000, device="cuda"), torch.ones(70_000, dtype=torch.int64)
results = far.nonzero(), far.repeat_interleave(far.long()), nn.Conv1d(1, 1, 2).to(far.device)(far[None])
print(json.dumps({
    "profiled": any(each.key == "aten::sin" for each in profile.key_averages()),
    "devices": [each.device.index for each in results],
    "with numbers": [torch.pow(10, near).tolist(), torch.copysign(near, -1).tolist(), torch.isin(2, near).item()],
    "copied": stale.copy_(large).sum().item(),
}))
onerank.compile(step, backend="eager", fullgraph=True)(near)
assert large.isfinite().all()
"""


def test_a_script_may_profile_and_use_any_gpu_and_is_told_of_made_up_values(tmp_path, cache):
    (script := tmp_path / "ordinary.py").write_text(ORDINARY)
    done = precompile("h100", 2, script, check=False)
    assert "raised AssertionError" in done.stderr and "over 65,536 elements gives zeros" in done.stderr
    assert json.loads(done.stdout) == {
        "profiled": True,
        "devices": [1, 1, 1],
        "with numbers": [[1, 10, 100], [0, -1, -2], True],
        "copied": 0,
    }
    assert b"15.0" in artifact_in(cache).members["graph.py"]


SYNCHRONISED = """
import torch, torch.distributed as dist, onerank
dist.init_process_group("nccl")
model = onerank.compile(torch.nn.SyncBatchNorm(8).cuda(), backend="eager")
model(torch.randn(2, 8, 4, device="cuda")).sum().backward()
"""


def test_a_model_with_sync_batch_norm_is_found_to_run_in_parts(tmp_path):
    (script := tmp_path / "synchronised.py").write_text(SYNCHRONISED)
    assert "`SyncBatchNorm` has kernels that cannot be traced" in precompile("h100", 2, script).stdout


def test_without_a_compiler_the_error_says_what_to_install(tmp_path):
    done = precompile("h100", 2, __file__, check=False, PATH=tmp_path, CXX="")
    assert done.returncode == 1 and "--gpu needs a C++ compiler" in done.stderr and "Install g++" in done.stderr


def by_triton(name):
    return triton.runtime.driver.active.utils.get_device_properties(0)[name]


QUESTIONS = {
    "nothing": (lambda: 1, {}),
    "capability": (lambda: torch.cuda.get_device_capability()[0], {}),
    "name": (lambda: len(torch.cuda.get_device_name()), {"gpu name": "NVIDIA H100 stand-in"}),
    "memory": (lambda: torch.cuda.get_device_properties(0).total_memory, {"gpu total_memory": str(80 * 2**30)}),
    "count": (lambda: torch.cuda.device_count(), {"gpu count": "4"}),
    "available": (lambda: torch.cuda.is_available(), {"gpu available": "True"}),
    "by PyTorch": (lambda: torch.cuda.is_bf16_supported(), {}),
    "by Triton": (lambda: by_triton("multiprocessor_count"), {"gpu multi_processor_count": "132"}),
    "cuDNN": (lambda: torch.backends.cudnn.version(), {"gpu cudnn version": str(torch.backends.cudnn.version())}),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_program_is_bound_to_what_its_trace_asked_and_to_nothing_else(name, cache):
    ask, guards = QUESTIONS[name]
    by_triton("warpSize")  # it builds its driver, which a step may not
    onerank.compile(lambda x: x * ask(), backend="eager", fullgraph=True)(torch.ones(3, device="cuda"))
    assert guards_in(cache) == {"gpu": "sm_90", **guards}


def test_an_answer_that_inductor_remembers_is_a_guard_too(cache):
    from torch._inductor import utils

    utils.get_max_num_sms()
    onerank.compile(lambda x: x * utils.get_max_num_sms(), backend="eager", fullgraph=True)(torch.ones(3))
    assert guards_in(cache) == {"gpu multi_processor_count": "132"}


def test_a_step_on_the_cpu_is_bound_only_if_it_asks(tmp_path):
    for name, guards in (("nothing", {}), ("capability", {"gpu": "sm_90"})):
        ask = QUESTIONS[name][0]
        onerank.compile(lambda x, ask: x * ask(), backend="eager", cache_dir=tmp_path / name)(torch.ones(3), ask)
        assert guards_in(tmp_path / name) == guards


def test_kernels_are_bound_to_what_inductor_asked_each_time_and_not_to_the_name(tmp_path):
    def step(x):
        return F.rms_norm(x.transpose(0, 1).reshape(-1, 64).sin(), (64,)).sum(0)

    for rows in (8, 16):  # the second finds Inductor's memos filled
        onerank.compile(step, cache_dir=(folder := tmp_path / str(rows)))(torch.ones(rows, 512, 64, device="cuda"))
        assert guards_in(folder) == {
            "gpu": "sm_90",
            "gpu multi_processor_count": "132",
            "gpu shared_memory_per_block_optin": "232448",
        }


def test_a_program_for_another_value_is_not_loaded(cache, monkeypatch):
    def compiled():
        (step := onerank.compile(scaled, backend="eager"))(torch.ones(3, device="cuda"))
        return dataclasses.astuple(step.stats)[:2]

    def scaled(x):
        return x * torch.cuda.get_device_properties().multi_processor_count

    def pretend(**others):
        monkeypatch.setattr(gpu_properties, "value_of", lambda name: others.get(name) or value_of(name))

    value_of = gpu_properties.value_of
    assert compiled() == (1, 0)
    pretend(name="another", total_memory="1")
    assert compiled() == (0, 1)
    pretend(multi_processor_count="114")
    (difference,) = toolchain.mismatches(artifact_in(cache).program.toolchain)
    assert str(difference) == "gpu multi_processor_count: 132 -> 114" and compiled() == (1, 0)
