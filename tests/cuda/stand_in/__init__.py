"""CUDA and NCCL with no GPU, for a process that `tests/cuda/run` started. docs/gpus.md says what it shows.

It builds on `onerank.stand_in`. runtime.cpp adds to that library, and `runtime` counts its calls. Within
`values.computed()` kernels, collectives and graph replays give values. `timeline` simulates the time that they take.
"""

import os
from pathlib import Path

FOLDER = Path(os.environ["STAND_IN_FOLDER"]) if "STAND_IN_FOLDER" in os.environ else None  # for all that it keeps
IS_ACTIVE = FOLDER is not None and str(FOLDER) in os.environ.get("LD_PRELOAD", "")
LOADED_BY = "LD_PRELOAD", "LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH"


def publish(path, data):
    """Another process sees all of it or nothing."""
    draft = path.with_name(f"{path.name}.draft{os.getpid()}")
    draft.write_bytes(data)
    draft.rename(path)
