"""Runs the user's script as one rank of a job that does not exist, as far as its compiled steps."""

import collections
import contextlib
import dataclasses
import math
import os
import runpy
import sys
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from onerank._torch import eager_kernels, fsdp, meshes
from onerank._torch.overrides import Overrides
from onerank.cli.dry_run import DryResolver
from onerank.cli.fake_job import FakeJob, Messages
from onerank.cli.rank_tracking import RankTracker
from onerank.errors import Error
from onerank.program.gpus import Gpu
from onerank.program.program import Program
from onerank.runtime.resolver import Resolution
from onerank.signature.code import called_by_user, user_line
from onerank.stand_in import eager, library, weights
from onerank.step import Step

_MOST_REPEATS = 16
_MADE_UP_VALUES = (
    f"\nWith --gpu, an op on a GPU tensor of over {eager.MOST_ELEMENTS:,} elements gives zeros. If the script needs "
    "its values, compute them on the host, or leave out --gpu and run on a machine that has one."
)


@dataclasses.dataclass(frozen=True)
class Script:
    target: str
    arguments: list[str]
    is_module: bool
    world_size: int
    ranks_per_node: int
    calls: int | None
    most_paths: int
    gpu: Gpu | None = None  # that the stand-in takes the place of
    gpus: int = 0  # on this machine, if the script uses one
    messages: Messages = dataclasses.field(default_factory=dict)  # of the ranks that were run before


@dataclasses.dataclass
class Outcome:
    """What one rank's run came to."""

    programs: dict[Path, Program] = dataclasses.field(default_factory=dict)
    compiled: set[Path] = dataclasses.field(default_factory=set)
    reads_position: bool = False  # outside its steps, so that what it stores may differ by rank
    sides: list[int] = dataclasses.field(default_factory=list)  # a rank for each way that its tests of the rank go
    lines: list[list[int]] = dataclasses.field(default_factory=list)  # the ranks beside it along each mesh axis
    gpus: int = 0
    messages: Messages = dataclasses.field(default_factory=dict)
    error: str = ""


