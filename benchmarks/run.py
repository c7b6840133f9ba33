"""Runs onerank and its peers, one after another, and writes a table, JSON and a plot: `make bench`."""

import argparse
import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from onerank.cli.tables import table

HERE = Path(__file__).parent
WAYS = {
    "eager": "eager",
    "model": "torch.compile, model",
    "blocks": "torch.compile, each block",
    "precompile": "torch.compiler.precompile",
    "onerank": "onerank",
}
Results = dict[str, Any]


def environment(cache: str, **more: str) -> dict[str, str]:
    caches = {"ONERANK_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
    return {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **caches, **more}


class JobFailed(SystemExit):
    """Ends the benchmark, unless the job was a peer's."""


def job(cache: str, *arguments: str, ranks: int = 4, **more: str) -> Results:
    print("running", *arguments, file=sys.stderr, flush=True)
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *loopback, HERE / "job.py"]
    done = subprocess.run([*command, *arguments], env=environment(cache, **more), capture_output=True, text=True)
    if done.returncode:
        errors = re.findall(r"^\[rank\d+\]: (\S*Error.*)", done.stderr, re.MULTILINE)
        raise JobFailed((errors or [done.stderr[-300:]])[0][:300])
    return json.loads(done.stdout.splitlines()[-1])


def cold_and_warm(way: str) -> Results:
    with tempfile.TemporaryDirectory() as cache:
        cold = job(cache, "training", f"--way={way}")
        return {"cold": cold, "warm": cold if way == "eager" else job(cache, "training", f"--way={way}")}


