"""Turns random ops into draws from a counter-based generator, keyed by the call and indexed by global position."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from onerank._torch import meshes, modules, sharding
from onerank._torch import tensors as torch_tensors
from onerank._torch.ops import Operator, Traits
from onerank._torch.overrides import Overrides
from onerank.capture.ranks.collectives import Collectives
from onerank.capture.ranks.draws import Draw, flat_index
from onerank.capture.ranks.rank_queries import RankQueries
from onerank.capture.recorder import Recorder
from onerank.graph.ir import Op, leaves
from onerank.ops.seeds import GENERATOR_STATE, SET_GENERATOR_STATE
from onerank.program.sources import GPU_SEED, SEED
from onerank.signature.topology import mesh_identity

Tensor = torch.Tensor
Named = dict[str, Any]

# How each family of ops turns a draw and its own arguments into values of a dtype.
_DISTRIBUTIONS: dict[str, Callable[[Draw, Named, torch.dtype], Tensor]] = {
    "rand": lambda draw, named, dtype: draw.unit(dtype),
    "randn": lambda draw, named, dtype: draw.normal(0.0, 1.0, dtype),
    "randint": lambda draw, named, dtype: draw.integers(named.get("low", 0), named["high"]),
    "random": lambda draw, named, dtype: draw.integers(named.get("from", 0), named["to"]),
    "uniform": lambda draw, named, dtype: draw.uniform(named["from"], named["to"], dtype),
    "normal": lambda draw, named, dtype: draw.normal(named["mean"], named["std"], dtype),
    "exponential": lambda draw, named, dtype: draw.exponential(named["lambd"], dtype),
    "bernoulli": lambda draw, named, dtype: draw.below(named["p"]),
}


_GPU_STATE_BYTES = 16  # a seed and an offset
_KEYS_AT_ONCE = 256  # on a GPU, where one launch makes them all
_SECOND_GENERATOR = 2**20  # where its ops' numbers start, since `manual_seed` gives both generators one seed


@dataclasses.dataclass(frozen=True)
class _SavedState:
    given: Tensor  # to the step, which may only hand it back
    kind: str
    count: int
    custom_ops: int
    real: Tensor  # stands for the stock generator's state when the program runs


class Randomness:
    """The CPU and the GPU each have a generator, as in eager. In a trace its state is the number of its last op.

    A custom op may draw from the stock generators unseen, so the program saves and restores those around any such op.
    """

    def __init__(self, recorder: Recorder, ranks: RankQueries, collectives: Collectives) -> None:
        self._recorder, self._ranks, self._collectives = recorder, ranks, collectives
        self._counts: collections.Counter[str] = collections.Counter()  # by device type
        self._first_numbers: dict[str, int] = {}
        self._made: dict[Any, Any] = {}  # seeds, and blocks of keys
        self._saved: list[_SavedState] = []
        self._custom_ops = 0  # so far

    def install(self, overrides: Overrides) -> None:
        def no_seeding(*_: Any, **__: Any) -> None:
            raise self._recorder.refuse("a compiled step draws its key before it runs. Seed the generator outside it.")

        self._recorder.rules.append(self._rule)
        for kind, module in (("cpu", torch.random), ("cuda", torch.cuda.random)):
            overrides.function(module, "get_rng_state", lambda *_, kind=kind, **__: self._save(kind))
            overrides.function(module, "set_rng_state", lambda state, *_, **__: self._restore(state))
            for name in filter(vars(module).__contains__, ("manual_seed", "manual_seed_all", "seed", "seed_all")):
                overrides.function(module, name, no_seeding)
        sharding.override_random_factories(overrides)
        modules.override_truncated_normal(overrides, _truncated_normal)

    def _save(self, kind: str) -> Tensor:
        """Activation checkpointing replays a mask by saving and restoring the generators."""
        with meshes.real_tensors():
            given = torch.get_rng_state()
        real = self._recorder.fake(given.shape if kind == "cpu" else (_GPU_STATE_BYTES,), (1,), torch.uint8, "cpu")
        self._recorder.record(Op(GENERATOR_STATE, (kind,)), real)
        self._saved.append(_SavedState(given, kind, self._counts[kind], self._custom_ops, real))
        return given

    def _restore(self, new_state: Tensor) -> None:
        saved = next((each for each in self._saved if each.given is new_state), None)
        if saved is None:
            raise self._recorder.refuse("this generator state was not taken in the step. Restore it outside the step.")
        self._counts[saved.kind] = saved.count
        if saved.custom_ops != self._custom_ops:
            self._recorder.append(Op(SET_GENERATOR_STATE, (saved.kind, self._recorder.value(saved.real))))

    def _rule(self, op: Operator, traits: Traits, args: Any, kwargs: Any) -> Any:
        self._custom_ops += not traits.is_stock
        if not traits.is_random:
            return NotImplemented
        named = traits.bind(args, kwargs)
        if named.get("generator") is not None:
            raise self._recorder.refuse(
                f"`{traits.family}` was given its own generator, which a compiled step cannot advance. "
                "Leave `generator` out, or draw outside the step."
            )
        if 0 in (named.get("dropout_p"), named.get("dropout")) and traits.family != "native_dropout":
            return NotImplemented
        with self._recorder:
            if (result := self._draw(traits, named)) is not None:
                return result
            if any(isinstance(each, DTensor) for each in leaves(named)):
                raise self._recorder.refuse(
                    f"the random op `{traits.family}` has no rule for DTensors, so shards might draw equal values. "
                    "Build it from rand_like or randn_like; for attention dropout, use the MATH back end."
                )
            places = (getattr(each, "device", each) for each in leaves(named))
            kind = "cuda" if any(isinstance(each, torch.device) and each.type == "cuda" for each in places) else "cpu"
            (key,) = self._recorder.draw_keys(lambda: [self._stock_key(kind)], [(2,)], "cpu")
        return self._recorder.run(op, args, kwargs, seed=key)

    def _draw(self, traits: Traits, named: Named) -> Any:
        """None for an op that has no rule."""
        if traits.family == "native_dropout":
            return _dropout(named["input"], named["p"], named["train"])
        family = traits.family.removesuffix("_like").rstrip("_")
        if family not in _DISTRIBUTIONS or "out" in named or isinstance(named.get("high"), Tensor):
            return None
        if family == "random" and named.get("to") is None:
            return None
        if traits.name == "aten.bernoulli.default":
            named["p"] = named["self"]
        target = self._target(traits, named)
        if target.is_complex():
            return None
        _check_arguments(family, named)
        mesh = target.device_mesh if isinstance(target, DTensor) else None
        if isinstance(target, DTensor):  # every element is overwritten, so nothing is left to reduce
            whole = [Replicate() if each.is_partial() else each for each in target.placements]
            torch_tensors.set_spec(
                target, torch_tensors.make_spec(target.device_mesh, whole, target.shape, target.stride(), target.dtype)
            )
            if target.device_mesh.get_coordinate() is None:
                self._recorder.draw_keys(functools.partial(self._skip, target.device.type), [], None)
                return target
        named = {name: _local_like(value, target) for name, value in named.items() if name != "self"}
        local = torch_tensors.local_of(target)
        index, device = self._index(target), local.device
        draw = Draw(index, self._recorder.draw_keys(lambda: self._key(mesh, device), [(), ()], device))
        torch.ops.aten.copy_.default(local, _DISTRIBUTIONS[family](draw, named, target.dtype))
        return target

    @staticmethod
    def _target(traits: Traits, named: Named) -> Tensor:
        if traits.written:
            return named["self"]
        options = {name: named[name] for name in ("dtype", "device", "memory_format") if named.get(name) is not None}
        if isinstance(options.get("dtype"), int):  # how a schema gives its default of int64
            options["dtype"] = torch.int64
        if "size" in named:
            return torch.empty(named["size"], **options)
        tensors = [named[name] for name in ("self", "mean", "std") if isinstance(named.get(name), Tensor)]
        return torch.empty_like(tensors[0] if len(tensors) == 1 else tensors[0] + tensors[1], **options)

    def _index(self, target: Tensor) -> Tensor:
        local = torch_tensors.local_of(target)
        positions = [torch.arange(size, device=local.device) for size in local.shape]
        if isinstance(target, DTensor):
            mesh, shards = target.device_mesh, self._recorder.symbols
            where = target.shape, target.placements, mesh.shape, mesh.get_coordinate() or ()
            if tuple(local.shape) != shards.local_shape(*where):
                raise self._recorder.refuse(
                    f"this DTensor's shards are not cut as {target.placements} cuts them, so their global positions "
                    "are unknown. Draw with sizes that divide evenly."
                )
            positions = shards.global_positions(positions, *where)
        return flat_index(positions, target.shape, local.device)

    def _next_number(self, kind: str) -> int:
        self._counts[kind] += 1
        return self._first_numbers.setdefault(kind, len(self._first_numbers) * _SECOND_GENERATOR) + self._counts[kind]

    def _skip(self, kind: str) -> Sequence[Tensor]:
        self._next_number(kind)
        return ()

    def _stock_key(self, kind: str) -> Tensor:
        return torch.ops.onerank.stream_key(self._own_seed(kind), self._next_number(kind))

    def _key(self, mesh: DeviceMesh | None, device: torch.device) -> Sequence[Tensor]:
        """The two words of the next op's key."""
        number, seed = self._next_number(device.type), self._seed(mesh, device)
        if device.type != "cuda":
            return torch.ops.onerank.stream_key(seed, number).to(device).unbind()
        first = number - number % _KEYS_AT_ONCE
        if (id(seed), first) not in self._made:
            numbers = torch.arange(first, first + _KEYS_AT_ONCE, device=device)
            self._made[id(seed), first] = torch.ops.onerank.random_words(numbers, *seed.unbind())
        return [words.select(0, number - first) for words in self._made[id(seed), first]]

    def _own_seed(self, kind: str) -> Tensor:
        """What this rank draws from one generator for this call. It lies on the host."""
        if (path := GPU_SEED if kind == "cuda" else SEED) not in self._made:
            self._made[path] = self._recorder.fake((2,), (1,), torch.int32, "cpu")
            self._recorder.add_input(path, self._made[path])
        return self._made[path]

    def _seed(self, mesh: DeviceMesh | None, device: torch.device) -> Tensor:
        """The rank's own seed, or that of the mesh's first rank."""
        if (owner := (mesh and mesh_identity(mesh), device.type)) not in self._made:
            seed = self._own_seed(device.type)
            seed = seed.to(device, non_blocking=True) if device.type == "cuda" else seed
            if mesh is not None:
                for dim in (dim for dim in range(mesh.ndim) if mesh.size(dim) > 1):
                    seed = self._collectives(
                        "broadcast", seed, mesh.get_group(dim), self._ranks.first_member(mesh, dim)
                    )
            self._made[owner] = seed
        return self._made[owner]


