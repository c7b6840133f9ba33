"""Starts the gathers of FSDP2's blocks early."""

from onerank.graph.ir import Phase
from onerank.lower import costs
from onerank.lower.passes.fusible import is_light
from onerank.lower.passes.schedule.tasks import LiveBytes, Task


def with_gathers_a_block_ahead(tasks: list[Task]) -> list[Task]:
    """A gather starts where the one before it was traced. Capture has done so for the backward pass."""
    done: list[Task] = []
    earliest = 0
    for each in tasks:
        done.append(each)
        if each.gathers_block or each.prepares_a_gather:
            start = earliest if each.op.origin.phase == Phase.FORWARD else len(done) - 1
            for at in range(start, len(done) - 1):
                other = done[at].collective
                # What prepares a gather is awaited at once, and a peer may not have started it so early.
                is_fixed = each.prepares_a_gather or (other and other.is_point_to_point)
                if other and each.collective and (other.group == each.collective.group or is_fixed):
                    start = at + 1
            done[start:] = _with_last_first(done[start:])
        if each.is_of_block and not each.prepares_a_gather:
            earliest = len(done)
    return done


def _with_last_first(tasks: list[Task]) -> list[Task]:
    """It takes along the casts and padding that it needs, and stops at anything else that it must follow."""
    moved, passed = [tasks.pop()], list[Task]()
    needed = set(moved[0].before)
    while tasks and (tasks[-1] not in needed or _is_cheap(tasks[-1])):
        (moved if tasks[-1] in needed else passed).append(each := tasks.pop())
        needed |= each.before if each in needed else set()
    return [*tasks, *reversed(moved), *reversed(passed)]


def _is_cheap(task: Task) -> bool:
    return all(
        op.traits and not op.is_opaque and not op.is_barrier and (op.traits.family == "copy_" or is_light(op))
        for op in task.ops
    )


def start_long_gathers_sooner(tasks: list[Task], memory: LiveBytes) -> None:
    """Right after the collective before it, if one block does not cover it and the step's peak does not rise."""
    after_last = 0
    for at, each in enumerate(tasks):
        if each.gathers_block:
            passed, size = tasks[after_last:at], costs.typical_bytes(*each.op.values)
            if not _is_covered(tasks, at) and size <= memory.room(passed):
                tasks[after_last : at + 1] = _with_last_first(tasks[after_last : at + 1])
                memory.live.update((other, memory.live[other] + size) for other in passed)
        if each.collective or each.op.runs_a_custom_op:  # which may communicate, and ranks may choose otherwise here
            after_last = tasks.index(each, after_last) + 1


def _is_covered(tasks: list[Task], start: int) -> bool:
    collective, left = tasks[start], tasks[start].seconds_in_flight
    for at in range(start + 1, len(tasks)):
        if left <= 0 or not collective.writes.isdisjoint(tasks[at].reads):
            return left <= 0
        left -= tasks[at].seconds
    return True
