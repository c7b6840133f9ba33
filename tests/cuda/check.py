"""Checks onerank on one GPU, within 8 minutes and with no network: `make gpu-check`, or `check.py PART...`.

Each part runs in processes of its own. On the stand-in runtime the sizes are small and no value is compared.
"""

import concurrent.futures
import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
ON_STAND_IN = bool(os.environ.get("CUDA_STAND_IN"))
SECONDS_FOR_CHECKS, SECONDS_FOR_A_TIMING, SECONDS_IN_ALL = 170, 150, 465


@dataclasses.dataclass(frozen=True)
class Part:
    """A function of `parts.py`."""

    name: str
    ranks: int = 1
    needs_real_gpu: bool = False
    restarts: bool = False  # a second run, on the first one's cache, may compile nothing


CHECKS = [
    Part("training", restarts=True),
    Part("flex", restarts=True),
    Part("nccl", needs_real_gpu=True),
    Part("tensor_parallel", ranks=2),
    Part("fully_sharded", ranks=2 if ON_STAND_IN else 4),
    Part("dropout"),
    Part("grouped_matmul"),
    Part("kernels_and_streams"),
]
TIMINGS = [Part("timing_eager"), Part("timing_onerank"), Part("timing_torch_compile")]


def run(part, deadline):
    """Its verdict, and what it has to say."""
    if part.needs_real_gpu and ON_STAND_IN:
        return "skipped", "the stand-in has no NCCL"
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={part.ranks}", *loopback] * (part.ranks > 1)
    with tempfile.TemporaryDirectory() as scratch:
        environment = {
            **os.environ,
            **{f"{name}_CACHE_DIR": f"{scratch}/{name}" for name in ("ONERANK", "TRITON", "TORCHINDUCTOR")},
            **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo"),
            "PYTHONPATH": os.pathsep.join(str(ROOT / folder) for folder in ("src", "benchmarks")),
        }
        for mode in ("auto", "never")[: 1 + part.restarts]:
            limit = ["timeout", "-k", "5", str(max(1, int(deadline - time.monotonic())))]
            command = [*limit, sys.executable, *launcher, HERE / "parts.py", part.name]
            done = subprocess.run(command, env=environment | {"ONERANK_COMPILE": mode}, capture_output=True, text=True)
            if done.returncode or "cannot fuse" in done.stderr:
                return "FAILED", "out of time" if done.returncode == 124 else f"\n{done.stderr[-4000:]}"
    return "ok", done.stdout.strip()


def report(part, seconds, end):
    started = time.monotonic()
    verdict, said = run(part, min(started + seconds, end))
    print(f"{part.name}: {verdict} in {time.monotonic() - started:.0f} s{'; ' * bool(said)}{said}", flush=True)
    return verdict


def main():
    names = [part.name for part in CHECKS + TIMINGS]
    if unknown := set(sys.argv[1:]) - set(names):
        sys.exit(f"There is no part named {unknown.pop()}. Choose among {', '.join(names)}.")
    checks, timings = ([each for each in parts if each.name in (sys.argv[1:] or names)] for parts in (CHECKS, TIMINGS))
    end = time.monotonic() + SECONDS_IN_ALL * (4 if ON_STAND_IN else 1)
    with concurrent.futures.ThreadPoolExecutor(max(2, len(os.sched_getaffinity(0)) // 2)) as pool:
        verdicts = list(pool.map(lambda part: report(part, SECONDS_FOR_CHECKS, end), checks))
    verdicts += [report(part, SECONDS_FOR_A_TIMING, end) for part in timings]  # each with the GPU to itself
    print(f"{verdicts.count('ok')} passed, {verdicts.count('FAILED')} failed, {verdicts.count('skipped')} skipped")
    sys.exit("FAILED" in verdicts)


if __name__ == "__main__":
    main()
