"""Says what a program's memory goes to and whether it fits a GPU, as text, as JSON and as a plot."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onerank.cli.tables import size, table
from onerank.errors import Error
from onerank.program.gpus import Gpu
from onerank.program.program import BUDGET, BUDGET_LINE, Program
from onerank.program.sources import Number

LEFT_OUT = (
    "the CUDA context, NCCL's own buffers, the workspaces of cuBLAS, cuDNN and rarer kernels, the allocator's "
    "fragments, the copies that CUDA graphs keep, and data or other models that the step does not use"
)
_RESERVE = 0.05  # of a GPU's memory: with less to spare, those may well not fit
_FORMATS = ("png", "svg", "pdf")
_MOST_PLOTS = 6


def as_json(program: Program, gpu: Gpu | None) -> dict[str, Any] | None:
    if not (memory := program.memory):
        return None
    found = dataclasses.asdict(memory) | {"total": memory.total, "left_out": LEFT_OUT}
    budget, symbols = program.facts.get(BUDGET), program.guards.symbols
    paths = {name: source.path for name, source in symbols.items() if isinstance(source, Number)}
    tests = (each.test for each in program.guards.conditions if each.line == BUDGET_LINE)
    bounds = [re.sub(r"\w+", lambda name: paths.get(name[0], name[0]), test) for test in tests]
    fit = gpu and {"name": gpu.name, "bytes": gpu.memory_bytes, "fits": memory.total <= gpu.memory_bytes}
    return found | {"budget": budget and int(budget), "budget_holds_while": bounds, "gpu": fit}


def summary(memory: dict[str, Any]) -> str:
    return f"about {size(memory['total'])} on a rank at its peak, of which {size(memory['inputs'])} are its inputs"


def details(memory: dict[str, Any], indent: str) -> str:
    """Artifacts of earlier formats have only the summary."""
    parts: list[str] = []
    for key, title in (
        ("kinds", "memory at the peak"),
        ("modules", "modules that hold most"),
        ("lines", "lines that hold most"),
    ):
        if rows := [(name, size(nbytes)) for name, nbytes in memory[key].items()]:
            parts += f"{indent}{title}", table(rows, indent + "  ")
    if memory["budget"]:
        bounds = f", while {' and '.join(memory['budget_holds_while'])}" * bool(memory["budget_holds_while"])
        parts.append(
            f"{indent}It meets its budget of {size(memory['budget'])} by repeating {memory['recomputed']} ops{bounds}."
        )
    if gpu := memory["gpu"]:
        parts.append(f"{indent}{_verdict(memory['total'], gpu['name'], gpu['bytes'])}")
    return "\n".join([*parts, f"{indent}The estimate leaves out {memory['left_out']}."])


def _verdict(total: int, name: str, capacity: int) -> str:
    budget = f'memory_budget="{capacity * (1 - 2 * _RESERVE) // 2**30:.0f}GiB"'
    if total > capacity:
        return f"It does not fit the {size(capacity)} of one {name}, by {size(total - capacity)}. Try {budget}."
    fits = f"It fits the {size(capacity)} of one {name}, with {size(capacity - total)} to spare."
    return fits + f" That is tight, so try {budget}." * (total > capacity * (1 - _RESERVE))


def plot(reports: Sequence[dict[str, Any]], path: Path) -> None:
    """Of the programs that need most. Each report is `inspect`'s."""
    from matplotlib.figure import Figure

    if path.suffix.lower().removeprefix(".") not in _FORMATS:
        raise Error(f"--plot {path} names no format. End it in .png, .svg or .pdf.")
    shown = sorted(
        (each for each in reports if (each.get("memory") or {}).get("course")), key=lambda e: -e["memory"]["total"]
    )
    if not (shown := shown[:_MOST_PLOTS]):
        raise Error("--plot finds no program with an estimate to draw. Compile or precompile the step again.")
    figure = Figure((9, 3.6 * len(shown)), layout="constrained")
    for axes, report in zip(figure.subplots(len(shown), squeeze=False)[:, 0], shown):
        _draw(axes, report["step"], report["memory"])
    figure.savefig(path, dpi=150)


def _draw(axes: Any, step: str, memory: dict[str, Any]) -> None:
    unit, scale = ("GB", 1e9) if memory["total"] >= 1e9 else ("MB", 1e6)
    courses = [[each / scale for each in (*course, course[-1])] for course in memory["course"].values()]
    shares = [100 * at / (len(courses[0]) - 1) for at in range(len(courses[0]))]
    axes.stackplot(shares, courses, labels=list(memory["course"]), step="post")
    limits = {"budget": memory["budget"], **({memory["gpu"]["name"]: memory["gpu"]["bytes"]} if memory["gpu"] else {})}
    for (name, nbytes), style in zip(limits.items(), ("--", ":")):
        if nbytes and nbytes < 3 * memory["total"]:
            axes.axhline(nbytes / scale, color="black", linestyle=style, label=name)
    axes.set_title(f"{step}: about {size(memory['total'])} at its peak", parse_math=False)
    axes.set(xlabel="ops run, %", ylabel=f"estimated memory, {unit}", xlim=(0, 100))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), reverse=True, frameon=False)
