"""Builds all of a program's C++ kernels as one library. Parsing headers is most of the cost, so files are few."""

import concurrent.futures
import dataclasses
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from onerank.artifact.toolchain import InstructionSet
from onerank.cxx import find_compiler
from onerank.errors import Error
from onerank.lower.codegen.kernel_code import CppKernel

_TORCH = Path(torch.__file__).parent
_CHARACTERS_WORTH_A_FILE = 120_000
_FLAGS = (
    *("-std=c++20", "-DNDEBUG", "-fPIC", "-fopenmp", "-fvisibility=hidden", "-w"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),  # the same roundings as PyTorch's own kernels
    "-fwrapv",  # random numbers rely on sums that wrap
    "-fno-tree-vectorize",  # Inductor has vectorised what it could
    f"-I{_TORCH / 'include'}",
    f"-ffile-prefix-map={_TORCH}=torch",
)
_MACROS = {
    "avx512": ["-DCPU_CAPABILITY_AVX512"],
    "avx2": ["-DCPU_CAPABILITY_AVX2"],
    "neon": ["-DCPU_CAPABILITY_NEON", "-DAT_BUILD_ARM_VEC256_WITH_SLEEF"],
}

_PRELUDE = """\
#include <torch/csrc/inductor/cpp_prefix.h>
#include <mutex>
#include <string>
#include <type_traits>

// A vector's `store` takes any pointer, so one of a wider type would write past the end of its buffer.
template <typename Vector, typename Element>
constexpr bool fits_its_buffer() {
  if constexpr (requires { typename Vector::value_type; }) return std::is_same_v<typename Vector::value_type, Element>;
  return true;  // a mask, whose `store` is typed
}
#define ONERANK_CHECK_STORE(vector, buffer) static_assert( \\
  fits_its_buffer<std::decay_t<decltype(vector)>, std::decay_t<decltype(*buffer)>>(), \\
  "a kernel would store another dtype than its buffer holds");

// An exception may leave neither an OpenMP loop nor a C function, so each is caught and handed to Python as text.
namespace {
struct Failure {
  std::mutex lock;
  std::string message;
  void note(const std::exception& error) {
    std::lock_guard<std::mutex> held(lock);
    const auto* plain = dynamic_cast<const c10::Error*>(&error);
    message = plain ? plain->what_without_backtrace() : error.what();
  }
  const char* report() {
    static thread_local std::string kept;
    return message.empty() ? nullptr : (kept = message).c_str();
  }
};
}
#define ONERANK_CATCH catch (const std::exception& error) { failure.note(error); }
"""


def compile_flags(level: str, isa: InstructionSet) -> list[str]:
    return [level, *_FLAGS, *isa.flags, *_MACROS.get(isa.name, ())]


@dataclasses.dataclass(frozen=True)
class Library:
    image: bytes
    rejected: dict[str, str]  # the kernels that it lacks, each with the compiler's complaint


def build_library(kernels: Sequence[CppKernel], isa: InstructionSet) -> Library:
    ordered = sorted(kernels, key=lambda each: len(each.source), reverse=True)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    plain = [each for each in ordered if not _has_products(each)]
    count = min(cores, math.ceil(sum(len(each.source) for each in plain) / _CHARACTERS_WORTH_A_FILE))
    files = [plain[number::count] for number in range(count)] + [[each] for each in ordered if _has_products(each)]
    with tempfile.TemporaryDirectory(prefix="onerank-") as folder:
        build = _Build(Path(folder), isa)
        with concurrent.futures.ThreadPoolExecutor(cores) as pool:
            objects = [each for found in pool.map(build.objects, files) for each in found]
        return Library(build.link(objects) if objects else b"", build.rejected)


def _has_products(kernel: CppKernel) -> bool:
    return "micro_gemm" in kernel.source


