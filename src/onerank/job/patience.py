"""A group's timeout is extended for the sake of compiles, in a way that leaves the script's own to be read."""

import datetime
import math

import torch.distributed as dist

from onerank._torch import meshes

SHORTEST_SILENCE = 3.0  # seconds; a heartbeat comes once a second
LONGEST_COMPILE = 3600.0  # that peers wait for

# Its odd milliseconds mark a timeout as extended, also in a group that has inherited it.
_EXTENSION = datetime.timedelta(seconds=LONGEST_COMPILE, milliseconds=777)


def is_extended(timeout: datetime.timedelta) -> bool:
    return timeout.microseconds == _EXTENSION.microseconds and timeout > _EXTENSION


def extended(timeout: datetime.timedelta) -> datetime.timedelta:
    return datetime.timedelta(seconds=math.ceil(own_seconds(timeout))) + _EXTENSION


def own_seconds(timeout: datetime.timedelta) -> float:
    """What the script asked for."""
    return (timeout - _EXTENSION if is_extended(timeout) else timeout).total_seconds()


def own_timeout(group: dist.ProcessGroup) -> float:
    return own_seconds(meshes.timeout_of(group))
