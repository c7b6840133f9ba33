"""Values on CUDA tensors and NCCL, against eager. The parts of `make gpu-check` hold most of the comparisons."""

import sys
import time
from pathlib import Path

import check
import pytest
import torch
import torch.nn.functional as F
from cluster import python
from samples import with_gradients
from stand_in import runtime, values
from support import assert_same, both_backends, train_step
from training_programs.judging import Settings
from training_programs.program import Program
from training_programs.workers import Workers

import onerank
from onerank.lower.passes import fusible, regions
from onerank.ops.aten import ONLY_ON_GPU

HERE = Path(__file__).parent


def job(tmp_path, *arguments, ranks=2, **environment):
    return check.job([sys.executable, *map(str, arguments)], ranks, tmp_path, time.monotonic() + 150, **environment)


@pytest.mark.parametrize("name", check.PARTS)
def test_a_part_of_the_gpu_check(name):
    assert "relative errors" in check.run(check.PARTS[name], torch.cuda.device_count(), time.monotonic() + 400)


def test_the_gpu_checks_timings_and_its_ranks_on_one_gpu():
    said = python(HERE / "check.py", "timing_onerank", "timing_torch_compile", "lone_compile", "ddp", STAND_IN_GPUS=1)
    assert said.stdout.count("; simulated H100: a step") == 3 and "on 2 gloo ranks" in said.stdout
    assert said.stdout.endswith("7 passed, 0 failed, 1 skipped\n")


@pytest.mark.parametrize("losses", [[5.2, 4.2, 3.2], [5, 5, 5], [5, 4.2, 3.4], [5, 4, float("nan")]])
def test_a_timing_fails_on_other_losses(losses):
    check.compare_losses([5.01, 4.02, 3], [5, 4, 3])
    with pytest.raises(check.Failed, match="eager's are"):
        check.compare_losses(losses, [5, 4, 3])


FAULTS = {
    "no wait": ("collectives", "groups.Pending.wait = lambda self: (kept.append(self), self._finish())[1]"),
    "swapped arguments": (
        "module",
        "gpu.Kernel.__call__ = lambda self, x, y, z, stream, a, b, *rest, launch=gpu.Kernel.__call__: "
        "launch(self, x, y, z, stream, *((b, a) if is_square(a, b) else (a, b)), *rest)",
    ),
}
WITH_A_FAULT = """
import runpy, sys, torch
from onerank.runtime import gpu, groups
kept = []
def is_square(a, b):  # two buffers of one size, so that no kernel goes out of bounds
    sizes = {{block["address"]: block["size"] for each in torch.cuda.memory_snapshot() for block in each["blocks"]}}
    return a in sizes and sizes[a] == sizes.get(b)
{}
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught(name, tmp_path):
    part, fault = FAULTS[name]
    (script := tmp_path / "faulty.py").write_text(WITH_A_FAULT.format(fault))
    with pytest.raises(check.Failed, match=r"has a relative error|changed while it was under way"):
        job(tmp_path, script, HERE / "parts.py", part, ranks=check.PARTS[part].ranks)


ABSENT_PEER = """
import datetime, time, torch, torch.distributed as dist, onerank, parts
def total(x):
    dist.all_reduce(x := x + 1)
    return x
with parts.on_a_gpu():
    parts.join()
    step, x = onerank.compile(total, backend="eager"), torch.ones(4, device="cuda")
    step(x)
    dist.group.WORLD._get_backend(x.device).set_timeout(datetime.timedelta(seconds=2))
    step(x)
    {}.sum().item() if parts.RANK == 0 else time.sleep(60)
"""


@pytest.mark.parametrize("call", ["step(x)", "(dist.all_reduce(x, async_op=True).wait(), x)[1]"])
def test_a_timeout_still_ends_the_job_when_nobody_compiles(call, tmp_path):
    with pytest.raises(check.Failed, match=r"(?s)rank 0 ended with -6.*all_reduce on group '0' timed out after 2 s"):
        job(tmp_path, "-c", ABSENT_PEER.format(call), TORCH_FR_DUMP_TEMP_FILE=f"{tmp_path}/dump")
    assert (tmp_path / "dump0").stat().st_size


HEALTHY = """
import datetime, time, torch, torch.distributed as dist, onerank, parts
from onerank._torch.meshes import set_backend_timeout
def total(x):
    dist.all_reduce(x := x + 1)
    return x
def set_timeout(seconds):
    set_backend_timeout(dist.group.WORLD._get_backend(x.device), datetime.timedelta(seconds=seconds))
    step(x)
with parts.on_a_gpu():
    parts.join()
    step, x, peer = onerank.compile(total, backend="eager"), torch.ones(4, device="cuda"), 1 - parts.RANK
    step(x), set_timeout(2)
    for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, x, peer), dist.P2POp(dist.irecv, x.clone(), peer)]):
        work.wait()
    dist.send(x, peer) if peer else dist.recv(x, peer)
    work = dist.irecv(x.clone(), peer) if peer else None  # it ends after later collectives
    [step(x).sum().item() for _ in range(3)], time.sleep(0.5)
    work.wait() if peer else dist.send(x, peer)
    torch.cuda.synchronize(), time.sleep(7)
    print("finished")
