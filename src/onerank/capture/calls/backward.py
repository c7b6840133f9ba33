"""Gradients that leave a step. Its backward pass is traced right after it, and becomes a second entry point."""

import collections
import contextlib
import dis
import enum
import functools
import itertools
import os
import re
import types
from collections.abc import Hashable, Iterable, Iterator, Set
from typing import Any, NoReturn

import networkx
import torch
from torch.autograd.graph import GradientEdge
from torch.distributed.tensor import DTensor, Replicate

from onerank._torch import autograd, subclasses
from onerank._torch import tensors as torch_tensors
from onerank._torch.subclasses import plain_tensors
from onerank.capture.python.describer import ResultDescriber
from onerank.capture.python.fake_tensors import FakeInput
from onerank.capture.python.fakes import Fakes
from onerank.capture.python.instructions import look_up
from onerank.errors import Refusal
from onerank.graph.ir import Formula, Op, Symbol, Value
from onerank.ops.basic import CLEAR_UNLESS
from onerank.program import results
from onerank.program.program import Derivative, Differentiable, Entry, given_path, presence_name, tangent_name
from onerank.program.sources import Object
from onerank.signature.call import Signature
from onerank.spmd.shards import strides_in_order

_STOCK_NAMES = frozenset(dir(torch.Tensor))  # such as `device`, which hooks ask of their tensors