class _Build:
    def __init__(self, folder: Path, isa: InstructionSet) -> None:
        self._folder, self._isa, self._compiler = folder, isa, find_compiler()
        self._compiler_works = False
        self.rejected: dict[str, str] = {}

    def objects(self, kernels: list[CppKernel]) -> list[str]:
        """A file that fails is halved until the kernels at fault are found."""
        name = kernels[0].name
        level = "-O3" if _has_products(kernels[0]) else "-O2"  # attention's loops must be unrolled
        if not (complaint := self._compile(name, list(map(_exported, kernels)), level)):
            return [f"{name}.o"]
        if not self._compiler_works:
            self._require_no(self._compile(f"before_{name}", [], level))
            self._compiler_works = True
        if half := len(kernels) // 2:
            return self.objects(kernels[:half]) + self.objects(kernels[half:])
        self.rejected[name] = complaint
        return []

    def link(self, objects: list[str]) -> bytes:
        # No search path is recorded: the loading process has these libraries open already.
        libraries = f"-L{_TORCH / 'lib'}", "-ltorch_cpu", "-lc10"
        self._require_no(self._run("-shared", "-fopenmp", "-s", *objects, *libraries, "-o", "kernels.so"))
        return (self._folder / "kernels.so").read_bytes()

    def _compile(self, name: str, sources: list[str], level: str) -> str:
        (self._folder / f"{name}.cpp").write_text("\n".join([_PRELUDE, *sources]))
        return self._run(*compile_flags(level, self._isa), "-c", f"{name}.cpp")

    def _run(self, *arguments: str) -> str:
        """The compiler's complaint, which is empty if it succeeds."""
        try:
            done = subprocess.run(
                [*self._compiler, *arguments], cwd=self._folder, capture_output=True, errors="replace", check=False
            )
        except OSError as error:
            raise Error(f"{self._compiler[0]} cannot be run ({error.strerror}). Set CXX to a C++ compiler.") from None
        return (done.stderr or f"exit status {done.returncode}") if done.returncode else ""

    def _require_no(self, complaint: str) -> None:
        if complaint:
            raise Error(
                f"The C++ compiler {self._compiler[0]} failed. It must support C++20 and OpenMP: set CXX to one that "
                f'does, or use backend="eager". It said:\n{complaint[-3000:]}'
            )


def _exported(kernel: CppKernel) -> str:
    source = re.sub(r"#include <torch/csrc/inductor/cpp_prefix.h>\n", "", kernel.source)
    # Attention's kernel has a buffer for each thread, and the rank that runs it may have more than this one.
    source = re.sub(r"(int64_t num_thread =) \d+;", r"\1 at::get_num_threads();", source)
    source = re.sub(r"(?m)^( *)((\w+)\.store\((\w+) \+ .*;)$", r"\1{ ONERANK_CHECK_STORE(\3, \4) \2 }", source)
    opening = f"static inline void {kernel.name}_body(Failure& failure, "
    source, found = re.subn(r'extern "C"\s+void\s+kernel\(', opening, source)
    assert found == 1, "Inductor's kernels are no longer declared as expected"
    kinds = ["double" if each == "float" else each for each in kernel.argument_types]
    parameters = ", ".join(f"{kind} a{number}" for number, kind in enumerate(kinds))
    arguments = ", ".join(f"a{number}" for number in range(len(kinds)))
    return (
        f"{_catch_within_threads(source)}\n"
        f'extern "C" __attribute__((visibility("default"))) const char* {kernel.name}({parameters}) {{\n'
        f"  Failure failure;\n  try {{ {kernel.name}_body(failure, {arguments}); }} ONERANK_CATCH\n"
        "  return failure.report();\n}\n"
    )


def _catch_within_threads(source: str) -> str:
    """Put a `try` around the body of each OpenMP work-sharing construct. Inductor indents its braces evenly."""
    if "TORCH_CHECK" not in source:
        return source
    lines = source.split("\n")
    for at, line in enumerate(lines):
        if pragma := re.match(r"\s*#pragma omp (parallel for|for|single)\b(?:.*collapse\((\d+)\))?", line):
            openings = (later for later in range(at, len(lines)) if lines[later].strip() == "{")
            first = [next(openings) for _ in range(int(pragma[2] or 1))][-1]
            last = lines.index(lines[first].replace("{", "}"), first)
            lines[first] += " try {"
            lines[last] += " ONERANK_CATCH }"
    return "\n".join(lines)
