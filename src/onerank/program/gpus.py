"""The GPUs that a job can be planned for with none at hand."""

from dataclasses import dataclass

from onerank.errors import Error

_KIB, _MIB = 2**10, 2**20


@dataclass(frozen=True)
class Gpu:
    name: str  # as the driver gives it, for the SXM form
    memory_bytes: int  # what CUDA offers, which is less than the data sheet's and moves a little with the driver
    capability: tuple[int, int]
    processors: int  # streaming multiprocessors
    shared_bytes: int  # the most that one block may ask for
    l2_bytes: int


GPUS: dict[str, Gpu] = {
    "a100-40gb": Gpu("NVIDIA A100-SXM4-40GB", 40_326 * _MIB, (8, 0), 108, 163 * _KIB, 40 * _MIB),
    "a100-80gb": Gpu("NVIDIA A100-SXM4-80GB", 81_037 * _MIB, (8, 0), 108, 163 * _KIB, 40 * _MIB),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 81_079 * _MIB, (9, 0), 132, 227 * _KIB, 50 * _MIB),
    "h200": Gpu("NVIDIA H200", 143_156 * _MIB, (9, 0), 132, 227 * _KIB, 60 * _MIB),
    "b200": Gpu("NVIDIA B200", 182_631 * _MIB, (10, 0), 148, 227 * _KIB, 126 * _MIB),
}
_ALIASES = {"a100": "a100-80gb", **{gpu.name.lower(): key for key, gpu in GPUS.items()}}


def gpu_named(text: str) -> Gpu:
    """By its key in `GPUS` or the driver's name for it, in any case. A plain `a100` has 80 GB."""
    key = text.strip().lower()
    if (gpu := GPUS.get(_ALIASES.get(key, key))) is None:
        raise Error(
            f"The GPU {text!r} is not known. Choose one of {', '.join(GPUS)}. For any other, leave out --gpu and run "
            "on a machine that has one."
        )
    return gpu
