"""Builds all of a program's C++ kernels as one library. Parsing headers is most of the cost, so files are few."""

import concurrent.futures
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from onerank.artifact.toolchain import InstructionSet
from onerank.errors import Error
from onerank.lower.kernel_code import CppKernel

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


def find_compiler() -> list[str]:
    try:
        chosen = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise Error(f"CXX is {os.environ['CXX']!r}, which is no command ({error}). Set it to a C++ compiler.") from None
    for command in [chosen] if chosen else [["g++"], ["clang++"], ["c++"]]:
        if found := shutil.which(command[0]):
            return [os.path.abspath(found), *command[1:]]
    missing = f"CXX names {chosen[0]}, which was not found" if chosen else "none of g++, clang++ and c++ is on PATH"
    raise Error(
        f"The inductor back end needs a C++ compiler, and {missing}. Install g++, set CXX to a C++ compiler, "
        'or use onerank.compile(step, backend="eager"), which needs none.'
    )


def build_library(kernels: Sequence[CppKernel], isa: InstructionSet) -> bytes:
    compiler = find_compiler()
    sources = sorted(map(_exported, kernels), key=len, reverse=True)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    plain, with_products = ([each for each in sources if ("micro_gemm" in each) == kind] for kind in (False, True))
    count = min(cores, math.ceil(sum(map(len, plain)) / _CHARACTERS_WORTH_A_FILE))
    files = [(plain[number::count], "-O2") for number in range(count)]
    files += [([each], "-O3") for each in with_products]  # attention's loops must be unrolled
    with tempfile.TemporaryDirectory(prefix="onerank-") as folder:

        def run(*arguments: str) -> None:
            try:
                done = subprocess.run(
                    [*compiler, *arguments], cwd=folder, capture_output=True, errors="replace", check=False
                )
            except OSError as error:
                raise Error(f"{compiler[0]} cannot be run ({error.strerror}). Set CXX to a C++ compiler.") from None
            if done.returncode:
                raise Error(
                    f"The C++ compiler {compiler[0]} failed. It must support C++20 and OpenMP: set CXX to one that "
                    f'does, or use backend="eager". It said:\n{done.stderr[-3000:]}'
                )

        def compile_part(number: int) -> str:
            texts, level = files[number]
            Path(folder, f"part{number}.cpp").write_text("\n".join([_PRELUDE, *texts]))
            run(level, *_FLAGS, *isa.flags, *_MACROS.get(isa.name, ()), "-c", f"part{number}.cpp")
            return f"part{number}.o"

        with concurrent.futures.ThreadPoolExecutor(cores) as pool:
            parts = list(pool.map(compile_part, range(len(files))))
        # No search path is recorded: the loading process has these libraries open already.
        run("-shared", "-fopenmp", "-s", *parts, f"-L{_TORCH / 'lib'}", "-ltorch_cpu", "-lc10", "-o", "kernels.so")
        return Path(folder, "kernels.so").read_bytes()


def _exported(kernel: CppKernel) -> str:
    source = re.sub(r"#include <torch/csrc/inductor/cpp_prefix.h>\n", "", kernel.source)
    # Attention's kernel has a buffer for each thread, and the rank that runs it may have more than this one.
    source = re.sub(r"(int64_t num_thread =) \d+;", r"\1 at::get_num_threads();", source)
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
