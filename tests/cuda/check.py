"""Checks onerank on the GPUs at hand, within 8 minutes and with no network: `make gpu-check`, or `check.py PART...`.

Each part runs in processes of its own. On the stand-in the sizes are small, and everything is compared as on a GPU.
"""

import concurrent.futures
import contextlib
import dataclasses
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import stand_in

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
SECONDS_FOR_A_PART, SECONDS_IN_ALL = 170, 465
WAYS = ("eager", "onerank", "torch_compile")
WITHOUT_A_GPU = dict.fromkeys(["CUDA_VISIBLE_DEVICES", *stand_in.LOADED_BY * stand_in.IS_ACTIVE], "")
LIKE_THIS_GPU = """
import torch
from onerank.program.gpus import GPUS
own = torch.cuda.get_device_capability(), torch.cuda.get_device_properties().multi_processor_count
print(next((name for name, gpu in GPUS.items() if (gpu.capability, gpu.processors) == own), ""))
"""
FIRST_LOSS_TOLERANCE, FALL_TOLERANCE = 0.01, 0.1  # in bfloat16


@dataclasses.dataclass(frozen=True)
class Part:
    """A function of `parts.py`."""

    name: str
    ranks: int = 1
    restarts: bool = False  # a second run, on the first one's cache, may compile nothing
    needs_nccl: bool = False  # between its ranks
    shrinks: bool = False  # to a job of one, rather than do without NCCL
    is_precompiled: bool = False  # with the GPU hidden, so that its run may compile nothing


PARTS = {
    part.name: part
    for part in (
        Part("training", restarts=True),
        Part("flex", restarts=True),
        Part("fully_sharded", ranks=2, restarts=True),
        Part("precompiled", ranks=2, is_precompiled=True),
        Part("mixed_precision", ranks=2),
        Part("large_tensors", ranks=2),
        Part("tensor_parallel", ranks=2),
        Part("ddp", ranks=2),
        Part("collectives", ranks=2, shrinks=True),
        Part("lone_compile", ranks=2, needs_nccl=True),
        Part("cuda_graphs", ranks=2, restarts=True, shrinks=True),
        Part("module"),
        Part("in_parts"),
        Part("dropout"),
        Part("grouped_matmul"),
        Part("kernels_and_streams"),
    )
}


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


