"""What an artifact's code is bound to: the PyTorch build, the Python version and the instruction set."""

import dataclasses
import functools
import platform
import sys
from collections.abc import Mapping

import torch

from onerank import settings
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


def gpu() -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability()) if torch.cuda.is_available() else "none"


def mismatches(needed: Mapping[str, str], must_run_here: bool = True) -> list[Difference]:
    """How this process differs from what a program needs."""
    have = {**software(), **({"gpu": gpu()} if "gpu" in needed else {})}
    found = [Difference(name, needed.get(name, "?"), now) for name, now in have.items() if needed.get(name) != now]
    if name := needed.get("instruction set"):
        chosen = settings.instruction_set()
        if chosen not in (None, name):
            found.append(Difference("instruction set", name, f"{chosen}, as ONERANK_ISA asks"))
        elif name not in INSTRUCTION_SETS or (must_run_here and not INSTRUCTION_SETS[name].runs_here()):
            found.append(Difference("instruction set", name, "not available on this processor"))
    return found
