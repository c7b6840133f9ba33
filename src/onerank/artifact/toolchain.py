"""What an artifact's code is bound to: the PyTorch build, the Python version, the instruction set and the GPU."""

import dataclasses
import functools
import platform
import sys
from collections.abc import Iterable, Mapping

import torch

from onerank import settings
from onerank._torch import gpu_properties
from onerank._torch.tensors import processor_features
from onerank.errors import Error
from onerank.program.differences import Difference


@dataclasses.dataclass(frozen=True)
class InstructionSet:
    name: str
    machines: tuple[str, ...]  # empty for any
    features: tuple[str, ...]
    flags: tuple[str, ...]

    def suits_machine(self) -> bool:
        return not self.machines or platform.machine() in self.machines

    def runs_here(self) -> bool:
        return self.suits_machine() and all(processor_features().get(feature) for feature in self.features)


_GPU = "gpu"
_AVX2_FLAGS = ("-mavx2", "-mfma", "-mf16c")
INSTRUCTION_SETS = {  # the best first
    each.name: each
    for each in (
        InstructionSet(
            "avx512",
            ("x86_64",),
            ("avx512_f", "avx512_dq", "avx512_vl", "avx512_bw", "fma3", "f16c"),
            (*_AVX2_FLAGS, "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw"),
        ),
        InstructionSet("avx2", ("x86_64",), ("avx2", "fma3", "f16c"), _AVX2_FLAGS),
        InstructionSet("neon", ("aarch64",), (), ()),
        InstructionSet("generic", (), (), ()),
    )
}


@functools.cache
def software() -> dict[str, str]:
    return {
        "torch": str(torch.__version__),
        "torch commit": torch.version.git_version,
        "python": f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}",
        "platform": f"{sys.platform} {platform.machine()}",
    }


def target(must_run_here: bool) -> InstructionSet:
    """The instruction set to compile for: the user's choice, or else this processor's best."""
    name = settings.instruction_set()
    if name is None:
        return next(each for each in INSTRUCTION_SETS.values() if each.runs_here())
    choices = [
        each.name for each in INSTRUCTION_SETS.values() if (each.runs_here() if must_run_here else each.suits_machine())
    ]
    if name not in choices:
        raise Error(f"The instruction set {name!r} (ONERANK_ISA, --isa) cannot be used here. Choose one of {choices}.")
    return INSTRUCTION_SETS[name]


def common_instruction_set() -> str:
    """The best that every GPU host of this architecture has."""
    return next(name for name in ("avx2", "neon", "generic") if INSTRUCTION_SETS[name].suits_machine())


def gpu(properties: Iterable[str]) -> dict[str, str]:
    """These properties of this rank's GPU. Its capability goes by `gpu` alone."""
    return {
        _GPU if name == gpu_properties.CAPABILITY else f"{_GPU} {name}": gpu_properties.value_of(name)
        for name in sorted(properties)
    }


def _gpu_properties_in(needed: Mapping[str, str]) -> list[str]:
    words = (name.partition(" ") for name in needed)
    return [rest or gpu_properties.CAPABILITY for first, _, rest in words if first == _GPU]


def mismatches(needed: Mapping[str, str], must_run_here: bool = True) -> list[Difference]:
    """How this process differs from what a program needs."""
    have = {**software(), **gpu(_gpu_properties_in(needed))}
    found = [Difference(name, needed.get(name, "?"), now) for name, now in have.items() if needed.get(name) != now]
    if name := needed.get("instruction set"):
        chosen = settings.instruction_set()
        if chosen not in (None, name):
            found.append(Difference("instruction set", name, f"{chosen}, as ONERANK_ISA asks"))
        elif name not in INSTRUCTION_SETS or (must_run_here and not INSTRUCTION_SETS[name].runs_here()):
            found.append(Difference("instruction set", name, "not available on this processor"))
    return found
