"""The insides of autograd: its nodes' hooks, its engine, and the transforms and hooks around a call."""

import contextlib
import dataclasses
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, KeysView, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from onerank._torch.overrides import Overrides

_native: Any = torch._C._autograd
_TABLES = "onerank hook tables"  # in a node's metadata


@dataclasses.dataclass(frozen=True)
class Accumulator:
    """The node that adds to a leaf's `.grad`, with its live tables of Python hooks."""

    node: Any
    before: dict[int, Any]
    after: dict[int, Any]


class _Edges(torch.autograd.Function):
    """Reaches the nodes of many tensors with no op, which for a DTensor would import the tracer."""

    @staticmethod
    def forward(ctx: Any, *_: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, device="cpu")


def accumulators_of(leaves: Sequence[torch.Tensor]) -> list[Accumulator]:
    def table(register: Callable[..., Any]) -> dict[int, Any]:
        with register(print) as handle:  # a node shows its table only to a new hook
            return handle.hooks_dict_ref()

    def tables(node: Any) -> tuple[dict[int, Any], dict[int, Any]]:
        if _TABLES not in (kept := node.metadata):
            kept[_TABLES] = table(node.register_prehook), table(node.register_hook)
        return kept[_TABLES]

    with torch.inference_mode(False), torch.enable_grad():
        anchor = _Edges.apply(*leaves)
    nodes = [node for node, _ in anchor.grad_fn.next_functions] if leaves else []
    return [Accumulator(node, *(tables(node) if node else ({}, {}))) for node in nodes]


