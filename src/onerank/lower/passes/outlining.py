"""Puts a call in the place of each run of ops that several blocks have. No op changes its place."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence

from onerank.graph.ir import Block, Call, Formula, Function, Graph, Op, Origin, Role, Symbol, Value, as_output, needs
from onerank.graph.pattern import Pattern, Site
from onerank.graph.renamer import Renamer
from onerank.lower.passes.regions import statements_of
from onerank.ops.basic import CHECK, TAKE
from onerank.program.program import MAIN, WITHIN_BLOCK

_FEWEST_STATEMENTS = 3  # that are worth a call


@dataclasses.dataclass
class _OpRun:
    block: Block | None  # None for ops that stay where they are
    ops: list[Op]
    statements: int = 1


class _Instance:
    """A run that may become a call."""

    def __init__(self, ops: list[Op], block: Block, shared: frozenset[Symbol], used_later: set[Hashable]) -> None:
        self.ops, self.pattern = ops, Pattern(ops, shared)
        self.outputs = {at: each for at, each in enumerate(self.pattern.made) if each in used_later}
        levels = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*(op.origin.ranges for op in ops)))
        ranges = tuple(names[0] for names in levels)  # those around all of its ops
        self.origin = Origin("", block.path, ops[-1].origin.phase, ranges, block)
        self.origins = [self._relative(op.origin) for op in ops]

    def _relative(self, origin: Origin) -> Origin:
        """A region may begin with the last ops of the block before."""
        module, path = origin.module if origin.block is self.origin.block else self.origin.module, self.origin.module
        module = WITHIN_BLOCK + module.removeprefix(path) if f"{module}.".startswith(f"{path}.") else module
        return Origin(origin.line, module, origin.phase, origin.ranges[len(self.origin.ranges) :])

    def key(self) -> Hashable:
        return tuple(self.pattern.tokens), tuple(self.outputs), tuple(self.origins)

    def function(self, name: str, varying: Sequence[Site]) -> Function:
        """It takes the numbers at `varying` last."""
        renamed = self.pattern.renamed
        formulas = {old: Formula.of(new) for old, new in renamed.items()}
        renamer = Renamer(symbols=formulas, new_symbol=renamed.__getitem__)
        inputs = {f"a{at}": renamer.result(each) for at, each in enumerate(self.pattern.tensors)}
        ops = list(map(renamer.copy, self.ops))
        symbols = [renamed[each] for each in self.pattern.symbols]
        for op, origin in zip(ops, self.origins):
            op.origin = origin
        for number, site in enumerate(varying):
            op = ops[site.op]
            symbols.append(Symbol(f"number{number}", float if op.region else type(self.pattern.numbers[site])))
            if isinstance(site.argument, str):
                op.kwargs[site.argument] = Formula.of(symbols[-1])
            else:
                op.args = (*op.args[: site.argument], Formula.of(symbols[-1]), *op.args[site.argument + 1 :])
        groups = sorted({op.collective.group for op in ops if op.collective})
        outputs = [renamer.operand(as_output(each)) for each in self.outputs.values()]
        return Function(Graph(inputs, symbols, groups, {}, ops, outputs, name), Role.BLOCK)

    def call(self, function: Function, varying: Sequence[Site]) -> Op:
        found = self.pattern
        args = *found.tensors, *map(Formula.of, found.symbols), *(found.numbers[each] for each in varying)
        written = tuple(found.tensors[at] for at in function.definition.writes)
        return Op(Call(function), args, {}, list(self.outputs.values()), True, written, origin=self.origin)


def outline_blocks(graph: Graph) -> Graph:
    runs, shared = list(_runs(statements_of(graph))), frozenset(graph.symbols)
    alike: dict[Hashable, list[_Instance]] = collections.defaultdict(list)
    used_later: set[Hashable] = set().union(*map(needs, graph.outputs), *(each.symbols for each in graph.outputs))
    for run in reversed(runs):
        if run.block and run.statements >= _FEWEST_STATEMENTS:
            instance = _Instance(run.ops, run.block, shared, used_later)
            alike[instance.key()].insert(0, instance)
        used_later.update(*(op.reads for op in run.ops))
    calls: dict[Op, Op] = {}  # by the first op of each run
    for number, instances in enumerate(each for each in reversed(alike.values()) if len(each) > 1):
        numbers = [each.pattern.numbers for each in instances]
        varying = [site for site in numbers[0] if len({repr(each[site]) for each in numbers}) > 1]
        function = instances[0].function(f"{'' if graph.name == MAIN else f'{graph.name}_'}block{number}", varying)
        calls.update({each.ops[0]: each.call(function, varying) for each in instances})
    ops = [op for run in runs for op in ([calls[run.ops[0]]] if run.ops[0] in calls else run.ops)]
    return dataclasses.replace(graph, ops=ops)


def _runs(statements: list[list[Op]]) -> Iterator[_OpRun]:
    """A call waits for its operands before it starts, and for its own collectives before it ends.

    So a collective stays outside unless its run uses the result, and a new run starts where such a result is needed.
    """
    run, under_way = _OpRun(None, []), set[Hashable]()
    blocks = list(map(_block_of, statements))
    for at, (ops, block) in enumerate(zip(statements, blocks)):
        if block and ops[0].collective:
            rest = itertools.takewhile(lambda later, block=block: blocks[later] is block, range(at + 1, len(blocks)))  # type: ignore[misc]
            if all(ops[0].writes.isdisjoint(op.reads) for later in rest for op in statements[later]):
                block = None
        awaited = [each for op in ops for each in op.reads & under_way] if under_way else []
        if block and block is run.block and not awaited:
            run.ops += ops
            run.statements += 1
        else:
            yield from [run] if run.ops else []
            run = _OpRun(block, list(ops))
        under_way.difference_update(awaited)
        if ops[0].collective and not block:
            under_way |= ops[0].writes
    yield from [run] if run.ops else []


def _block_of(statement: list[Op]) -> Block | None:
    for op in statement:
        if op.is_barrier or op.sizes or op.target in (CHECK, TAKE):
            return None
        if op.collective and (op.batch or op.collective.is_point_to_point):
            return None
        if any(isinstance(each, Value) and (each.base.alias or _is_measured(each)) for each in op.operands):
            return None
    return statement[-1].origin.block


def _is_measured(value: Value) -> bool:
    """Whether it comes from a view that defines a symbol, and so cannot be taken again."""
    return bool(value.view and (value.view.sizes or _is_measured(value.view.args[0])))
