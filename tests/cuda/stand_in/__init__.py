"""CUDA and NCCL with no GPU, for a process that `tests/cuda/run` started. docs/gpus.md says what it shows.

runtime.cpp stands for the libraries, and `runtime` counts its calls. Within `values.computed()` kernels, collectives
and graph replays give values. `timeline` simulates the time that they would take.
"""

import os

IS_ACTIVE = "STAND_IN_FOLDER" in os.environ
