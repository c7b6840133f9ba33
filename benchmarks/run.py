"""Runs onerank and its peers, one after another, and writes a table, JSON and a plot: `make bench`."""

import argparse
import functools
import importlib.util
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import report
import torch
from report import SHARDED_WAYS, WAYS, Results

HERE = Path(__file__).parent
STAND_IN = HERE.parent / "tests" / "cuda" / "run"
ROUNDS = 3  # of a start, of which the median counts


def environment(cache: str, **more: str) -> dict[str, str]:
    caches = {"ONERANK_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
    return {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **caches, **more}


class JobFailed(SystemExit):
    """Ends the benchmark, unless the job was a peer's."""


def python(cache: str, *arguments: Any, interpreter: Sequence[Any] = (sys.executable,), **more: str) -> str:
    command = list(map(str, (*interpreter, *arguments)))
    print("running", *command[-3:], file=sys.stderr, flush=True)
    done = subprocess.run(command, env=environment(cache, **more), capture_output=True, text=True)
    if done.returncode:
        errors = re.findall(r"^\[rank\d+\]: (\S*Error.*)", done.stderr, re.MULTILINE)
        raise JobFailed((errors or [done.stderr[-300:]])[0][:300])
    return done.stdout.splitlines()[-1]


def torchrun(ranks: int) -> list[str]:
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *loopback]


def job(cache: str, *arguments: str, script: str = "job.py", ranks: int = 4, **more: str) -> Results:
    return json.loads(python(cache, *torchrun(ranks), HERE / script, *arguments, **more))


def cold_and_warm(way: str) -> Results:
    with tempfile.TemporaryDirectory() as cache:
        cold = job(cache, "training", f"--way={way}")
        warm = [cold] if way == "eager" else [job(cache, "training", f"--way={way}") for _ in range(ROUNDS)]
        return {"cold": cold, "warm": medians(warm)}


def medians(runs: Sequence[Results]) -> Results:
    return {name: statistics.median(each[name] for each in runs) for name in runs[0]}


def in_turns(runs: dict[str, Callable[[], Results]]) -> Results:
    rounds = [{name: run() for name, run in runs.items()} for _ in range(ROUNDS)]
    return {name: medians([each[name] for each in rounds]) for name in runs}


def cold_start(layers: int) -> Results:
    with tempfile.TemporaryDirectory() as cache:
        found = job(cache, "training", f"--layers={layers}", "--steps=3")
    return {"start_s": found["first_s"] - found["step_s"]}


