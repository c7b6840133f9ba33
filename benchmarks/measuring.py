"""What the measured jobs share. Each prints its figures as one line of JSON, on rank 0."""

import argparse
import datetime
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

Figures = dict[str, float]


def seconds(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def median_seconds(call: Callable[[], Any], repeats: int) -> float:
    return statistics.median(seconds(call) for _ in range(repeats))


def alternating(calls: dict[str, Callable[[], Any]], rounds: int) -> Figures:
    """The median seconds of each, taking turns after a first round that does not count."""
    times = [[seconds(call) for call in calls.values()] for _ in range(rounds + 1)]
    return {f"{name}_s": statistics.median(column) for name, column in zip(calls, zip(*times[1:]))}


def over_ranks(value: float, op: Any) -> float:
    dist.all_reduce(total := torch.tensor(value, dtype=torch.float64), op)
    return total.item()


def run(parser: argparse.ArgumentParser, *jobs: Callable[[argparse.Namespace], Figures]) -> None:
    by_name = {job.__name__: job for job in jobs}
    parser.add_argument("job", choices=by_name)
    options = parser.parse_args()
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=10))
    torch.manual_seed(0)
    figures = by_name[options.job](options)
    if dist.get_rank() == 0:
        print(json.dumps(figures))
    dist.destroy_process_group()
