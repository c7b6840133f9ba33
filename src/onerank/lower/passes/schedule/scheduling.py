"""The scheduler's steps, in order.

The collectives of a group keep their order, so ranks whose programs differ still send the same messages. A start passes
another group's collective only by a rule that the sequence of collectives decides, and only to come sooner.
"""

import dataclasses

from onerank.graph.failures import failing_alone
from onerank.graph.ir import Graph
from onerank.lower.passes.regions import statements_of
from onerank.lower.passes.schedule.cover import Cover
from onerank.lower.passes.schedule.gathers import start_long_gathers_sooner, with_gathers_a_block_ahead
from onerank.lower.passes.schedule.tasks import LiveBytes, Task, link


def schedule_communication(graph: Graph) -> Graph:
    if not any(op.collective for op in graph.ops):
        return graph
    tasks = list(map(Task, statements_of(graph)))
    link(tasks, failing_alone(graph))
    tasks = with_gathers_a_block_ahead(tasks)
    memory = LiveBytes(tasks, graph)
    start_long_gathers_sooner(tasks, memory)
    return dataclasses.replace(graph, ops=Cover(tasks, memory).run())