class RankProbe:
    def __init__(self, script: Script, rank: int, pipe: Connection) -> None:
        self._script, self._rank, self._pipe = script, rank, pipe
        self._outcome, self._calls = Outcome(), 0
        self._tracker = RankTracker(script.world_size, rank)
        self._in_step, self.most_paths = False, script.most_paths
        self._repeats: collections.Counter[DryResolver] = collections.Counter()

    def run(self) -> NoReturn:
        script, per_node = self._script, self._script.ranks_per_node
        os.environ.update(_torchrun_environment(self._rank, script.world_size, per_node))
        if script.gpus:  # which may be fewer than the job's hosts have
            os.environ["LOCAL_RANK"] = str(self._rank % per_node % script.gpus)
        sys.argv = [script.target, *script.arguments]
        sys.path.insert(0, os.getcwd() if script.is_module else str(Path(script.target).resolve().parent))
        Step.resolver_class, DryResolver.listener = DryResolver, self
        try:
            with Overrides() as overrides:
                self._install(overrides)
                if script.is_module:
                    runpy.run_module(script.target, run_name="__main__", alter_sys=True)
                else:
                    _run_as_main(script.target)
        except SystemExit as exit_:
            self._stop(f"The script exited with {exit_.code!r}." if exit_.code else "")
        except Error as error:
            self._stop(str(error))
        except Exception as error:
            traceback.print_exc()
            self._stop(f"The script raised {type(error).__name__}: {error}{_MADE_UP_VALUES if script.gpu else ''}")
        self._stop()

    @contextlib.contextmanager
    def onerank_at_work(self) -> Iterator[None]:
        before, self._in_step = self._in_step, True
        try:
            yield
        finally:
            self._in_step = before

    def needs(self, path: Path, resolution: Resolution, is_new: bool) -> None:
        self._outcome.programs[path] = resolution.binding.program
        self._outcome.compiled.update([path] * is_new)
        topology = resolution.fit.signature.topology
        for axis in topology.axes.values():
            self._tracker.note_axis(topology.meshes[axis.root], (axis.sizes, axis.strides))

    def called(self, resolver: DryResolver, is_repeat: bool) -> None:
        """Told of each call of a compiled step, before any made-up result is returned."""
        if not self._calls:  # no sooner, since the hook slows a trace
            sys.addaudithook(self._on_audit)
        self._calls += 1
        self._repeats[resolver] += is_repeat
        # A module may be called many times within one pass, before another has its turn.
        is_done = is_repeat and (
            not resolver.is_forward
            or self._repeats[resolver] > _MOST_REPEATS
            or (self._repeats[resolver] > 1 and all(each.has_been_called for each in DryResolver.all))
        )
        if self._calls == self._script.calls or (self._script.calls is None and is_done):
            self._stop()

    def _stop(self, error: str = "") -> NoReturn:
        """At once: no `finally` block or exit handler of the script's may save anything."""
        tracker = self._tracker
        self._outcome.gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        self._pipe.send(
            dataclasses.replace(
                self._outcome, error=error, reads_position=tracker.was_read, sides=tracker.sides(), lines=tracker.lines
            )
        )
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(0)

    def _before_write(self, path: Any) -> None:
        if self._calls and not self._in_step:
            print(f"Stopped at {user_line()}, before the script could save made-up results to {path}.", file=sys.stderr)
            self._stop()

    def _on_audit(self, event: str, details: tuple[Any, ...]) -> None:
        if event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR) and not details[2] & os.O_APPEND:
            name = str(details[0])
            if not isinstance(details[0], int) and "__pycache__" not in name and not name.startswith("/dev/"):
                self._before_write(name)

    def _install(self, overrides: Overrides) -> None:
        def save(value: Any, file: Any, *args: Any, **kwargs: Any) -> None:
            if isinstance(file, str | os.PathLike):
                self._before_write(file)
            stock_save(value, file, *args, **kwargs)

        FakeJob(self._rank, self._script.world_size, self._script.messages, self._outcome.messages).install(overrides)
        stock_save = overrides.function(torch, "save", save)
        meshes.skip_gradient_reductions(overrides)
        fsdp.chunk_lazily(overrides)
        self._track_position(overrides)
        if gpu := self._script.gpu:
            library.describe(gpu, self._script.ranks_per_node)
            eager_kernels.count_devices_by_runtime(overrides)
            eager_kernels.profile_only_the_host(overrides)
            overrides.enter_context(eager.computing(must_be_exact=lambda: self._in_step))
            weights.leave_unwritten(overrides, must_be_exact=lambda: self._in_step)

    def _track_position(self, overrides: Overrides) -> None:
        tracker = self._tracker

        def track(owner: Any, name: str, values: Any, everywhere: bool = False) -> None:
            def tracked(*args: Any, **kwargs: Any) -> Any:
                value = original(*args, **kwargs)
                by_user = not self._in_step and called_by_user("os", "collections.abc")
                return values(value, *args, **kwargs) if by_user else value

            original = (overrides.function if everywhere else overrides.method)(owner, name, tracked)

        def environment(value: str, _: Any, name: str) -> str:
            tracker.was_read |= name.endswith("RANK")
            return value

        track(dist, "get_rank", tracker.group_rank, everywhere=True)
        track(dist, "get_node_local_rank", tracker.untracked, everywhere=True)
        track(dist, "get_process_group_ranks", tracker.untracked, everywhere=True)
        track(dist.ProcessGroup, "rank", tracker.group_rank)
        track(DeviceMesh, "get_rank", lambda value, _: tracker.group_rank(value))
        track(DeviceMesh, "get_local_rank", tracker.local_rank)
        track(DeviceMesh, "get_coordinate", tracker.coordinate)
        track(type(os.environ), "__getitem__", environment)


def _run_as_main(path: str) -> None:
    """Unlike `runpy.run_path`, this keeps the script as `__main__` for as long as the process lives."""
    module = sys.modules["__main__"] = type(sys)("__main__")
    module.__file__ = path
    exec(compile(Path(path).read_bytes(), os.path.abspath(path), "exec", dont_inherit=True), vars(module))


def _torchrun_environment(rank: int, world_size: int, per_node: int) -> dict[str, str]:
    numbers = {
        "RANK": rank,
        "ROLE_RANK": rank,
        "LOCAL_RANK": rank % per_node,
        "GROUP_RANK": rank // per_node,
        "WORLD_SIZE": world_size,
        "ROLE_WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": per_node,
        "GROUP_WORLD_SIZE": math.ceil(world_size / per_node),
        "MASTER_PORT": 0,
        "TORCHELASTIC_RESTART_COUNT": 0,
    }
    names = {"MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_RUN_ID": "none"}
    return {**{name: str(number) for name, number in numbers.items()}, **names}
