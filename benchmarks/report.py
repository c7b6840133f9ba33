"""The benchmark's results as tables, as ratios against their targets, and as a plot."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onerank.cli.tables import table

WAYS = {
    "eager": "eager",
    "model": "torch.compile, model",
    "blocks": "torch.compile, each block",
    "precompile": "torch.compiler.precompile",
    "onerank": "onerank",
}
SHARDED_WAYS = {
    "eager": "eager",
    "blocks": WAYS["blocks"],
    "onerank_blocks": "onerank, each block",
    "onerank": "onerank",
}
SIMULATED = {  # each column's figure, its unit and its format
    "a step, ms": ("step_ms", 1, "{:.1f}"),
    "exposed communication, ms": ("exposed_communication_ms", 1, "{:.1f}"),
    "moved, GB": ("moved_bytes", 1e9, "{:.1f}"),
    "launches": ("launches", 1, "{:.0f}"),
    "syncs": ("syncs", 1, "{:.0f}"),
    "peak, GiB": ("peak_bytes", 2**30, "{:.2f}"),
}
SIMULATED_TARGETS = [
    ("step", "step_ms", 0.95),
    ("launches", "launches", 1.25),
    ("bytes", "moved_bytes", 1),
    ("peak", "peak_bytes", 1),
]
FLOAT8_TARGETS = [("step", "step_ms", 1), ("bytes", "moved_bytes", 1)]
LEFT_OUT = (
    "No GPU ran this. The simulation leaves out the host's time, caches, kernels that miss the peak rates, contention\n"
    "for memory and links, and slower ranks."
)
Results = dict[str, Any]


def figures(results: Results, prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in results.items():
        if isinstance(value, dict):
            yield from figures(value, f"{prefix}{name}: ")
        else:
            yield prefix + name, f"{value:.4g}" if isinstance(value, float) else str(value)


def targets(results: Results) -> Iterator[tuple[str, float, float]]:
    """What is measured, its figure, and the most that it may be."""
    if runs := dict(results.get("dispatch", {}).get("ways", {})):
        ours, compilers = runs.pop("onerank"), [each for way, each in runs.items() if way != "eager"]
        for what, start, figure, peers, most in (
            ("first step, cold", "cold", "first_s", compilers, 1 / 5),
            ("its processor time", "cold", "first_cpu_s", compilers, 1 / 5),
            ("first step, warm", "warm", "first_s", compilers, 1 / 40),
            ("a step", "warm", "step_s", runs.values(), 0.6),
        ):
            yield (
                f"dispatch: {what} / the best peer's",
                ours[start][figure] / min(each[start][figure] for each in peers),
                most,
            )
    if found := results.get("arithmetic"):
        for way, figure, most in (
            ("onerank", "s", 0.85),
            ("onerank", "mb", 0.62),
            ("onerank_blocks", "s", 1),
            ("onerank_blocks", "mb", 1),
            ("onerank_blocks", "first_s", 0.5),
        ):
            best = min(found.get(f"{peer}_{figure}", float("inf")) for peer in ("eager", "blocks"))
            yield f"arithmetic: {way}_{figure} / the best peer's", found[f"{way}_{figure}"] / best, most
        yield "arithmetic: error of the memory estimate", abs(found["estimate_mb"] / found["onerank_mb"] - 1), 0.03
    if found := results.get("budgets"):
        peer = found["checkpoints"]["step_s"]
        yield "a step within 350MiB / each block's with checkpoints", found["350MiB"]["step_s"] / peer, 0.85
        for way in (way for way in found if way.endswith("MiB")):
            yield f"memory / a budget of {way}", found[way]["mb"] / int(way.removesuffix("MiB")), 1
            yield f"error of the estimate, within {way}", abs(found[way]["estimate_mb"] / found[way]["mb"] - 1), 0.03
    for row, found in results.get("calls", {}).items():
        yield f"host time, {row} / torch.compile's", found["onerank_us"] / found["torch_us"], 1.05
    if found := results.get("parts"):
        for where in ("step", "model"):
            yield (
                f"in parts for a draw in the {where} / each block compiled",
                found[f"{where}_s"] / found["blocks_s"],
                1.05,
            )
    if found := results.get("scale"):
        for what, figure, larger, smaller, most in (
            ("a cold start", "start_s", "32 layers", "4 layers", 1.3),
            ("precompile", "wall_s", "512 ranks, 80 layers", "512 ranks, 4 layers", 1.5),
            ("precompile", "wall_s", "131072 ranks, 4 layers", "1024 ranks, 4 layers", 1.5),
        ):
            yield f"{what}, {larger} / {smaller}", found[larger][figure] / found[smaller][figure], most
    if found := results.get("no_gpu"):
        yield "precompile for 512 H100s with no GPU, in seconds", found["wall_s"], 180
        yield "precompile for 512 H100s with no GPU, in GB", found["peak_mb"] * 2**20 / 1e9, 8
    for name, found in results.get("memory", {}).items():
        yield f"resident memory, {name} / eager's", found["onerank"] / found["eager"], 1.1
    if found := results.get("features"):
        yield "a call with 300 parameters and their state, in ms", found["signature"]["check_ms"], 1
        for name, peer in (("dropout", "eager"), ("experts", "eager"), ("attention", "torch")):
            yield f"{name} / {peer}", found[name]["onerank_s"] / found[name][f"{peer}_s"], 1
    for layout, found in results.get("simulated", {}).items():
        ours, peer = found["onerank"], found.get("blocks")
        yield (
            f"error of the estimate on the stand-in, {layout}",
            abs(ours["estimate_bytes"] / ours["peak_bytes"] - 1),
            0.03,
        )
        if not peer:
            yield f"memory on the stand-in / its budget, {layout}", ours["peak_bytes"] / ours["budget_bytes"], 1
            continue
        for what, figure, most in FLOAT8_TARGETS if layout == "float8" else SIMULATED_TARGETS:
            yield f"simulated {what}, {layout} / each block's", ours[figure] / peer[figure], most
        yield f"simulated syncs, {layout}", ours["syncs"], 0
        if by_block := found.get("onerank_blocks"):
            yield f"simulated step by block, {layout} / each block's", by_block["step_ms"] / peer["step_ms"], 1


def simulated_table(layouts: Results) -> str:
    rows = [
        (layout, SHARDED_WAYS[way], *(form.format(found[name] / unit) for name, unit, form in SIMULATED.values()))
        for layout, ways in layouts.items()
        for way, found in ways.items()
    ]
    return f"{table([('simulated H100', '', *SIMULATED), *rows])}\n{LEFT_OUT}"


def text(results: Results) -> str:
    verdicts = [
        (what, f"{got:.3f}", f"{most:.3g}", "met" if got <= most else "MISSED") for what, got, most in targets(results)
    ]
    measured = {name: each for name, each in results.items() if name != "simulated"}
    simulated = [simulated_table(results["simulated"])] if "simulated" in results else []
    return "\n\n".join(
        [table(list(figures(measured))), *simulated, table([("onerank", "figure", "at most", ""), *verdicts])]
    )


def plot(results: Results, path: Path) -> None:
    import matplotlib.pyplot as plt

    def dispatch(start: str, figure: str) -> dict[str, float]:
        return {WAYS[way]: each[start][figure] for way, each in results["dispatch"]["ways"].items()}

    def arithmetic(figure: str) -> dict[str, float]:
        return {name: results["arithmetic"].get(f"{way}_{figure}", float("nan")) for way, name in SHARDED_WAYS.items()}

    panels = [
        ("First step, cold", "%.1f s", dispatch("cold", "first_s")),
        ("First step, warm", "%.1f s", dispatch("warm", "first_s")),
        ("A step", "%.2f s", dispatch("warm", "step_s")),
        ("First step, cold", "%.1f s", arithmetic("first_s")),
        ("Peak memory", "%.0f MB", arithmetic("mb")),
        ("A step", "%.2f s", arithmetic("s")),
    ]
    figure, axes = plt.subplots(2, 3, figsize=(10, 4.4), sharey="row", layout="constrained")
    for panel, (title, form, values) in zip(axes.flat, panels):
        names = list(values)[::-1]
        colours = ["#1f6feb" if name.startswith("onerank") else "#adb5bd" for name in names]
        panel.bar_label(panel.barh(names, list(values.values())[::-1], color=colours), fmt=form, padding=3)
        panel.set(title=title, xticks=[], ylim=(-0.6, len(names) - 0.4))
        panel.margins(x=0.3)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    for panel, bound in zip(axes[:, 0], ("dispatch", "arithmetic")):
        panel.set_ylabel(f"bound by {bound}")
    figure.supxlabel(f"{results['setting']}; shorter is better", fontsize=9)
    figure.savefig(path, dpi=110)


def plot_budgets(results: Results, path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(6.4, 3.4), layout="constrained")
    names = {"blocks": "no checkpoints", "checkpoints": "checkpoints", "onerank": "no budget"}
    for label, colour, is_ours in ((WAYS["blocks"], "#868e96", False), ("onerank", "#1f6feb", True)):
        ways = {way: each for way, each in results["budgets"].items() if ("estimate_mb" in each) == is_ours}
        points = sorted((each["mb"], each["step_s"], names.get(way, way)) for way, each in ways.items())
        axes.plot(*list(zip(*points))[:2], "o-" if is_ours else "s", color=colour, label=label)
        for mb, seconds, name in points:
            axes.annotate(name, (mb, seconds), (0, 7), textcoords="offset points", ha="center", fontsize=8)
    axes.set(xlabel="peak memory of a rank, MiB", ylabel="a step, s")
    axes.margins(0.15)
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.supxlabel(results["setting"], fontsize=8)
    figure.savefig(path, dpi=110)