class Backward:
    def __init__(
        self, fakes: Fakes, inputs: dict[str, FakeInput], describer: ResultDescriber, used_up: Set[Any], made: Any
    ) -> None:
        """`used_up` has the nodes that a backward pass within the step has freed, and `made` its result and effects."""
        self._recorder = fakes.recorder
        if any(tensor.retains_grad for tensor, _ in describer.computed):
            raise Refusal("a tensor that it returns or stores retains its gradient. Call `retain_grad()` outside.")
        changed = {path: each for path, each in inputs.items() if each.tensor.grad_fn is not each.node}
        descriptions = {path: describer.tensor(each.tensor, f"`{path}`") for path, each in changed.items()}
        edges = {path: each.edge() for path, each in inputs.items() if describer.computed and each.requires_grad}
        ends = {edge.node for edge in edges.values()}
        # A derivative's trace must number them alike, and it may describe the effects in another order.
        computed = sorted(describer.computed, key=lambda pair: describer.age_of(pair[0]))
        behind = [(pair, autograd.nodes_behind([pair[0].grad_fn], ends)) for pair in computed]
        behind = [(pair, nodes) for pair, nodes in behind if used_up.isdisjoint(nodes - ends)]
        self._tensors, self.outputs = [pair[0] for pair, _ in behind], tuple(pair[1] for pair, _ in behind)
        self._has_one_order = len(set(map(describer.age_of, self._tensors))) == len(set(self._edges_of_outputs()))
        self.rewritten = {path: self.outputs.index(each) for path, each in descriptions.items() if each in self.outputs}
        self._behind, self._ends = [nodes for _, nodes in behind], ends
        self._nodes = set().union(*self._behind)
        self._foreign = list(filter(is_foreign_function, self._nodes))
        self._edges: dict[Any, GradientEdge] = {**edges, **self._leaves_let_out(describer, made)}  # by path, or by leaf
        self._sources = {key: found for key, edge in self._edges.items() if (found := self._reaching(edge.node))}
        self._wrapped = tuple(at for at, each in enumerate(self._tensors) if subclasses.gets_its_like(each))
        self._tangents = [self._tangent(each, at in self._wrapped) for at, each in enumerate(self._tensors)]
        self.tangents = tuple(
            describer.layout(each, "A gradient") if isinstance(each, DTensor) else None for each in self._tangents
        )
        self._presence = [Symbol(presence_name(at), bool) for at in range(len(self._tangents))]
        self._values: list[list[Value]] = []  # of each tangent
        self._ancestors: tuple[tuple[int, ...], ...] = ()
        self._bases = self._find_bases(inputs)

    def check_boundary(self, walk: Signature, is_part: bool) -> None:
        """Refuse the results with which a caller could do less than with eager's. `is_part` holds for a module that
        nobody has asked to have compiled."""
        results_ = {at: each for at, each in enumerate(self._tensors) if at not in self.rewritten.values()}
        bases = [value.base for each in results_.values() for value in self._recorder.values(each)]
        for path in walk.arguments.leaves:
            if self._recorder.inputs.get(path) in bases or Object(path) in self._bases:
                raise Refusal(f"it returns a view of `{path}`, which its caller could not write to. Return a clone.")
        if any(map(_changes_its_gradient, results_.values())):
            raise Refusal("it puts a hook on a result, which would run after its caller's. Register the hook outside.")
        if is_part and len(set(bases)) < len(bases):
            raise Refusal("two of its results share memory, so its caller could not write to them. Return clones.")
        joined = networkx.utils.UnionFind(range(len(self._behind)))
        first: dict[Any, int] = {}
        for at, nodes in enumerate(self._behind if len(self._behind) > 1 else ()):
            joined.union(at, *{first.setdefault(node, at) for node in nodes - self._ends})
        if len(list(joined.to_sets())) > 1:
            raise Refusal(
                "its results have separate histories, so each could have a backward pass of its own, and a program has "
                "one. Compile each apart, or pass `fullgraph=True`."
            )

    def _find_bases(self, inputs: dict[str, FakeInput]) -> tuple[Object | int | None, ...]:
        """Plain tensors show by their storages which are views of one another, but those that hold others do not."""
        roots = {
            at: id(autograd.base_of(each))
            for at, each in enumerate(self._tensors)
            if subclasses.has_own_version(each) and at not in self.rewritten.values()
        }
        counts = collections.Counter(roots.values())
        first: dict[int, Object | int] = {root: at for at, root in reversed(roots.items()) if counts[root] > 1}
        first |= {id(each.tensor): Object(path) for path, each in inputs.items() if id(each.tensor) in counts}
        return tuple(first.get(roots.get(at, 0)) for at in range(len(self._tensors))) if first else ()

    def _reaching(self, node: Any) -> set[int]:
        return {at for at, nodes in enumerate(self._behind) if node in nodes}

    def _leaves_let_out(self, describer: ResultDescriber, made: Any) -> dict[results.Tensor, GradientEdge]:
        leaves = (each for each in results.parts_of(made) if isinstance(each, results.Tensor))
        made_here = [each for each in leaves if each.history in ("leaf", "parameter")]
        nodes = [each for each in self._nodes - self._ends if made_here and hasattr(each, "variable")]
        if any(subclasses.is_wrapped(each.variable) for each in nodes):
            raise Refusal("it lets out a new leaf of a tensor subclass that its results depend on. Make it outside.")
        by_value = {describer.outputs[each.position]: each for each in made_here if type(each) is results.Tensor}
        found = ((by_value.get(self._recorder.value(torch_tensors.local_of(each.variable))), each) for each in nodes)
        pairs = [(leaf, GradientEdge(node, 0)) for leaf, node in found if leaf]
        return dict(sorted(pairs, key=lambda pair: pair[0].position))

    @property
    def given(self) -> dict[str, Value | Symbol]:
        """What the entry point gets from autograd."""
        parts = {tangent_name(at, n): each for at, values in enumerate(self._values) for n, each in enumerate(values)}
        return parts | {each.name: each for each in self._presence}

    def description(self) -> Differentiable:
        """Lowering decides what is saved."""
        keys = self._keys()
        paths = tuple(each for each in keys if isinstance(each, str))
        leaves = tuple(each for each in keys if not isinstance(each, str))
        sources = tuple(tuple(sorted(self._sources[each])) for each in keys)
        details = self.rewritten, leaves, self._ancestors, self._wrapped, self._bases
        return Differentiable(self.outputs, self.tangents, paths, sources, (), *details)

    def _keys(self) -> list[str | results.Tensor]:
        return [key for key in self._edges if key in self._sources]

    def _edges_of_outputs(self) -> list[tuple[Any, int]]:
        return [(each.grad_fn, each.output_nr) for each in self._tensors]

    def _find_ancestors(self) -> tuple[tuple[int, ...], ...]:
        places = {edge: at for at, edge in enumerate(self._edges_of_outputs()) if at not in self.rewritten.values()}

        def nearest(root: Any) -> tuple[int, ...]:
            found, seen, unvisited = set(), set(), list(root.next_functions)
            while unvisited:
                if (edge := unvisited.pop()) in places:
                    found.add(places[edge])
                elif edge[0] is not None and edge[0] not in seen and edge[0] not in self._ends:
                    seen.add(edge[0])
                    unvisited += edge[0].next_functions
            return tuple(sorted(found))

        found = tuple(nearest(each.grad_fn) for each in self._tensors) if len(places) > 1 else ()
        return found if any(found) else ()

    def run(self) -> tuple[torch.Tensor | None, ...]:
        self._ancestors = self._find_ancestors()
        self._values = [list(map(self._recorder.define_elsewhere, plain_tensors(each))) for each in self._tangents]
        with torch_tensors.without_autocast():
            if self._foreign:
                totals = self._run_whole(self._tensors, self._tangents, self._edges)
                return tuple(map(totals.get, self._keys()))
            edges = [self._edges[key] for key in self._keys()]
            return torch.autograd.grad(self._tensors, edges, self._tangents, allow_unused=True) if edges else ()

    def _run_whole(
        self, outputs: list[torch.Tensor], tangents: list[torch.Tensor], ends: dict[Any, GradientEdge]
    ) -> dict[Any, torch.Tensor]:
        """A function, such as a reentrant checkpoint, may run its own pass, and reach inputs that no edge does."""
        totals: dict[Any, torch.Tensor] = {}
        running: list[Any] = []

        def take(key: Any, gradients: tuple[torch.Tensor | None, ...]) -> tuple[torch.Tensor | None, ...]:
            if (gradient := gradients[ends[key].output_nr]) is not None:
                totals[key] = totals[key] + gradient if key in totals else gradient
                self._sources.setdefault(key, set()).update(*map(self._reaching, running))
            return _without(ends[key].output_nr, gradients)

        with contextlib.ExitStack() as hooks:
            for node in self._foreign:
                hooks.enter_context(node.register_prehook(lambda _, node=node: running.append(node)))
                hooks.enter_context(node.register_hook(lambda *_: running.clear()))
            for key, edge in ends.items():
                hooks.enter_context(edge.node.register_prehook(functools.partial(take, key)))
            torch.autograd.backward(outputs, tangents)
        return totals

    def derive(self, wanted: Derivative, order: int, inputs: dict[str, FakeInput]) -> dict[Any, Any]:
        """The gradients by path, or by their place among the outputs. Those of the outputs are added to `inputs`."""
        if len(self._tensors) != wanted.count:
            raise Refusal(
                "it replaces a tensor that it has stored in a container, so its results cannot be told apart when it "
                "is run again for this gradient. Store only the last one, or store detached tensors."
            )
        if not self._has_one_order:
            raise Refusal("two of its results are views of a tensor that it then writes to. Return clones.")
        if any(_changes_its_gradient(self._tensors[at]) for at in wanted.ancestors):
            raise Refusal("it puts a hook on a result whose gradient its caller looks at. Register the hook outside.")
        for at, path in ((at, given_path(order, at)) for at in wanted.outputs):
            if path not in inputs:  # the walk has met those that are wrappers
                self._recorder.add_input(path, torch_tensors.local_of(tangent := self._tangent(self._tensors[at])))
                inputs[path] = FakeInput(tangent.requires_grad_(), None, None, requires_grad=True)
        given = [inputs[given_path(order, at)].tensor for at in wanted.outputs]
        edges, outputs = self._edges_of_outputs(), [self._tensors[at] for at in wanted.outputs]
        targets: dict[Any, GradientEdge] = {at: GradientEdge(*edges[at]) for at in wanted.ancestors}
        with contextlib.ExitStack() as hooks, torch_tensors.without_autocast():
            if not wanted.is_differentiable and self._foreign:
                totals = self._run_whole(outputs, given, targets | self._edges)
                return {key: totals[key].detach() if key in totals else None for key in (*targets, *self._keys())}
            for edge in targets.values():  # each passes its own gradient on
                hooks.enter_context(edge.node.register_prehook(functools.partial(_without, edge.output_nr)))
            reached = _reached([edges[at] for at in wanted.outputs], {edges[at] for at in wanted.ancestors})
            targets |= {key: self._edges[key] for key in self._keys() if self._edges[key].node in reached}
            found = torch.autograd.grad(
                outputs, list(targets.values()), given, create_graph=wanted.is_differentiable, allow_unused=True
            )
        return {key: _as_result(each, wanted.is_differentiable) for key, each in zip(targets, found)}

    def _tangent(self, output: torch.Tensor, is_wrapped: bool = False) -> torch.Tensor:
        def empty(like: torch.Tensor) -> torch.Tensor:
            return self._recorder.fake(like.shape, _dense(like), like.dtype, like.device)

        local = torch_tensors.local_of(output)
        tangent = subclasses.with_plain(local, empty) if is_wrapped else empty(local)
        if not isinstance(output, DTensor):
            return tangent
        placements = [Replicate() if each.is_partial() else each for each in output.placements]
        return torch_tensors.wrap(
            tangent, torch_tensors.make_spec(output.device_mesh, placements, output.shape, _dense(output), output.dtype)
        )

    def narrow_sources(self, gradients: tuple[torch.Tensor | None, ...], ops: list[Op]) -> None:
        """An edge may carry nothing, as from a function that gives one of its arguments no gradient."""
        stems = self._first_stems()
        for op in ops if len(self._values) > 1 else ():
            stems.update(dict.fromkeys(op.writes, frozenset[int]().union(*(stems.get(each, ()) for each in op.reads))))
        for key, gradient in zip(self._keys(), gradients):
            values = [] if gradient is None else self._recorder.values(gradient)
            found = set[int]().union(*(stems.get(each.storage, ()) for each in values))
            self._sources[key] = self._sources[key] & found or self._sources[key]

    def _first_stems(self) -> dict[Hashable, frozenset[int]]:
        """For each storage, the outputs from whose gradients it is computed."""
        return {value: frozenset([at]) for at, values in enumerate(self._values) for value in values}

    def with_absent_gradients_cleared(self, ops: list[Op], inputs: Iterable[Value]) -> list[Op]:
        """An output without a gradient is given zeros, and those may turn into NaN, as in the backward pass of `log`.

        So wherever what stems from some outputs meets what stems from others, it is cleared if none of its own had one.
        """
        if len(self._values) < 2:
            return ops
        stems = self._first_stems()
        exact, kept, result = set[Hashable](stems), {each.storage for each in inputs}, list[Op]()
        for op in ops:
            joint = frozenset[int]().union(*(stems.get(each, ()) for each in op.reads))
            for base in dict.fromkeys(each.base for each in op.tensor_operands):
                if frozenset() < stems.get(base, joint) < joint and base not in exact and base not in kept:
                    present = [self._presence[at] for at in sorted(stems[base])]
                    test = Formula(" or ".join(each.name for each in present), frozenset(present))
                    result.append(Op(CLEAR_UNLESS, (base, test), written=(base,), origin=op.origin))
                    exact.add(base)
            result.append(op)
            stems.update(dict.fromkeys(op.writes, joint))
            exact -= op.writes
        return result


