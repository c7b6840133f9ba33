"""Records collectives, whether they come from DTensor, from functional collectives or from `torch.distributed`."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from onerank._torch.meshes import group_named
from onerank._torch.ops import Operator, Traits, assume
from onerank._torch.overrides import Overrides
from onerank.capture.ranks.rank_queries import RankQueries
from onerank.capture.recorder import Recorder
from onerank.errors import Refusal
from onerank.graph.ir import EXCHANGE, Collective, Op
from onerank.signature.patches import is_foreign
from onerank.spmd.shards import Size, strides_in_order

Tensor = torch.Tensor

_REDUCTIONS = {
    getattr(dist.ReduceOp, name.upper()): name
    for name in ["sum", "avg", "product", "min", "max", "band", "bor", "bxor"]
}
_RESULTS = ("tensor_list", "output_tensor_list", "output_tensor", "output", "tensor")  # that a future holds
_WITH_PYTHON_OBJECTS = (
    "all_gather_object",
    "broadcast_object_list",
    "gather_object",
    "monitored_barrier",
    "recv_object_list",
    "scatter_object_list",
    "send_object_list",
)


class _Work:
    """What an asynchronous call returns. Lowering decides when the real wait happens."""

    def __init__(self, finish: Callable[[], Any] = lambda: None, value: Any = None) -> None:
        self._finish, self._value = finish, value

    def wait(self, timeout: Any = None) -> bool:
        self._finish()
        self._finish = lambda: None
        return True

    def get_future(self) -> "_Future":
        self.wait()
        return _Future(self._value)

    def is_completed(self) -> bool:
        raise Refusal("a compiled step cannot watch a collective's progress. Call `wait()`.")


@dataclasses.dataclass(frozen=True)
class _Future:
    result: Any

    def value(self) -> Any:
        return self.result

    wait = value

    def then(self, callback: Callable[["_Future"], Any]) -> "_Future":
        return _Future(callback(self))


class Collectives:
    def __init__(self, recorder: Recorder, ranks: RankQueries) -> None:
        self._recorder, self._ranks = recorder, ranks
        self._receives: list[_Work] = []

    def __call__(self, kind: str, tensor: Tensor, group: dist.ProcessGroup, *options: Any) -> Tensor:
        """Record one collective along dimension 0, and return a stand-in for its result."""
        if isinstance(tensor, DTensor):
            raise self._recorder.refuse(f"`{kind}` was given a DTensor. Use `redistribute`, or pass `to_local()`.")
        shape = list(tensor.shape)
        if kind == "all_gather_into_tensor":
            shape[:1] = [(shape[0] if shape else 1) * group.size()]
        elif kind == "reduce_scatter_tensor":
            shape[0] //= group.size()
        elif kind == "all_to_all_single" and options:
            for size in (*options[0], *options[1]):
                assume(size >= 0)
            shape[0] = torch.sym_sum(options[0])
        result = self._empty(shape, tensor)
        self._record(kind, (tensor, *options), group, result)
        return result

    def install(self, overrides: Overrides) -> None:
        self._recorder.rules.append(self._functional)
        bodies: dict[str, Callable[..., Any]] = {
            "all_reduce": self._all_reduce,
            "all_gather": self._all_gather,
            "all_gather_single": self._all_gather_single,
            "all_gather_into_tensor": self._all_gather_single,
            "reduce_scatter": self._reduce_scatter,
            "reduce_scatter_single": self._reduce_scatter_single,
            "reduce_scatter_tensor": self._reduce_scatter_single,
            "all_to_all": self._all_to_all,
            "all_to_all_single": self._all_to_all_single,
            "broadcast": self._broadcast,
            "reduce": self._reduce,
            "gather": self._gather,
            "scatter": self._scatter,
            "barrier": self._barrier,
            "send": self._send,
            "isend": lambda **named: self._point_to_point("send", **named),
            "recv": self._receive,
            "irecv": lambda **named: self._point_to_point("recv", **named),
        }
        for name in filter(vars(dist).__contains__, bodies):
            self._replace(overrides, name, bodies[name])
        overrides.function(_unpatched_owner("batch_isend_irecv"), "batch_isend_irecv", self._batch)
        for name in _WITH_PYTHON_OBJECTS:
            overrides.function(_unpatched_owner(name), name, lambda *_, name=name, **__: self._unsupported(name))

    def finish(self) -> None:
        """A receive that the step never waited for still fills its tensor."""
        for work in self._receives:
            work.wait()

    def _replace(self, overrides: Overrides, name: str, body: Callable[..., Any]) -> None:
        owner = _unpatched_owner(name)
        parameters = inspect.signature(getattr(owner, name))

        def call(*args: Any, **kwargs: Any) -> Any:
            bound = parameters.bind(*args, **kwargs)
            bound.apply_defaults()
            named = dict(bound.arguments)
            group = named["group"] = dist.group.WORLD if named["group"] is None else named["group"]
            if group is None:
                raise ValueError(f"dist.{name} needs a process group: call init_process_group first")
            if not isinstance(group, dist.ProcessGroup):  # this rank is not a member
                return None
            with torch.no_grad():
                result = body(**named)
            filled: Any = next((named[each] for each in _RESULTS if each in named), [])
            return _Work(value=filled if isinstance(filled, list) else [filled]) if named.get("async_op") else result

        overrides.function(owner, name, call)

    def _unsupported(self, name: str) -> None:
        raise self._recorder.refuse(f"`{name}` cannot be compiled. Call it outside the step, or send tensors.")

    def _empty(self, shape: Sequence[Size], like: Tensor) -> Tensor:
        return self._recorder.fake(shape, strides_in_order(shape, range(len(shape))), like.dtype, like.device)

    def _record(self, kind: str, args: tuple[Any, ...], group: dist.ProcessGroup, results: Any) -> None:
        op = Op(Collective(kind, self._ranks.group_name(group)), self._recorder.operands(args))
        op.batch = self._recorder.origins.batch
        self._recorder.record(op, results)

    # Functional collectives, which arrive as operators.

    def _functional(self, op: Operator, traits: Traits, args: Any, kwargs: Any) -> Any:
        if traits.namespace not in ("_c10d_functional", "_c10d_functional_autograd", "c10d", "_dtensor", "symm_mem"):
            return NotImplemented
        if traits.family in ("wait_tensor", "_wrap_tensor_autograd"):
            return self._recorder.run(torch.ops.aten.alias.default, args, {})
        named, kind = traits.bind(args, kwargs), traits.family.removesuffix("_coalesced")
        options: list[Any]
        match kind:
            case "all_reduce" | "reduce_scatter_tensor":
                options = [named["reduce_op"]]
            case "all_gather_into_tensor":
                options = []
            case "broadcast":
                options = [named["src"]]
            case "all_to_all_single":
                options = _splits(named["output_split_sizes"], named["input_split_sizes"])
            case _:
                raise self._recorder.refuse(
                    f"`{traits.name}` is not supported. Use the functions of torch.distributed."
                )
        group = named["group_name"]
        group = group_named(group) if isinstance(group, str) else group
        if isinstance(args[0], list):
            return [self(kind, each, group, *options) for each in args[0]]
        return self(kind, args[0], group, *options)

    # The functions of torch.distributed, which write in place and unseen by autograd.

    def _reduction(self, op: Any) -> str:
        if (name := _REDUCTIONS.get(getattr(op, "op", op))) is None:
            raise self._recorder.refuse(f"the reduction {op} is not supported. Scale the tensor, then use SUM.")
        return name

    def _all_reduce(self, tensor: Tensor, op: Any, group: Any, **_: Any) -> None:
        _fill(tensor, self("all_reduce", tensor, group, self._reduction(op)))

    def _all_gather_single(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **_: Any) -> None:
        _fill(output_tensor, self("all_gather_into_tensor", input_tensor, group))

    def _all_gather(self, tensor_list: list[Tensor], tensor: Tensor, group: Any, **_: Any) -> None:
        if len(tensor_list) != group.size() or any(each.shape != tensor.shape for each in tensor_list):
            raise self._recorder.refuse("`all_gather` needs one tensor for each rank, all of one shape. Pad them.")
        for target, part in zip(tensor_list, self("all_gather_into_tensor", tensor[None], group)):
            _fill(target, part)

    def _reduce_scatter_single(self, output: Tensor, input: Tensor, op: Any, group: Any, **_: Any) -> None:
        _fill(output, self("reduce_scatter_tensor", input, group, self._reduction(op)))

    def _reduce_scatter(self, output: Tensor, input_list: list[Tensor], op: Any, group: Any, **_: Any) -> None:
        self._reduce_scatter_single(output, torch.stack(input_list), op, group)

    def _all_to_all_single(
        self, output: Tensor, input: Tensor, output_split_sizes: Any, input_split_sizes: Any, group: Any, **_: Any
    ) -> None:
        incoming = output_split_sizes or [output.size(0) // group.size()] * group.size()
        outgoing = input_split_sizes or [input.size(0) // group.size()] * group.size()
        _fill(output, self("all_to_all_single", input, group, *_splits(incoming, outgoing)))

    def _all_to_all(self, output_tensor_list: Any, input_tensor_list: Any, group: Any, **_: Any) -> None:
        incoming, outgoing = ([each.numel() for each in side] for side in (output_tensor_list, input_tensor_list))
        flat = torch.cat([each.reshape(-1) for each in input_tensor_list])
        received = self("all_to_all_single", flat, group, *_splits(incoming, outgoing))
        for target, part in zip(output_tensor_list, received.split(incoming)):
            _fill(target, part)

    def _broadcast(self, tensor: Tensor, src: Any, group: Any, group_src: Any, **_: Any) -> None:
        _fill(tensor, self("broadcast", tensor, group, _group_rank(group, src, group_src)))

    def _reduce(self, tensor: Tensor, dst: Any, op: Any, group: Any, group_dst: Any, **_: Any) -> None:
        distance = torch.full((), group.rank() - _group_rank(group, dst, group_dst), device=tensor.device)
        _fill(tensor, torch.where(distance == 0, self("all_reduce", tensor, group, self._reduction(op)), tensor))

    def _gather(self, tensor: Tensor, gather_list: Any, group: Any, **_: Any) -> None:
        for target, part in zip(gather_list or (), self("all_gather_into_tensor", tensor[None], group)):
            _fill(target, part)

    def _scatter(self, tensor: Tensor, scatter_list: Any, src: Any, group: Any, group_src: Any, **_: Any) -> None:
        parts = torch.stack(scatter_list) if scatter_list else tensor.new_zeros(group.size(), *tensor.shape)
        source = _group_rank(group, 0 if src is None else src, group_src)
        _fill(tensor, self("broadcast", parts, group, source).narrow(0, group.rank(), 1))

    def _barrier(self, group: Any, **_: Any) -> None:
        self._record("barrier", (), group, [])

    def _send(self, **named: Any) -> None:
        self._point_to_point("send", **named)

    def _receive(self, **named: Any) -> Size:
        self._point_to_point("recv", **named).wait()
        return dist.get_global_rank(named["group"], named["group_src"]) if named["src"] is None else named["src"]

    def _point_to_point(self, kind: str, tensor: Tensor, group: Any, tag: int, **named: Any) -> _Work:
        side = "dst" if kind == "send" else "src"
        if named[side] is None and named[f"group_{side}"] is None:
            raise self._recorder.refuse("a receive from any rank cannot be compiled. Pass `src`.")
        return self._exchange(group, [(kind, tensor, _group_rank(group, named[side], named[f"group_{side}"]), tag)])

    def _batch(self, p2p_op_list: list[Any]) -> list[_Work]:
        kinds = ["send" if each.op is dist.isend else "recv" for each in p2p_op_list]
        messages = [(kind, each.tensor, each.group_peer, each.tag) for kind, each in zip(kinds, p2p_op_list)]
        return [self._exchange(p2p_op_list[0].group, messages, is_batch=True)] * len(messages)

    def _exchange(
        self, group: dist.ProcessGroup, messages: list[tuple[str, Tensor, Size, int]], is_batch: bool = False
    ) -> _Work:
        targets = [tensor for kind, tensor, _, _ in messages if kind == "recv"]
        arrivals = [self._empty(each.shape, each) for each in targets]
        # On NCCL a batch, even of one, goes through another communicator than a plain send.
        self._record(EXCHANGE, (messages, True) if is_batch and len(messages) == 1 else (messages,), group, arrivals)
        self._receives.append(_Work(lambda: list(map(_fill, targets, arrivals))))
        return self._receives[-1]


def _unpatched_owner(name: str) -> Any:
    """PyTorch has each function under two names, and the user may have put a wrapper under one."""
    return dist if is_foreign(getattr(dist.distributed_c10d, name)) else dist.distributed_c10d


def _fill(target: Tensor, values: Tensor) -> None:
    target.data.copy_(values.reshape(target.shape))


def _group_rank(group: dist.ProcessGroup, global_rank: Size | None, group_rank: Size | None) -> Size:
    return dist.get_group_rank(group, global_rank) if group_rank is None else group_rank  # type: ignore[arg-type]


def _splits(incoming: Sequence[Size], outgoing: Sequence[Size]) -> list[Any]:
    """Equal splits need no lists, which would grow with the group."""
    sizes = [*incoming, *outgoing]
    is_even = all(isinstance(each, int) for each in sizes) and len(set(sizes)) == 1
    return [] if is_even else [list(incoming), list(outgoing)]
