"""`onerank demo`: starts the job in `demo_job` on 4 local ranks."""

import argparse
import os
import subprocess
import sys
import tempfile

from onerank.cxx import find_compiler

RANKS = 4


def main(options: argparse.Namespace) -> int:
    if options.backend == "inductor" and not options.cache_dir:
        find_compiler()  # one message here is clearer than a traceback from each rank
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", *loopback]
    job = ["-m", "onerank.cli.demo_job", options.backend, str(options.steps)]
    with tempfile.TemporaryDirectory(prefix="onerank-demo-") as scratch:
        environment = {
            "OMP_NUM_THREADS": "1",
            **os.environ,
            "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
            "ONERANK_CACHE_DIR": str(options.cache_dir or scratch),
        }
        print(f"Training a tensor-parallel transformer on {RANKS} gloo ranks, on the text of Python's help topics.")
        sys.stdout.flush()
        return subprocess.run([*torchrun, *job], env=environment, check=False).returncode
