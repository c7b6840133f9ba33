"""Runs one program in this process, plainly and compiled, and gives the verdict."""

import contextlib
import dataclasses
import importlib.util
import io
import itertools
import os
import random
import re
import sys
import traceback
import warnings
import zlib
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from support import logged

import onerank
from onerank.runtime import resolver
from training_programs.comparison import Record, difference


@dataclasses.dataclass(frozen=True)
class Settings:
    backend: str = "eager"
    verify: bool = False
    device: str = "cpu"  # "cuda" needs a GPU for each rank, or the stand-in
    mode: str | None = None


@dataclasses.dataclass(frozen=True)
class Verdict:
    kind: str
    detail: str = ""
    seconds: float = 0  # of CPU time

    @property
    def is_failure(self):
        return self.kind not in ("whole", "in parts")


def judge(program, settings, folder):
    """The `folder` is empty, and shared by the ranks. A budget rises to the least that each of its calls can meet."""
    budget = 2 if "the least memory budget" in program.names else None
    for attempt in itertools.count():
        verdict = _judge(program, settings, Path(folder, str(attempt)), budget)
        if not (least := re.search(r"can meet is .*?(\d+) bytes", verdict.detail)) or int(least[1]) <= budget:
            return verdict
        budget = int(least[1])


def _judge(program, settings, folder, budget):
    source, steps = program.source(), []
    path = Path(folder, str(dist.get_rank() if dist.is_initialized() else 0), f"drawn_{zlib.crc32(source.encode())}.py")
    path.parent.mkdir(parents=True)
    path.write_text(source)
    os.environ.update(ONERANK_CACHE_DIR=str(Path(folder, "cache")), ONERANK_VERIFY=str(5 * settings.verify))

    def compile(fn):
        options = {"backend": settings.backend, "mode": settings.mode, "memory_budget": budget}
        steps.append(onerank.compile(fn, fullgraph=program.is_whole, **options))
        return steps[-1]

    try:
        wanted = _records(path, lambda fn: fn)
    except Exception as error:
        return Verdict("invalid in eager", _explained(error))
    verdicts = []
    for is_restart in (False, True)[: 1 + ("a restart" in program.names)]:
        steps.clear()
        resolver._shared.clear()  # or equal blocks would find the last run's programs in memory
        try:
            with logged() as lines:
                got = _records(path, compile)
        except Exception as error:
            kind = "refused" if isinstance(error, onerank.Error) else "error"
            return Verdict("alarm" if "ONERANK_VERIFY" in str(error) else kind, _explained(error))
        tolerance = _tolerance(program.tags, settings.backend)
        verdicts.append(_compared(got, wanted, tolerance) or _by_counts(steps, lines, is_restart))
    return max(verdicts, key=lambda each: each.is_failure)


def _records(path, compile):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    records = []
    try:
        with contextlib.redirect_stdout(io.StringIO()) as output, warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", ResourceWarning)
            spec.loader.exec_module(module)
            for values in module.main(compile):
                messages = [str(each.message) for each in warned if "unclosed" not in str(each.message)]
                draws = hash(random.getstate()), np.random.get_state()[2]
                records.append(Record(values | {"output": output.getvalue(), "warnings": messages, "draws": draws}))
    finally:
        del sys.modules[path.stem]
    return records


def _tolerance(tags, backend):
    if "half" in tags:
        return 0.25 if backend == "inductor" else 0.05
    return 1e-3 if "rounds" in tags else 1e-6


def _compared(got, wanted, tolerance):
    for call, pair in enumerate(zip(got, wanted, strict=True)):
        if found := difference(*pair, tolerance):
            return Verdict("wrong", f"after call {call}, {found}")
    return None


def _by_counts(steps, lines, is_restart):
    stats = [each.stats for each in steps]
    compiled, in_parts = sum(each.compiled for each in stats), sum(each.in_parts for each in stats)
    if is_restart and compiled:
        return Verdict("compiled after a restart", "\n".join(lines))
    if in_parts:
        return Verdict("in parts", "\n".join(lines))
    return Verdict("whole" if compiled or any(each.loaded for each in stats) else "never compiled")


def _explained(error):
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if "drawn_" in each.filename]
    return "".join(traceback.format_list([*own[-1:], *frames[-3:]])) + f"{type(error).__name__}: {error}"[:1500]
