"""The cache folder: one file for each program, named by its key."""

import contextlib
import errno
import os
import re
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path

from onerank.artifact.codec import program_id
from onerank.artifact.format import Reader, version_of
from onerank.errors import ArtifactError
from onerank.program.program import Program
from onerank.report import log

SUFFIX = ".onerank"
PARTIAL_SUFFIX = ".partial"
LOCK_SUFFIX = ".lock"


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Reader]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a FIFO would wait for ever
            raise OSError(errno.EINVAL, "it is not a regular file")
        with path.open("rb") as file:
            yield Reader(file, str(path))
    except OSError as error:
        raise ArtifactError(f"{path} cannot be read ({error.strerror}). Check the path and its permissions.") from error


def format_version(path: Path) -> int | None:
    """None unless the file begins as an artifact does."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return version_of(file)
    return None


def last_use(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:  # another process has pruned it
        return 0.0


def has_our_name(path: Path) -> bool:
    """That of an artifact, or of a partial copy or a lock of one."""
    return (
        re.fullmatch(r"\w+-[0-9a-f]{20}-[0-9a-f]{12}\.onerank(\.[0-9a-f]{32}\.partial|\.lock)?", path.name) is not None
    )


def _slug(step: str) -> str:
    return step if step == "*" else re.sub(r"\W", "", step, flags=re.ASCII)[:60] or "step"


def file_name(program: Program) -> str:
    return f"{_slug(program.name)}-{program.key}-{program_id(program)}{SUFFIX}"


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def paths(self, step: str = "*", key: str = "*") -> list[Path]:
        try:
            return sorted(self.folder.glob(f"{_slug(step)}-{key}-*{SUFFIX}"))
        except OSError:
            return []

    def paths_in_format(self, step: str, version: int) -> list[Path]:
        return [path for path in self.paths(step) if format_version(path) == version]

    def newest(self, step: str = "*") -> list[Path]:
        """The most recently used first."""
        return sorted(self.paths(step), key=last_use, reverse=True)

    @staticmethod
    def programs(paths: list[Path], problems: list[ArtifactError]) -> dict[Path, Program]:
        """The programs whose manifests can be read. What is wrong with the others is added to `problems`."""
        found = {}
        for path in paths:
            try:
                with reading(path) as reader:
                    found[path] = reader.program
            except ArtifactError as error:
                problems.append(error)
        return found

    def save(self, name: str, data: bytes) -> None:
        """Write an artifact whole or not at all. A job can run without its cache, so failure is only a warning."""
        partial = self.folder / f"{name}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
        try:
            self._create()
            with partial.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.folder / name)
        except OSError as error:
            with contextlib.suppress(OSError):
                partial.unlink()
            log.warning(
                "The cache folder %s cannot be written (%s), so the next start will compile again. "
                "Make room there, or set ONERANK_CACHE_DIR to another folder.",
                *(self.folder, error.strerror),
            )

    def note_use(self, path: Path) -> None:
        """Pruning goes by the time of last use."""
        with contextlib.suppress(OSError):
            os.utime(path)

    @contextlib.contextmanager
    def turn(self, name: str, patience: float) -> Iterator[None]:
        """Let one process of this host go first. The others go ahead anyway once their patience ends."""
        import filelock

        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):  # a time-out is an OSError too
                self._create()
                stack.enter_context(filelock.FileLock(self.folder / f"{name}{LOCK_SUFFIX}", timeout=patience))
            yield
            with contextlib.suppress(OSError):
                (self.folder / f"{name}{LOCK_SUFFIX}").unlink()

    def _create(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # artifacts hold native code
