"""`onerank prune`: deletes from a cache folder, and touches no file that onerank did not write."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

from onerank import settings
from onerank.artifact.cache import LOCK_SUFFIX, PARTIAL_SUFFIX, SUFFIX, Cache, has_our_name, last_use, reading
from onerank.cli.tables import size
from onerank.errors import ArtifactError, Error, NewerFormatError

_DAY = 24 * 3600


def main(options: argparse.Namespace) -> int:
    folder = options.path or settings.cache_dir()
    if not folder.is_dir():
        raise Error(f"{folder} is not a folder. Name a cache folder.")
    count = freed = 0
    for path, reason in list(_surplus(Cache(folder), options)):
        try:
            length = path.stat().st_size
            if not options.dry_run:
                path.unlink()
        except OSError as error:
            raise Error(f"{path} cannot be deleted ({error.strerror}). Check the folder's permissions.") from None
        count, freed = count + 1, freed + length
        print(f"{path.name}: {reason}")
    print(f"{'Would delete' if options.dry_run else 'Deleted'} {count} file{'s' * (count != 1)}, {size(freed)}.")
    return 0


def _surplus(cache: Cache, options: argparse.Namespace) -> Iterator[tuple[Path, str]]:
    kept = 0
    for path in filter(_is_ours, cache.newest()):
        idle_days = (time.time() - last_use(path)) / _DAY
        if options.all:
            yield path, "asked for"
        elif _is_damaged(path):
            yield path, "damaged"
        elif options.older_than is not None and idle_days >= options.older_than:
            yield path, f"not used for {idle_days:.0f} days"
        elif options.max_size is not None and (kept := kept + path.stat().st_size) > options.max_size * 10**6:
            yield path, "beyond the size limit"
    for suffix in (PARTIAL_SUFFIX, LOCK_SUFFIX):
        for path in filter(_is_ours, cache.folder.glob(f"*{SUFFIX}*{suffix}")):
            if time.time() - last_use(path) > _DAY:  # a younger one may belong to a running job
                yield path, "left by an interrupted job"


def _is_ours(path: Path) -> bool:
    return has_our_name(path) and path.is_file() and not path.is_symlink()


def _is_damaged(path: Path) -> bool:
    try:
        with reading(path) as reader:
            reader.artifact()
    except ArtifactError as error:
        return not isinstance(error, NewerFormatError) and not isinstance(error.__cause__, OSError)
    return False
