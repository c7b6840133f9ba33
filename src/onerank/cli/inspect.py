"""`onerank inspect`: reads manifests and checks checksums. No code of an artifact runs, not even its formulas."""

import argparse
import collections
import json
import math
import os
import re
from pathlib import Path
from typing import Any

from onerank import settings
from onerank.artifact import codec, toolchain
from onerank.artifact.cache import SUFFIX, reading
from onerank.artifact.format import GRAPH
from onerank.cli import memory_report
from onerank.cli.tables import size, table
from onerank.errors import ArtifactError, Error
from onerank.program.differences import Difference, differences, with_sizes
from onerank.program.gpus import Gpu, gpu_named
from onerank.program.program import CollectiveCall, Program
from onerank.report import name_ranks

_MOST_INPUTS = 24


def main(options: argparse.Namespace) -> int:
    path = options.path or settings.cache_dir()
    if options.against:
        return _compare(path, options.against, options.json)
    gpu = options.gpu and gpu_named(options.gpu)
    reports = [_report(each, options.graph, gpu) for each in _artifacts_at(path)]
    if options.plot:
        memory_report.plot(reports, options.plot)
    if options.json:
        print(json.dumps({"programs": reports}, indent=1))
    else:
        print("\n\n".join(map(_readable, reports)) or f"{path} holds no artifact.")
    return int(any(report["checksums"] != "ok" for report in reports))


def _artifacts_at(path: Path) -> list[Path]:
    if not os.path.lexists(path):
        raise Error(f"{path} does not exist. Name an artifact or a cache folder.")
    return sorted(path.rglob(f"*{SUFFIX}")) if path.is_dir() else [path]


def _report(path: Path, with_graph: bool, gpu: Gpu | None) -> dict[str, Any]:
    report: dict[str, Any] = {"file": str(path), "checksums": "ok"}
    try:
        with reading(path) as reader:
            report |= _describe(reader.program) | {
                "memory": memory_report.as_json(reader.program, gpu),
                "format_version": reader.version,
                "bytes": path.stat().st_size,
                "members": reader.listing,
            }
            graph = reader.artifact().members[GRAPH].decode(errors="replace")
    except ArtifactError as error:
        return report | {"checksums": str(error)}
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        return report | {"checksums": f"{path} is damaged: its manifest is malformed ({error!r})."}
    return report | ({"graph": graph} if with_graph else {})


def _describe(program: Program) -> dict[str, Any]:
    facts = with_sizes(program.facts | program.guards.read_facts, program.guards.pins)
    return {
        "step": program.name,
        "backend": program.backend,
        "revision": program.revision,
        "in_parts": program.verdict and program.verdict.cause,
        "world_size": program.world_size,
        "ranks": program.ranks,
        "conditions": codec.encode(program.guards.conditions),
        "symbols": codec.encode(program.guards.symbols),
        "inputs": [
            {"path": path, "tensor": facts.get(path, "the call's random key"), "written": path in program.main.mutated}
            for path in program.main.inputs
        ],
        "collectives": [_collective(each) for each in program.collectives],
        "toolchain": program.toolchain,
        "differs_from_here": [str(each) for each in toolchain.mismatches(program.toolchain)],
    }


def _collective(entry: CollectiveCall) -> dict[str, Any]:
    shape = [int(each) if each.isdecimal() else each for each in entry.shape]
    bits = re.search(r"\d+", entry.dtype)
    known = all(isinstance(each, int) for each in shape)
    count = math.prod(shape) * (int(bits[0]) // 8 if bits else 1) if known else None
    return {name: getattr(entry, name) for name in ("op", "group", "dtype", "line")} | {"shape": shape, "bytes": count}


def _readable(report: dict[str, Any]) -> str:
    if "step" not in report:
        return report["checksums"]
    conditions = [f"{each['test']}  {each['line']}".strip() for each in report["conditions"]]
    overview = [
        ("step", f"{report['step']}, {report['backend']} back end, {size(report['bytes'])}"),
        *([("in parts", report["in_parts"])] if report["in_parts"] else []),
        ("serves", f"{name_ranks(report['ranks'])} of {report['world_size']}"),
        *(("condition", each) for each in conditions or ["none"]),
        *([("memory", memory_report.summary(report["memory"]))] if report["memory"] else []),
        ("toolchain", ", ".join(f"{name} {value}" for name, value in report["toolchain"].items())),
        *(("differs here", each) for each in report["differs_from_here"]),
        ("checksums", report["checksums"]),
    ]
    if report["in_parts"]:
        return f"{report['file']}\n{table(overview, '  ')}"
    inputs = [(each["path"], each["tensor"], "written" * each["written"]) for each in report["inputs"]]
    if len(inputs) > _MOST_INPUTS:
        inputs[_MOST_INPUTS:] = [(f"and {len(inputs) - _MOST_INPUTS} more, which --json lists", "", "")]
    counts = collections.Counter(
        (each["op"], each["group"], f"{each['dtype']}{each['shape']}".replace("'", ""), each["bytes"])
        for each in report["collectives"]
    )
    collectives = [(f"{n} x", *kind[:3], "varies" if kind[3] is None else size(kind[3])) for kind, n in counts.items()]
    parts = [
        report["file"],
        table(overview, "  "),
        report["memory"] and memory_report.details(report["memory"], "  "),
        f"  inputs ({len(report['inputs'])})",
        table(inputs, "    "),
        f"  collectives ({len(report['collectives'])})",
        table(collectives, "    "),
        report.get("graph", ""),
    ]
    return "\n".join(filter(None, parts))


def _compare(first: Path, second: Path, as_json: bool) -> int:
    """Each program at `first` against the nearest at `second`."""
    sides = [{path: _fields(path) for path in _artifacts_at(each)} for each in (first, second)]
    for folder, side in zip((first, second), sides):
        if not side:
            raise Error(f"{folder} holds no artifact to compare.")
    pairs: list[tuple[Path, Path, list[Difference]]] = []
    for path, fields in sides[0].items():
        options = [(path, other, differences(fields, theirs)) for other, theirs in sides[1].items()]
        pairs.append(min(options, key=lambda pair: len(pair[2])))
    if as_json:
        listed = [{"file": str(a), "against": str(b), "differences": list(map(vars, found))} for a, b, found in pairs]
        print(json.dumps({"comparisons": listed}, indent=1))
    else:
        for path, other, found in pairs:
            print(f"{path} -> {other}", *(list(map(str, found)) or ["no difference"]), sep="\n  ")
    return 0


def _fields(path: Path) -> dict[str, str]:
    with reading(path) as reader:
        program = reader.artifact().program
        graph = next(each["sha256"][:12] for each in reader.listing if each["name"] == GRAPH)
    return {
        **with_sizes(program.facts | program.guards.read_facts, program.guards.pins),
        **dict.fromkeys(program.guards.varying, "an input"),
        **program.guards.pins,
        **program.toolchain,
        "ranks": program.summary(),
        "collectives": str(len(program.collectives)),
        "graph": f"hash {graph}",
    }