def precompile(world_size: int, layers: int, cuda_python: str | None = None) -> Results:
    """With `cuda_python` it is for H100s."""
    print(f"running precompile for {world_size} ranks and {layers} layers", file=sys.stderr, flush=True)
    arguments = f"--world-size={world_size}", HERE / "large.py", f"--layers={layers}"
    arguments = ("--gpu=h100", *arguments, "--device=cuda") if cuda_python else arguments
    command = [cuda_python or sys.executable, "-m", "onerank", "precompile", *arguments]
    with tempfile.TemporaryDirectory() as cache:
        started = time.perf_counter()
        process = subprocess.Popen(
            command,
            env=environment(cache, TRITON_CACHE_DIR=cache),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise JobFailed(f"`{' '.join(map(str, command))}` failed")
    return {"wall_s": time.perf_counter() - started, "cpu_s": sum(usage[:2]), "peak_mb": usage.ru_maxrss / 1024}


def dispatch(cache: str) -> Results:
    has_precompile = importlib.util.find_spec("torch.compiler.precompile") is not None
    results: Results = {"ways": {}, "failed": {}}
    for way in (way for way in WAYS if way != "precompile" or has_precompile):
        try:
            results["ways"][way] = cold_and_warm(way)
        except JobFailed as failure:
            if way == "onerank":
                raise
            results["failed"][way] = str(failure)
    return results


def arithmetic(cache: str) -> Results:
    results = {}
    for way in ("blocks", "onerank_blocks", "onerank"):  # only the first leaves anything that Inductor could reuse
        cold = {"TORCHINDUCTOR_CACHE_DIR": f"{cache}/{way}"} if way != "blocks" else {}
        results[f"{way}_first_s"] = job(cache, "first_step", f"--way={way}", script="sharded.py", ranks=2, **cold)[
            "first_s"
        ]
    return results | job(cache, "steps", script="sharded.py", ranks=2)


def budgets(cache: str) -> Results:
    return job(cache, "budgets", script="sharded.py", ranks=2)


def scale(cache: str) -> Results:
    sizes = (512, 4), (512, 80), (1024, 4), (131072, 4)
    return in_turns(
        {f"{layers} layers": functools.partial(cold_start, layers) for layers in (4, 32)}
        | {f"{ranks} ranks, {layers} layers": functools.partial(precompile, ranks, layers) for ranks, layers in sizes}
    )


def memory(cache: str) -> Results:
    """Of a warm start. With these settings the C library returns each freed tensor at once."""
    exact, results = {"MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_TRIM_THRESHOLD_": "16384"}, {}
    for name, flags in (("tensor parallel", []), ("FSDP2", ["--fsdp"])):
        job(cache, "memory", *flags)
        results[name] = {
            way: job(cache, "memory", f"--way={way}", *flags, **exact)["peak_mb"] for way in ("eager", "onerank")
        }
    return results


def features(cache: str) -> Results:
    results = {name: job(cache, name, ranks=1) for name in ("signature", "dropout", "attention")}
    printed = python(cache, *torchrun(3), HERE.parent / "examples" / "smollm_generate.py")
    token = dict(zip(("onerank_ms", "eager_ms"), map(float, re.findall(r"(\d+) ms", printed))))
    return results | {"experts": job(cache, "experts"), "token": token}


def calls(cache: str) -> Results:
    return json.loads(python(cache, HERE / "calls.py"))


def parts(cache: str) -> Results:
    return job(cache, "parts")


def overlap(cache: str) -> Results:
    command = HERE / "sharded.py", "light_steps"
    return {f"{delay} ms": json.loads(python(cache, HERE / "slow_link.py", delay, *command)) for delay in (0, 10)}


def store(cache: str) -> Results:
    return {f"{size} ranks": json.loads(python(cache, HERE / "store_load.py", size)) for size in (64, 1024, 4096)}


def simulated(cache: str, cuda_python: str) -> Results:
    def costs(way: str, job: str) -> Results:
        return json.loads(python(cache, HERE / "simulated.py", way, *job.split(), interpreter=(STAND_IN, cuda_python)))

    jobs = dict.fromkeys(("fsdp", "hsdp", "fsdp-tp", "float8"), tuple(SHARDED_WAYS))
    jobs |= dict.fromkeys(("fsdp --layers 12", "fsdp --tied"), ("blocks", "onerank"))
    jobs |= {f"fsdp --layers 12 --budget {size}GiB": ("onerank",) for size in (16, 13, 10)}
    return {job: {way: costs(way, job) for way in ways} for job, ways in jobs.items()}


def no_gpu(cache: str, cuda_python: str) -> Results:
    return medians([precompile(512, 80, cuda_python) for _ in range(ROUNDS)])


NEED_CUDA_BUILD = "simulated", "no_gpu"
PARTS: dict[str, Any] = {
    part.__name__: part
    for part in (
        *(dispatch, arithmetic, budgets, calls, parts, scale, memory, features, overlap, store),
        *(simulated, no_gpu),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--out", type=Path, default=HERE.parent / "build", help="the folder for the JSON and the plot")
    parser.add_argument("--cuda-python", help="one with a CUDA build of torch, for `simulated` and `no_gpu`")
    options = parser.parse_args()
    if (needy := [name for name in options.parts if name in NEED_CUDA_BUILD]) and not options.cuda_python:
        parser.error(f"the part `{needy[0]}` needs --cuda-python. `make bench` makes such an environment")
    chosen = PARTS | {name: functools.partial(PARTS[name], cuda_python=options.cuda_python) for name in NEED_CUDA_BUILD}
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part named {unknown.pop()}")
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    setting = f"torch {torch.__version__}, on {len(os.sched_getaffinity(0))} cores of an {processor[0]}"
    options.out.mkdir(parents=True, exist_ok=True)
    results: Results = {"setting": setting}
    for name in options.parts or [name for name in PARTS if name not in NEED_CUDA_BUILD or options.cuda_python]:
        with tempfile.TemporaryDirectory() as cache:
            results[name] = chosen[name](cache)
        (options.out / "benchmark.json").write_text(json.dumps(results, indent=1) + "\n")
    print(report.text(results))
    if {"dispatch", "arithmetic"} <= results.keys():
        report.plot(results, options.out / "benchmark.png")
    if "budgets" in results:
        report.plot_budgets(results, options.out / "budgets.png")


if __name__ == "__main__":
    main()