def precompile(world_size: int) -> Results:
    print("running precompile for", world_size, file=sys.stderr, flush=True)
    command = [sys.executable, "-m", "onerank", "precompile", f"--world-size={world_size}", HERE / "job.py", "training"]
    with tempfile.TemporaryDirectory() as cache:
        started = time.perf_counter()
        process = subprocess.Popen(
            command, env=environment(cache), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise JobFailed(f"`{' '.join(map(str, command))}` failed")
    return {"wall_s": time.perf_counter() - started, "cpu_s": sum(usage[:2]), "peak_mb": usage.ru_maxrss / 1024}


def measure() -> Results:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    results: Results = {"torch": torch.__version__, "machine": f"{len(os.sched_getaffinity(0))} cores, {processor[0]}"}
    has_precompile = importlib.util.find_spec("torch.compiler.precompile") is not None
    results["training"], results["failed"] = {}, {}
    for way in (way for way in WAYS if way != "precompile" or has_precompile):
        try:
            results["training"][way] = cold_and_warm(way)
        except JobFailed as failure:
            if way == "onerank":
                raise
            results["failed"][way] = str(failure)
    with tempfile.TemporaryDirectory() as cache:
        results["deep"] = job(cache, "training", "--layers=32", "--steps=1")
        results["experts"] = job(cache, "experts")
        results["signature"], results["dropout"] = job(cache, "signature", ranks=1), job(cache, "dropout", ranks=1)
        # Memory is that of a warm start. With these settings the C library returns each freed tensor at once.
        exact = {"MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_TRIM_THRESHOLD_": "16384"}
        for name, flags in (("memory", []), ("fsdp_memory", ["--fsdp"])):
            job(cache, "memory", *flags)
            results[name] = {way: job(cache, "memory", f"--way={way}", *flags, **exact) for way in ("eager", "onerank")}
    results["precompile"] = {str(size): precompile(size) for size in (8, 4096)}
    return results


def targets(results: Results) -> list[tuple[str, float, float]]:
    """What is measured, its figure, and the most that it may be."""
    runs = dict(results["training"])
    ours = runs.pop("onerank")
    compilers = [each for way, each in runs.items() if way != "eager"]

    def against(start: str, figure: str, peers: Any = compilers) -> float:
        return ours[start][figure] / min(each[start][figure] for each in peers)

    def ratio(pair: Results, top: str, bottom: str, figure: str) -> float:
        return pair[top][figure] / pair[bottom][figure]

    return [
        ("first step, cold / fastest compiler's", against("cold", "first_s"), 1 / 2),
        ("its processor time / fastest compiler's", against("cold", "first_cpu_s"), 1 / 3),
        ("first step, warm / fastest compiler's", against("warm", "first_s"), 1 / 20),
        ("first step, warm - a step, in s", ours["warm"]["first_s"] - ours["warm"]["step_s"], 0.5),
        ("a step / fastest peer's", against("warm", "step_s", runs.values()), 0.8),
        ("peak memory / eager's", ratio(results["memory"], "onerank", "eager", "peak_mb"), 1.1),
        ("peak memory under FSDP2 / eager's", ratio(results["fsdp_memory"], "onerank", "eager", "peak_mb"), 1.15),
        ("a call with 300 parameters and their state, in ms", results["signature"]["check_ms"], 1),
        ("first step, cold, 32 layers / 4 layers", results["deep"]["first_s"] / ours["cold"]["first_s"], 3),
        ("precompile's time, 4,096 ranks / 8", ratio(results["precompile"], "4096", "8", "wall_s"), 1.3),
        ("precompile's memory, 4,096 ranks / 8", ratio(results["precompile"], "4096", "8", "peak_mb"), 1.3),
        ("dropout on 4M elements / eager's", results["dropout"]["onerank_s"] / results["dropout"]["eager_s"], 1),
        ("a mixture-of-experts step / eager's", results["experts"]["onerank_s"] / results["experts"]["eager_s"], 1),
    ]


def report(results: Results) -> str:
    rows = [("seconds (processor seconds)", "first step, cold", "first step, warm", "a step", "last loss")]
    notes = [f"{WAYS[way]} does not run: {error}" for way, error in results["failed"].items()]
    for way, each in results["training"].items():
        cold, warm = each["cold"], each["warm"]
        starts = [f"{run['first_s']:.1f} ({run['first_cpu_s']:.1f})" for run in (cold, warm)]
        rows.append((WAYS[way], *starts, f"{warm['step_s']:.2f} ({warm['step_cpu_s']:.2f})", f"{warm['loss']:.4f}"))
    verdicts = [
        (what, f"{got:.3f}", f"{most:.3g}", "met" if got <= most else "MISSED") for what, got, most in targets(results)
    ]
    setting = f"torch {results['torch']}; 4 gloo ranks on {results['machine']}."
    caveat = "Where ranks share cores, wall time flatters any scheme that compiles once: see the processor time."
    return "\n\n".join(
        [f"{setting}\n{caveat}", table(rows), *notes, table([("onerank", "figure", "at most", ""), *verdicts])]
    )


def plot(results: Results, path: Path) -> None:
    import matplotlib.pyplot as plt

    runs = dict(reversed(results["training"].items()))
    panels = [
        ("First step, cold", "cold", "first_s"),
        ("First step, warm", "warm", "first_s"),
        ("A step", "warm", "step_s"),
    ]
    figure, axes = plt.subplots(1, 3, figsize=(10, 2.3), sharey=True, layout="constrained")
    for panel, (title, start, name) in zip(axes, panels):
        colours = ["#1f6feb" if way == "onerank" else "#adb5bd" for way in runs]
        bars = panel.barh([WAYS[way] for way in runs], [each[start][name] for each in runs.values()], color=colours)
        panel.bar_label(bars, fmt="%.2f s" if name == "step_s" else "%.1f s", padding=3)
        panel.set(title=title, xticks=[])
        panel.margins(x=0.25)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(f"4 ranks sharing {results['machine']}; torch {results['torch']}; shorter is better", fontsize=9)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=HERE.parent / "build", help="the folder for the JSON and the plot")
    options = parser.parse_args()
    results = measure()
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "benchmark.json").write_text(json.dumps(results, indent=1) + "\n")
    print(report(results))
    plot(results, options.out / "benchmark.png")


if __name__ == "__main__":
    main()