def job(command, ranks, scratch, deadline, **more):
    """What the first rank prints. One rank's failure ends the others."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    environment = {
        **os.environ,
        **{f"{name}_CACHE_DIR": f"{scratch}/{name}" for name in ("ONERANK", "TRITON", "TORCHINDUCTOR")},
        **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo"),
        "PYTHONPATH": os.pathsep.join(map(str, (ROOT / "src", ROOT / "benchmarks", HERE))),
        "WORLD_SIZE": str(ranks),
        "CHECK_STORE": str(folder / "store"),
        "STAND_IN_EXCHANGE": str(folder),
        "CHECK_SMALL": "1" * stand_in.IS_ACTIVE,
        **more,
    }
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(ranks):
            out, err = (stack.enter_context(open(folder / f"{name}{rank}", "w")) for name in ("out", "err"))
            own = environment | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
            processes.append(stack.enter_context(subprocess.Popen(command, env=own, stdout=out, stderr=err)))
            stack.callback(processes[-1].kill)
        while None in (statuses := [each.poll() for each in processes]) and not any(statuses):
            if time.monotonic() > deadline:
                raise Failed(f"out of time, after:\n{(folder / 'err0').read_text()[-2000:]}")
            time.sleep(0.1)
    for rank, status in enumerate(statuses):
        if "cannot fuse" in (said := (folder / f"err{rank}").read_text()) or status:
            raise Failed(f"rank {rank} ended with {status}:\n{said[-4000:]}")
    return (folder / "out0").read_text().strip()


def precompile(script, ranks, scratch, deadline):
    if not (name := job([sys.executable, "-c", LIKE_THIS_GPU], 1, scratch, deadline)):
        raise Skipped("`precompile --gpu` knows no GPU like this one")
    if not shutil.which("g++"):
        raise Skipped("`precompile --gpu` needs g++")
    command = [sys.executable, "-m", "onerank", "precompile", f"--gpu={name}", f"--world-size={ranks}", *script]
    job(command, 1, scratch, deadline, **WITHOUT_A_GPU)


def run(part, gpus, deadline):
    """What it has to say."""
    if part.needs_nccl and gpus < part.ranks:
        raise Skipped(f"it needs {part.ranks} GPUs")
    ranks, command = min(part.ranks, gpus if part.shrinks else math.inf), [sys.executable, HERE / "parts.py", part.name]
    with tempfile.TemporaryDirectory() as scratch:
        if part.is_precompiled:
            precompile(command[1:], ranks, scratch, deadline)
        said = job(command, ranks, scratch, deadline, ONERANK_COMPILE="never" if part.is_precompiled else "auto")
        if part.restarts:
            job(command, ranks, scratch, deadline, ONERANK_COMPILE="never")
    return said + (f", on {ranks} {'NCCL' if gpus >= ranks else 'gloo'} ranks" if part.ranks > 1 else "")


def figures(way, kind, deadline):
    launcher = [HERE / "run"] if kind == "simulated" and not stand_in.IS_ACTIVE else []
    if launcher and not shutil.which("g++"):
        raise Skipped("the stand-in needs g++")
    with tempfile.TemporaryDirectory() as scratch:
        command = [*launcher, sys.executable, HERE / "timing.py", way, kind]
        return json.loads(job(command, 1, scratch, deadline).splitlines()[-1])


def compare_losses(got, wanted):
    """The first, and then their fall from it, which is what the updates have done."""
    falls = [[losses[0] - each for each in losses] for losses in (got, wanted)]
    is_close = math.dist(*falls) <= FALL_TOLERANCE * math.hypot(*falls[1])
    if not (math.isclose(got[0], wanted[0], rel_tol=FIRST_LOSS_TOLERANCE) and is_close and falls[1][-1] > 0):
        raise Failed(f"its losses are {got}, and eager's are {wanted}")


class Check:
    def __init__(self):
        self.end = time.monotonic() + SECONDS_IN_ALL * (4 if stand_in.IS_ACTIVE else 1)
        self.verdicts, self.measured, self.simulated = [], {}, {}

    def report(self, name, work, *args):
        started = time.monotonic()
        try:
            verdict, said = "ok", work(*args, min(started + SECONDS_FOR_A_PART, self.end))
        except (Failed, Skipped) as error:
            verdict, said = "FAILED" if isinstance(error, Failed) else "skipped", error
        self.verdicts.append(verdict)
        print(f"{name}: {verdict} in {time.monotonic() - started:.0f} s; {said}", flush=True)

    def simulate(self, way, deadline):
        try:
            found = self.simulated[way] = figures(way, "simulated", deadline)
        except Failed as error:  # which says nothing about the GPU
            raise error if stand_in.IS_ACTIVE else Skipped(f"the stand-in does not run here: {error}") from None
        return f"{found['launches']} launches and {found['syncs']} syncs"

    def measure(self, way, deadline):
        found = self.measured[way] = figures(way, "measured", deadline)
        if "eager" not in self.measured:
            raise Failed("there are no losses of eager's to compare with")
        compare_losses(found["losses"], self.measured["eager"]["losses"])
        said = (
            f"{found['gpu']}: first step {found['first_s']:.1f} s, last loss {found['losses'][-1]:.3f}, {step(found)}"
        )
        return said + (f"; simulated H100: {step(self.simulated[way])}" if way in self.simulated else "")


def step(found):
    return f"a step {found['step_ms']:.1f} ms, peak {found['peak_bytes'] / 2**30:.2f} GiB"


def main():
    names = [*PARTS, *(f"timing_{way}" for way in WAYS)]
    if unknown := set(chosen := sys.argv[1:] or names) - set(names):
        sys.exit(f"There is no part named {unknown.pop()}. Choose among {', '.join(names)}.")
    check = Check()
    count = subprocess.check_output([sys.executable, "-c", "import torch; print(torch.cuda.device_count())"])
    if not (gpus := int(count)):
        sys.exit("This needs a GPU and a CUDA build of torch. Without a GPU, run it under tests/cuda/run.")
    ways = [way for way in WAYS if f"timing_{way}" in chosen]
    ways = list(dict.fromkeys(["eager", *ways])) if ways else []
    tasks = [(f"simulated_{way}", check.simulate, way) for way in ways]
    tasks += [(name, run, part, gpus) for name, part in PARTS.items() if name in chosen]
    with concurrent.futures.ThreadPoolExecutor(max(2, len(os.sched_getaffinity(0)) * 2 // 3)) as pool:
        list(pool.map(lambda task: check.report(*task), tasks))
    for way in ways:  # each with the GPU to itself
        check.report(f"timing_{way}", check.measure, way)
    print("{} passed, {} failed, {} skipped".format(*map(check.verdicts.count, ("ok", "FAILED", "skipped"))))
    sys.exit("FAILED" in check.verdicts)


if __name__ == "__main__":
    main()
