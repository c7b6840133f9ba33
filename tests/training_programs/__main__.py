"""Runs drawn training programs against eager, and prints each failure shrunk."""

import argparse
import collections
import ctypes.util
import os
import sys
from pathlib import Path


def parse():
    parser = argparse.ArgumentParser(prog="python tests/training_programs", description=__doc__)
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=100)
    parser.add_argument("--backend", choices=["eager", "inductor"], default="eager")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda also works under tests/cuda/run")
    parser.add_argument("--mode", help="such as reduce-overhead")
    parser.add_argument("--ranks", type=int, default=1, help="above 1, wrappers are drawn too")
    parser.add_argument("--deep", action="store_true", help="only deep models, in which one block may differ")
    parser.add_argument("--subclass", action="store_true", help="only programs that have a tensor subclass")
    parser.add_argument("--verify", action="store_true", help="run under ONERANK_VERIFY, which must raise no alarm")
    parser.add_argument("--features", action="append", metavar="'A; B'", help="run this program, and draw none")
    parser.add_argument("--source", action="store_true", help="only print the programs")
    parser.add_argument("--no-shrink", action="store_true")
    parser.add_argument("--timeout", type=float, default=300, help="seconds after which a program counts as hung")
    return parser.parse_args()


def check_allocations():
    """Have glibc abort on a corrupt heap, and fill new and freed memory, in the processes that start from here."""
    os.environ.update(MALLOC_CHECK_="3", MALLOC_PERTURB_="165")
    if library := ctypes.util.find_library("c_malloc_debug"):  # since glibc 2.34, the checks are in there
        os.environ["LD_PRELOAD"] = f"{library} {os.environ.get('LD_PRELOAD', '')}".strip()


def main():
    from training_programs.judging import Settings
    from training_programs.program import Program
    from training_programs.workers import Workers, report

    options, counts = parse(), collections.Counter()
    seeds = range(options.first, options.first + options.count)
    programs = {
        f"seed {seed}": Program.drawn(seed, options.ranks, options.deep, options.subclass)
        for seed in seeds
        if not options.features
    }
    programs |= {repr(text): Program.named(text) for text in options.features or ()}
    if options.source:
        return print(*(f"# {label}: {each}\n{each.source()}" for label, each in programs.items()), sep="\n\n")
    check_allocations()
    has_failed = False
    settings = Settings(options.backend, options.verify, options.device, options.mode)
    with Workers(options.ranks, settings, options.timeout) as workers:
        for label, program in programs.items():
            verdict = workers.verdict(program)
            counts[verdict.kind] += 1
            print(f"{label}: {verdict.kind}, at {workers.seconds:.0f} CPU seconds", file=sys.stderr)
            if verdict.is_failure:
                has_failed = True
                failure = (program, verdict) if options.no_shrink else workers.shrunk(program, verdict)
                print(report(label, *failure, with_source=not options.no_shrink), flush=True)
    summary = ", ".join(f"{count} {kind}" for kind, count in counts.most_common())
    print(f"{len(programs)} programs in {workers.seconds:.0f} CPU seconds: {summary}")
    return int(has_failed)


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parent.parent)
    sys.exit(main())