def check_effects(
    forward: Entry, backward: Entry, outputs: int, ran: list[types.CodeType], walk: Signature, fullgraph: bool
) -> None:
    """Other calls may come between a forward pass and its backward pass, which must not depend on what they change.

    `ran` has the user's code that ran in the backward pass alone, such as hooks.
    """

    def refuse(problem: str, code: types.CodeType | None) -> NoReturn:
        line = f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}" if code else ""
        raise Refusal(f"its backward pass {problem}. Call `backward()` inside the step, or use a tensor.").at(line)

    for effect in backward.effects:
        if isinstance(effect, results.Update | results.Refill):
            if not any(effect.path.startswith(f"{path} fully_shard") for path in walk.units):
                refuse(f"changes `{effect.path}`", next(iter(ran), None))
        elif outputs > 1 and ran:
            refuse("has an effect that depends on which results get a gradient", ran[0])
    updates = (each for each in forward.effects if isinstance(each, results.Update))
    stored = {key.value for each in updates for key, _ in each.items if isinstance(key, results.Constant)}
    if ran and not fullgraph:  # the caller may change anything, but by convention not a name in capitals
        parameters = {path for path, info in walk.infos.items() if info.is_parameter}
        paths = {_replaceable(each, walk) for each in {*walk.numbers, *walk.plain, *walk.infos} - walk.sizes}
        paths -= {*parameters, *walk.arguments.leaves}
        stored |= {name for path in paths for name in re.findall(r"(\w+)\W*$", path) if not name.isupper()}
    for code in ran:
        for name in sorted(stored.intersection(_names_read(code)), key=str):
            refuse(f"reads `{name}`, which may change after the forward pass", code)


