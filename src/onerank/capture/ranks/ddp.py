"""`DistributedDataParallel` as plain collectives: broadcast the buffers, and average the gradients bucket by bucket.

As in eager, a forward pass with sync makes the reducer expect one gradient for each parameter, from whatever backward
passes follow. Once it has them all it averages them, and ignores any more until the next such forward pass.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from onerank._torch import autograd, ddp, fsdp
from onerank._torch.overrides import Overrides
from onerank._torch.subclasses import as_plain, is_subclass, with_plain
from onerank.capture.python.fakes import Fakes
from onerank.capture.ranks.collectives import Collectives
from onerank.capture.recorder import Recorder

Tensor = torch.Tensor

_BUCKET_BYTES = 25 * 2**20


class _Join(torch.autograd.Function):
    """A backward pass from any output of the module reaches the parameters behind them all, with no gradient."""

    @staticmethod
    def forward(ctx: Any, *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(each.clone() for each in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return gradients


class Replicas:
    def __init__(
        self, fakes: Fakes, collective: Collectives, is_callers_pass: Callable[[], bool], fullgraph: bool
    ) -> None:
        """`is_callers_pass` says whether the backward pass is that of the step's caller."""
        self._fakes, self._recorder, self._collective, self._is_callers_pass = (
            fakes,
            fakes.recorder,
            collective,
            is_callers_pass,
        )
        self._fullgraph = fullgraph
        self._reducers: dict[int, _Reducer] = {}

    def install(self, overrides: Overrides) -> None:
        ddp.override_forward(overrides, self._forward)
        overrides.callback(self._unhook)

    def _unhook(self) -> None:
        for reducer in self._reducers.values():
            reducer.unhook()

    def finish(self) -> None:
        for reducer in self._reducers.values():
            reducer.check_is_finished()
            if reducer.searches and reducer.is_accumulating and not self._fullgraph:
                raise self._recorder.refuse(
                    "with `find_unused_parameters`, a later pass that syncs in eager or in parts would not know which "
                    "parameters this one has used under `no_sync`. Sync within the step, or pass `fullgraph=True`."
                )
            if self._is_callers_pass() and reducer.expects_gradients:
                raise self._recorder.refuse(
                    "DistributedDataParallel is inside the step, and `backward()` outside. Move `backward()` in, or "
                    "pass the wrapper itself to `onerank.compile`."
                )

    def _forward(self, wrapper: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        if (key := id(wrapper.reducer)) not in self._reducers:
            parameters = ddp.reduced_parameters(wrapper, self._fakes.original)
            self._reducers[key] = _Reducer(wrapper, parameters, self._recorder, self._collective)
        reducer = self._reducers[key]
        if torch.is_grad_enabled():
            reducer.check_is_finished()
            reducer.is_accumulating = not wrapper.require_backward_grad_sync
        if wrapper.require_forward_param_sync and ddp.broadcasts_buffers(wrapper):
            self._broadcast_buffers(wrapper)
        if wrapper.device_type != "cpu" and wrapper.device_ids:
            args, kwargs = fsdp.map_tensors(lambda each: each.to(self._recorder.device), (args, kwargs))
        output = wrapper.module(*args, **kwargs)
        wrapper.require_forward_param_sync = torch.is_grad_enabled() and wrapper.require_backward_grad_sync
        if wrapper.require_forward_param_sync:
            reducer.expect(output)
        return _joined(output) if reducer.searches and torch.is_grad_enabled() else output

    def _broadcast_buffers(self, wrapper: DistributedDataParallel) -> None:
        buffers = [each for name, each in wrapper.module.named_buffers() if name not in wrapper.parameters_to_ignore]

        def broadcast(plain: torch.Tensor) -> torch.Tensor:
            return self._collective("broadcast", plain, wrapper.process_group, 0)

        with torch.no_grad(), autograd.versions_kept(buffers):
            for dtype in dict.fromkeys(each.dtype for each in buffers):
                alike = [each for each in buffers if each.dtype == dtype]
                flat = torch.cat([each.reshape(-1) for each in alike])
                flat = with_plain(flat, broadcast) if is_subclass(type(flat)) else broadcast(flat)
                for each, values in zip(alike, flat.split([each.numel() for each in alike])):
                    each.copy_(values.view(each.shape))


@dataclasses.dataclass
class _Round:
    """From a forward pass with sync until the gradients are averaged. Parameters go by their names."""

    buckets: list[list[str]]  # that have yet to go, in a fixed order
    unused: list[str]
    shares: dict[str, Tensor | None] = dataclasses.field(default_factory=dict)  # of those that are ready
    versions: dict[str, Any] = dataclasses.field(default_factory=dict)  # of their gradients, at that time
    averages: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    is_ending: bool = False


class _Reducer:
    def __init__(
        self,
        wrapper: DistributedDataParallel,
        parameters: dict[str, Tensor | None],
        recorder: Recorder,
        collective: Collectives,
    ) -> None:
        self._recorder, self._collective, self._group = recorder, collective, wrapper.process_group
        self._names = list(parameters)
        self._parameters = {name: each for name, each in parameters.items() if each is not None}
        self._is_static = wrapper.static_graph
        self.searches = wrapper.find_unused_parameters and not self._is_static
        self.is_accumulating = False  # its last forward pass was without sync
        self._accumulators: dict[str, autograd.Accumulator] = {}
        self._round: _Round | None = None

    @property
    def expects_gradients(self) -> bool:
        return self._round is not None and bool(self._accumulators)

    def expect(self, output: Any) -> None:
        self._hook_parameters()
        unused = []
        if self.searches:
            behind = autograd.nodes_behind(each.grad_fn for each in fsdp.tensors_in(output))
            used = {name for name, each in self._accumulators.items() if each.node in behind}
            unused = [name for name in self._parameters if name not in used]
        self._round = _Round(list(_buckets(self._parameters)), unused)
        if self._is_static and (tensors := [each for each in ddp.tensors_in(output) if each.grad_fn]):
            torch.autograd.graph.register_multi_grad_hook(tensors, lambda _: self._end_with_this_pass(), mode="any")

    def check_is_finished(self) -> None:
        if self._round is None or not self._round.shares:
            return
        if self._is_static:
            raise self._recorder.refuse(
                "with static_graph=True, DistributedDataParallel needs the loss to come from tensors that the module "
                "returns. Return them in a tuple or a dict."
            )
        missing = next((name for name in self._names if name not in self._round.shares), self._names[0])
        fix = "Compute the loss from its result." if self.searches else "Pass find_unused_parameters=True to it."
        raise self._recorder.refuse(f"`{missing}` gets no gradient, so DistributedDataParallel averages none. {fix}")

    def _hook_parameters(self) -> None:
        """Ahead of any other hook on the same node."""
        new = [name for name, each in self._parameters.items() if each.requires_grad and name not in self._accumulators]
        with self._recorder.paused():
            self._accumulators.update(zip(new, autograd.accumulators_of([self._parameters[name] for name in new])))
        for name in new:
            others = dict(hooks := self._accumulators[name].after)
            hooks.clear()
            self._accumulators[name].node.register_hook(functools.partial(self._on_accumulated, name))
            hooks.update(others)

    def unhook(self) -> None:
        """No collection could free that cycle, which runs through autograd and holds the whole trace."""
        for each in self._accumulators.values():
            each.after.clear()

    def _on_accumulated(self, name: str, *_: Any) -> None:
        if (round_ := self._round) is None:
            return
        for each in round_.unused if not round_.shares else ():
            self._take(round_, each)
        if name in round_.shares and not self._is_static:
            raise self._recorder.refuse(
                f"`{name}` gets a gradient that DistributedDataParallel does not expect: a second one, or one that "
                "does not come through the module's result. Pass static_graph=True to it."
            )
        if name in round_.averages and not any(name in each for each in round_.buckets):
            round_.buckets.append([name])  # it went too early
        self._take(round_, name)
        while round_.buckets and all(each in round_.shares for each in round_.buckets[0]):
            self._reduce(round_)
        if len(round_.shares) == len(self._names) and not self._is_static:
            self._end_with_this_pass()

    @torch.no_grad()
    def _take(self, round_: _Round, name: str) -> None:
        """What happens to the gradient from now on is lost, as in eager."""
        gradient = self._parameters[name].grad
        if gradient is not None and gradient.requires_grad:
            raise self._recorder.refuse(
                "DistributedDataParallel cannot average gradients that have a graph. Use `torch.autograd.grad`."
            )
        if gradient is None:
            round_.shares[name] = None
        else:
            plain = as_plain(gradient)
            round_.shares[name] = plain.clone() if _reduction(plain) == "avg" else plain / self._group.size()
        round_.versions[name] = ddp.version_of(gradient)

    @torch.no_grad()
    def _reduce(self, round_: _Round) -> None:
        shares = {name: round_.shares.get(name) for name in round_.buckets.pop(0)}
        filled = [
            as_plain(torch.zeros_like(self._parameters[name])) if each is None else each
            for name, each in shares.items()
        ]
        with self._recorder.origins.batched(math.inf):
            round_.averages.update(
                zip(shares, [self._collective("all_reduce", each, self._group, _reduction(each)) for each in filled])
            )

    def _end_with_this_pass(self) -> None:
        if self._round and not self._round.is_ending:
            self._round.is_ending = True
            autograd.after_backward(functools.partial(self._end, self._round))

    @torch.no_grad()
    def _end(self, round_: _Round) -> None:
        self._round = None
        self._check_end(round_)
        for name in [name for name in self._parameters if name not in round_.shares]:
            self._take(round_, name)
        while round_.buckets:
            self._reduce(round_)
        unused = self._unused_everywhere(round_) if self.searches or self._is_static else ()
        for name, average in round_.averages.items():
            if (parameter := self._parameters[name]).grad is not None:
                parameter.grad.copy_(average)
            elif name not in unused:
                parameter.grad = torch.empty_like(parameter).copy_(average)

    def _check_end(self, round_: _Round) -> None:
        """Eager's result would depend on whether this is the first iteration, or on which hook was registered first."""
        if not round_.shares:
            raise self._recorder.refuse(
                "with static_graph=True, every backward pass through DistributedDataParallel must give the parameters "
                "their gradients. Take other gradients through its `.module`."
            )
        for name, version in round_.versions.items():
            has_hooks = name in self._accumulators and len(self._accumulators[name].after) > 1
            if (has_hooks or self._is_static) and ddp.version_of(self._parameters[name].grad) != version:
                raise self._recorder.refuse(
                    f"a hook changes the gradient of `{name}` while DistributedDataParallel averages it. Change it in "
                    "`register_post_accumulate_grad_hook`, or after the backward pass."
                )

    def _unused_everywhere(self, round_: _Round) -> set[str]:
        """Those keep a `.grad` of None. Other ranks may run other programs, so this is a branch on data."""
        used = {name: round_.shares[name] is not None for name in self._parameters}
        flags = torch.tensor(list(map(int, used.values())), device=next(iter(self._parameters.values())).device)
        users = self._collective("all_reduce", flags, self._group, "sum")
        open_ = {name: users[at] for at, name in enumerate(used) if not used[name]}
        if not open_ or not (counts := torch.stack(list(open_.values()))).any():
            return set(open_)
        return set() if counts.all() else {name for name, count in open_.items() if not count}


def _reduction(gradient: Tensor) -> str:
    """NCCL divides before it adds, as eager does, and that spares a pass over the gradient."""
    return "avg" if gradient.is_cuda and gradient.dtype in (torch.float32, torch.bfloat16) else "sum"


def _joined(output: Any) -> Any:
    if not any(each.grad_fn for each in ddp.tensors_in(output)):
        return output
    joined = iter(_Join.apply(*(each for each in ddp.tensors_in(output) if each.grad_fn)))
    return ddp.map_tensors(lambda each: next(joined) if each.grad_fn else each, output)


def _buckets(parameters: dict[str, Tensor]) -> Iterator[list[str]]:
    """The last parameters first, since their gradients are."""
    ends = itertools.accumulate(each.numel() * each.element_size() for each in reversed(parameters.values()))
    for _, pairs in itertools.groupby(zip(ends, reversed(parameters)), key=lambda pair: pair[0] // _BUCKET_BYTES):
        yield [name for _, name in pairs]
