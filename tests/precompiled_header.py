"""A `g++` that finds Inductor's header precompiled. Parsing it is three quarters of a small kernel's build."""

import hashlib
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch
from filelock import FileLock

from onerank.artifact import toolchain
from onerank.lower.codegen import native

HEADER = "torch/csrc/inductor/cpp_prefix.h"
SCRIPT = """\
#!/bin/sh
case "$*" in {}*) set -- {} "$@"; esac
exec {} "$@"
"""


def folder_for(compiler):
    """The folder to put first on PATH. It is kept for later runs."""
    flags, source = (
        native.compile_flags("-O2", toolchain.target(True)),
        Path(torch.__file__).parent / "include" / HEADER,
    )
    key = hashlib.sha256(repr((compiler, flags, source.stat().st_mtime, torch.__version__)).encode()).hexdigest()
    folder = Path(tempfile.gettempdir(), f"onerank-tests-{key[:16]}")
    (built := folder / f"{HEADER}.gch").parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (script := folder / "g++").exists():
            subprocess.run([compiler, *flags, "-x", "c++-header", source, "-o", built], check=True)
            script.write_text(SCRIPT.format(*map(shlex.quote, (" ".join([*flags, "-c"]), f"-I{folder}", compiler))))
            script.chmod(0o755)
    return folder