def _replaceable(path: str, walk: Signature) -> str:
    """A part of a frozen dataclass, an enum's member or a wrapper changes only with the whole."""
    owner = walk.objects.get(outer := path.rpartition(".")[0])
    options = look_up(owner if isinstance(owner, type) else type(owner), "__dataclass_params__")
    is_frozen = options is not None and options.frozen
    is_whole = (
        is_frozen or isinstance(owner, enum.Enum) or (isinstance(owner, torch.Tensor) and subclasses.is_wrapped(owner))
    )
    return _replaceable(outer, walk) if is_whole else path


def _names_read(code: types.CodeType) -> Iterator[str]:
    """Of variables, attributes and items, but for what a function's forward pass has left on its context."""
    context = code.co_varnames[:1] if code.co_name in ("backward", "vjp") else ()
    for before, each in itertools.pairwise(dis.get_instructions(code)):
        last = before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)
        is_stock = each.opname == "LOAD_ATTR" and each.argval in _STOCK_NAMES
        is_saved = "LOAD_FAST" in before.opname and last == context
        if each.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CONST") or (
            each.opname == "LOAD_ATTR" and not is_saved and not is_stock
        ):
            yield from [each.argval] if isinstance(each.argval, str) else ()


def is_foreign_function(node: Any) -> bool:
    function = autograd.function_of(node)
    return function is not None and not function.__module__.startswith(("onerank.", "torch.distributed."))