def accumulation_hooks(leaf: torch.Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    (found,) = accumulators_of([leaf])
    return found.before, found.after


def have_accumulation_hooks(leaves: Iterable[Any]) -> bool:
    """A node holds its leaf, so a leaf that only Python holds has none."""
    held = [each for each in leaves if each._use_count() > 1]
    return bool(held) and any(each.before or each.after for each in accumulators_of(held))


def apply_of(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply`, without the Python that prepares for `torch.func`'s transforms unless one is running."""
    native = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return lambda *args: (function.apply if torch._C._are_functorch_transforms_active() else native)(*args)


def saved_tensor_hooks() -> tuple[Any, Any] | None:
    return _native._top_saved_tensors_default_hooks(True)


def all_saved_tensor_hooks() -> list[tuple[Any, Any]]:
    if saved_tensor_hooks() is None:
        return []
    with without_saved_tensor_hooks() as suspended:
        return suspended


@contextlib.contextmanager
def without_saved_tensor_hooks(down_to: tuple[Any, Any] | None = None) -> Iterator[list[tuple[Any, Any]]]:
    suspended = []
    while (hooks := saved_tensor_hooks()) and hooks != down_to:
        suspended.append(hooks)
        _native._pop_saved_tensors_default_hooks()
    try:
        yield suspended
    finally:
        for hooks in reversed(suspended):
            _native._push_saved_tensors_default_hooks(*hooks)


def is_transforming() -> bool:
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def without_transforms() -> contextlib.AbstractContextManager[Any]:
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    return temporarily_clear_interpreter_stack()


def transform_of(tensor: torch.Tensor) -> str | None:
    """What makes this more than a tensor, in words."""
    if not is_transforming():
        return None
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return "a transform of `torch.func`"
    return "forward-mode differentiation" if forward_ad.unpack_dual(tensor).tangent is not None else None


def watch_gradients(overrides: Overrides, on_grad: Callable[[torch.Tensor], None], *kinds: type) -> None:
    """Call `on_grad(tensor)` before a use of the `.grad` of a tensor of these classes."""
    stock: Any = vars(torch._C.TensorBase)["grad"]

    def preceded(function: Callable[..., Any]) -> Callable[..., Any]:
        def access(*args: Any) -> Any:
            on_grad(args[0])
            return function(*args)

        return overrides.switch(access, function)

    for kind in kinds:
        overrides.attribute(
            kind, "grad", property(preceded(stock.__get__), preceded(stock.__set__), preceded(stock.__delete__))
        )


def watch_backward(overrides: Overrides, on_backward: Callable[[list[Any], bool], None]) -> None:
    """Call `on_backward(nodes, is_kept)` before a backward pass."""

    def backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        keep_graph = args[1] if len(args) > 1 else kwargs["keep_graph"]
        on_backward(list(map(node_of, roots)), keep_graph)
        return original(roots, *args, **kwargs)

    original = overrides.function(torch.autograd.graph, "_engine_run_backward", backward)


def unwatched_gradients(
    pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], leaves: Sequence[torch.Tensor], keeps_graph: bool = False
) -> tuple[torch.Tensor | None, ...]:
    """From outputs, each with its gradient. It does not count as a backward pass of the step's own."""
    engine, (outputs, gradients) = torch.autograd.Variable._execution_engine, zip(*pairs)
    return engine.run_backward(outputs, gradients, keeps_graph, False, tuple(leaves), True, False)


def next_node_number() -> int:
    return _native._get_sequence_nr()


def number_of(node: Any) -> int:
    return node._sequence_nr()


def age_of(tensor: torch.Tensor, end: int) -> tuple[int, int]:
    """Orders tensors with a history by when they got it, in code that had made `end` nodes when it ended.

    A view of something that was written gets its node only when that is asked for, so it follows its base.
    """
    if (number := number_of(tensor.grad_fn)) < end or tensor._base is None:
        return number, tensor.output_nr
    return number_of(tensor._base.grad_fn) if tensor._base.grad_fn else -1, sys.maxsize


def versions_kept(tensors: Sequence[torch.Tensor]) -> contextlib.AbstractContextManager[Any]:
    """Writes to these within the block do not count as changes."""
    return torch.autograd._unsafe_preserve_version_counter(tuple(each for each in tensors if not each.is_inference()))


def node_number() -> int:
    """That of the node which is running, in a backward pass, and else of the newest node."""
    node = torch._C._current_autograd_node()
    return node._sequence_nr() if node else _native._get_sequence_nr() - 1


def current_pass() -> int:
    """Tells nested backward passes apart. It is -1 outside any."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def node_of(root: Any) -> Any:
    """Of a tensor or a `GradientEdge`."""
    return root.grad_fn if isinstance(root, torch.Tensor) else root.node


def nodes_behind(roots: Iterable[Any], ends: Iterable[Any] = ()) -> KeysView[Any]:
    """The nodes that a backward pass from `roots` would reach, up to and including `ends`, in a fixed order."""
    found, unvisited, last = dict[Any, None](), list(roots), set(ends)
    while unvisited:
        if (node := unvisited.pop()) is not None and node not in found:
            found[node] = None
            unvisited += [] if node in last else [each for each, _ in node.next_functions]
    return found.keys()


@contextlib.contextmanager
def hooks_suspended(tables: Iterable[dict[int, Any] | None]) -> Iterator[None]:
    kept = [(table, dict(table)) for table in tables if table]
    for table, _ in kept:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in kept:
            table.update(hooks)


def keeps_graph() -> bool:
    """Of the running backward pass."""
    return _native._get_current_graph_task_keep_graph()


def accumulates_all() -> bool:
    """Whether the running backward pass is for every leaf, and not for some `inputs`."""
    return torch.autograd._is_checkpoint_valid()


def will_run(node: Any) -> bool:
    """Within the running backward pass."""
    return torch._C._will_engine_execute_node(node)


def is_batched(gradient: torch.Tensor) -> bool:
    """As under `is_grads_batched`."""
    return torch._C._functorch.is_legacy_batchedtensor(gradient)


def for_each_in_batch(function: Callable[[Any], Sequence[Any]], gradients: Sequence[Any]) -> list[Any]:
    """Call it on each slice of the batched ones, and make batches of its results."""
    torch._C._vmapmode_increment_nesting()
    level = torch._C._vmapmode_decrement_nesting()
    batches = {
        at: torch._remove_batch_dim(each, level, 0, 0)
        for at, each in enumerate(gradients)
        if each is not None and is_batched(each)
    }
    slices = (dict(zip(batches, each)) for each in zip(*batches.values()))
    results = zip(*(function([each.get(at, whole) for at, whole in enumerate(gradients)]) for each in slices))
    return [None if each[0] is None else torch._add_batch_dim(torch.stack(each), 0, level) for each in results]


def nodes_asked_for() -> set[Any]:
    """Those whose gradients the running `autograd.grad` or `backward(inputs=...)` is for, on whichever thread."""
    if accumulates_all():
        return set()
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    calls = (each.f_locals.get("args", ()) for each in frames if each.f_code.co_name == "_engine_run_backward")
    asked = (each for args in calls if len(args) > 3 for each in args[3])
    return set(map(node_of, asked)) - {None}


def is_efficient_zero(tensor: torch.Tensor) -> bool:
    """It has no memory."""
    return tensor._is_zerotensor()


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """What autograd takes it for a view of, or else itself."""
    with torch._C.DisableTorchFunction():
        return tensor if tensor._base is None else tensor._base


def share_a_version(one: torch.Tensor, other: torch.Tensor) -> bool:
    before = version_of(other)
    with versions_kept([one]):
        torch.autograd.graph.increment_version([one])
        return version_of(other) != before


def versions_of(tensors: Collection[torch.Tensor]) -> list[int]:
    try:
        return [each._version for each in tensors]
    except RuntimeError:  # an inference tensor has none
        return list(map(version_of, tensors))


def function_of(node: Any) -> type | None:
    """The `autograd.Function` that made a node, if one did."""
    return getattr(node, "_forward_cls", None)


def name_of(node: Any) -> str:
    """As a tensor's text shows it."""
    return getattr(node, "shown_name", type(node).__name__)


def show_as(node: Any, other: Any) -> None:
    node.shown_name = name_of(other)


def node_class_of(function: Any) -> type:
    return function._backward_cls