def _check_arguments(family: str, named: Named) -> None:
    low: Any = named.get("low", named.get("from", 0))
    high: Any = named.get("high", named.get("to"))
    if family in ("randint", "random") and not low < high:
        raise RuntimeError(f"{family} needs its lower bound below its upper bound, but got {low} and {high}")
    if family == "uniform" and not low <= high:
        raise RuntimeError(f"uniform_ needs from <= to, but got {low} and {high}")
    for name, top in (("p", 1), ("std", math.inf), ("lambd", math.inf)):
        if isinstance(named.get(name), float | int) and not 0 <= named[name] <= top:
            raise RuntimeError(f"{family} needs {name} between 0 and {top}, but got {named[name]}")


def _local_like(parameter: Any, target: Tensor) -> Any:
    """This rank's part of a distribution's tensor parameter."""
    if not isinstance(parameter, Tensor) or not isinstance(target, DTensor):
        return parameter
    if not isinstance(parameter, DTensor):
        parameter = DTensor.from_local(parameter, target.device_mesh)
    return torch_tensors.local_of(parameter.expand(target.shape).redistribute(placements=target.placements))


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    p = 0.0 if train is False else p
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return x * mask * (0.0 if p == 1 else 1 / (1 - p)), mask


def _truncated_normal(tensor: Tensor, mean: float, std: float, a: float, b: float, generator: Any = None) -> Tensor:
    """By the inverse distribution function, since drawing until a value fits would branch on data."""
    low, high = (math.erf((edge - mean) / (std * math.sqrt(2))) for edge in (a, b))
    with torch.no_grad():
        quantiles = torch.empty_like(tensor, dtype=torch.float64).uniform_(low, high, generator=generator)
        return tensor.copy_((quantiles.erfinv() * (std * math.sqrt(2)) + mean).clamp(a, b))