def _changes_its_gradient(tensor: torch.Tensor) -> bool:
    """Whether it has a hook that may. Those of `register_multi_grad_hook` only look."""
    hooks = getattr(tensor, torch_tensors.HOOK_TABLES[0]) or {}
    return any(getattr(each, "__module__", None) != torch.autograd.graph.__name__ for each in hooks.values())


def _reached(roots: list[tuple[Any, int]], stops: set[tuple[Any, int]]) -> set[Any]:
    """The nodes that get a gradient. Others must not run: DTensor's would be given zeros that are no DTensors."""
    found, unvisited = set(), list(roots)
    while unvisited:
        node, _ = edge = unvisited.pop()
        if node is not None and node not in found and (edge in roots or edge not in stops):
            found.add(node)
            unvisited += node.next_functions
    return found


def _as_result(gradient: torch.Tensor | None, is_differentiable: bool) -> torch.Tensor | None:
    """A gradient that is passed on as it came would be taken for a new leaf, and lose its history."""
    if gradient is None or not is_differentiable:
        return None if gradient is None else gradient.detach()
    with torch.enable_grad():
        return gradient.clone() if gradient.is_leaf and gradient.requires_grad else gradient


def _without(position: int, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(None if at == position else each for at, each in enumerate(gradients))


def _dense(tensor: torch.Tensor) -> tuple[Any, ...]:
    return strides_in_order(tensor.shape, range(tensor.ndim))