"""


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="there a receive holds up later collectives")
def test_an_idle_job_with_sends_behind_it_is_left_alone(tmp_path):
    assert job(tmp_path, "-c", HEALTHY) == "finished"


def test_without_our_watchdog_a_lone_compile_ends_the_job(tmp_path):
    """PyTorch's own is left in charge when nothing is recorded."""
    with pytest.raises(check.Failed, match=r"rank 0 ended with -6"):
        quickly = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}
        job(tmp_path, HERE / "parts.py", "lone_compile", TORCH_FR_BUFFER_SIZE="0", **quickly)


@pytest.mark.parametrize(("ranks", "count", "mode"), [(1, 4, "reduce-overhead"), (2, 2, None)])
def test_drawn_programs_match_eager(ranks, count, mode):
    with Workers(ranks, Settings(device="cuda", mode=mode)) as workers:
        for seed in range(count):
            assert not (verdict := workers.verdict(Program.drawn(seed, ranks))).is_failure, (seed, verdict)


@both_backends
def test_a_step_can_be_replayed_as_a_cuda_graph(backend):
    def step(x, weight):
        return (x @ weight).sin() * 2

    with values.computed():
        compiled, (x, weight) = onerank.compile(step, backend=backend, fullgraph=True), torch.randn(2, 8, 8).cuda()
        compiled(x, weight)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = compiled(x, weight)
        for _ in range(2):
            x.copy_(torch.randn(8, 8))
            assert runtime.counted(graph.replay) == {"replays": 1} | dict.fromkeys(set(runtime.COUNTS) - {"replays"}, 0)
            assert_same(result, step(x, weight))


@pytest.mark.parametrize(
    ("kind", "options", "is_fused"),
    [
        (torch.optim.AdamW, {}, True),
        (torch.optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "maximize": True}, True),
        (torch.optim.AdamW, {"lr": torch.tensor(0.1)}, False),
    ],
)
def test_foreach_adam_runs_as_the_fused_kernel(kind, options, is_fused):
    """One parameter misses a step, so the counts differ. Another is not contiguous, so its group is left alone."""

    def trained(compile):
        torch.manual_seed(0)
        tensors = [torch.randn(shape).cuda().requires_grad_() for shape in ((3, 1), (), (0, 2))]
        tensors.append(torch.randn(3, 2).cuda().T.requires_grad_())
        optimizer = kind([{"params": tensors[:3]}, {"params": tensors[3:]}], **{"lr": 0.1, **options})
        step = compile(lambda optimizer: optimizer.step())
        for call in range(3):
            for at, each in enumerate(tensors):
                each.grad = None if (call, at) == (1, 1) else torch.randn(each.shape).cuda()
            step(optimizer)
        return step, optimizer, [[each, each.grad, optimizer.state[each]] for each in tensors]

    with values.computed():
        step, optimizer, got = trained(lambda fn: onerank.compile(fn, fullgraph=True))
        assert_same(got, trained(lambda fn: fn)[2])
        assert str(step.capture(optimizer)).count("aten._fused_adam") == is_fused


def test_float8_training_with_fused_casts_in_a_cuda_graph():
    float8 = pytest.importorskip("torchao.float8")

    def trained(compile):
        torch.manual_seed(0)
        model = float8.convert_to_float8_training(torch.nn.Linear(32, 16, bias=False).cuda())
        optimizer, step = torch.optim.SGD(model.parameters(), 0.1), compile(train_step)
        return [step(model, optimizer, torch.randn(16, 32).cuda()) for _ in range(4)], model.weight

    with values.computed():
        got = trained(lambda fn: onerank.compile(fn, mode="reduce-overhead", fullgraph=True))
        assert_same(got, trained(lambda fn: fn))


def test_rms_norm_over_a_width_that_varies():
    step = with_gradients(lambda x: F.rms_norm(x, (x.size(-1),)).sin())
    with values.computed():
        compiled = onerank.compile(step, backend="eager", fullgraph=True)
        for x in (torch.randn(2, width).cuda().requires_grad_() for width in (3, 5, 6)):
            assert_same(compiled(x), step(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_ops_that_only_a_gpu_fuses_on_special_values(dtype, monkeypatch):
    def noting(graph):
        fused.update(op.definition.name for op in fusible.fusible_ops(graph))
        return fusible.fusible_ops(graph)

    fused, step = set(), with_gradients(lambda x, weight: F.rms_norm(x * 1, (8,), weight).clone())
    monkeypatch.setattr(regions, "fusible_ops", noting)
    with values.computed():
        rows = torch.randn(8) * torch.tensor([1, 0, 1e-3, 1e-20, 1e4, 1e18, torch.inf, torch.nan])[:, None]
        compiled, weight = onerank.compile(step, fullgraph=True), torch.randn(8).to(dtype).cuda().requires_grad_()
        for x in (rows[:4], rows[4:]):
            got, wanted = (each(x.to(dtype).cuda().requires_grad_(), weight) for each in (compiled, step))
            tolerance = 1e-5 if dtype == torch.float32 else 2e-2
            torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert fused >= ONLY_ON_GPU
