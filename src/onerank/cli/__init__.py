"""The `onerank` command. Each subcommand imports its module only when it runs."""

import argparse
import contextlib
import importlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from onerank import __version__, settings
from onerank._torch import explaining_moved_names
from onerank.errors import Error
from onerank.program.gpus import GPUS, gpu_named


def _at_least(low: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.isdecimal() or int(text) < low:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {low} or more")
        return int(text)

    return count


def _path(text: str) -> Path:
    """A shell leaves the `~` of `--cache-dir=~/c` as it is."""
    try:
        return settings.as_path(text, "it")
    except Error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="onerank", description="Compile a step once and run it on every rank.")
    parser.add_argument("--version", action="version", version=f"onerank {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    in_cache = "default: ONERANK_CACHE_DIR, or else the user's cache folder"

    demo = commands.add_parser("demo", help="train a small tensor-parallel transformer on 4 local ranks")
    demo.add_argument("--backend", choices=["inductor", "eager"], default="inductor")
    demo.add_argument("--steps", type=_at_least(2), default=40)
    demo.add_argument("--cache-dir", type=_path, help="default: a temporary folder, so that every run compiles")

    precompile = commands.add_parser("precompile", help="compile a torchrun script's steps with no cluster")
    precompile.add_argument("--world-size", type=_at_least(1), required=True, metavar="N")
    precompile.add_argument("--gpu", metavar="NAME", help=f"compile for this GPU with none at hand: {', '.join(GPUS)}")
    precompile.add_argument("--nproc-per-node", type=_at_least(1), metavar="N", help="sets LOCAL_RANK (default: 8)")
    precompile.add_argument("--cache-dir", type=_path, metavar="DIR", help=in_cache)
    precompile.add_argument("--calls", type=_at_least(1), metavar="K", help="stop at the K-th call of a compiled step")
    precompile.add_argument(
        "--max-programs", type=_at_least(1), default=64, metavar="N", help="stop past so many (default: 64)"
    )
    precompile.add_argument(
        "--max-paths",
        type=_at_least(1),
        default=16,
        metavar="N",
        help="through a step's branches on data (default: 16)",
    )
    precompile.add_argument("--isa", help="avx512, avx2, neon or generic (default: the best here; avx2 with --gpu)")
    precompile.add_argument(
        "--probe", type=_at_least(0), action="append", default=[], metavar="RANK", help="run it too"
    )
    precompile.add_argument("--json", action="store_true", help="print JSON, and the script's own output to stderr")
    precompile.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="MODULE [ARG...], in place of a script")
    precompile.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARG...]")

    inspect = commands.add_parser("inspect", help="describe an artifact or a cache, running none of its code")
    inspect.add_argument("path", type=_path, nargs="?", metavar="PATH", help=in_cache)
    inspect.add_argument("--against", type=_path, metavar="PATH", help="show how another artifact differs")
    inspect.add_argument("--graph", action="store_true", help="also print each graph as Python")
    inspect.add_argument("--gpu", metavar="NAME", help="say whether each program fits this GPU, such as h100")
    inspect.add_argument("--plot", type=_path, metavar="FILE", help="draw memory over a call, as .png, .svg or .pdf")
    inspect.add_argument("--json", action="store_true", help="print JSON")

    prune = commands.add_parser("prune", help="delete damaged, old or surplus artifacts")
    prune.add_argument("path", type=_path, nargs="?", metavar="DIR", help=in_cache)
    prune.add_argument("--older-than", type=_at_least(0), metavar="DAYS", help="those not used for this long")
    prune.add_argument("--max-size", type=_at_least(0), metavar="MB", help="the least recently used, beyond this size")
    prune.add_argument("--all", action="store_true", help="every artifact")
    prune.add_argument("--dry-run", action="store_true", help="only list them")
    return parser


def _stand_in(options: argparse.Namespace) -> contextlib.AbstractContextManager[None]:
    """It comes before the command's module, which imports torch."""
    if options.command != "precompile" or options.gpu is None:
        return contextlib.nullcontext()
    from onerank.stand_in import library

    gpu_named(options.gpu)
    return library.loaded()


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        with explaining_moved_names(), _stand_in(options):
            return importlib.import_module(f"onerank.cli.{options.command}").main(options)
    except Error as error:
        print(f"onerank {options.command}: {error}", file=sys.stderr)
        return 1
    except OSError as error:
        print(f"onerank {options.command}: {error.filename}: {error.strerror}. Check the path.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
