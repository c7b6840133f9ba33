"""Tells whether the containers and tensors that a walk met are still as they were.

There are thousands, so they are compared by fingerprint where that works, and otherwise in bulk by C loops.
"""

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from onerank._torch import fingerprints
from onerank._torch import tensors as torch_tensors
from onerank.signature.call import Signature
from onerank.signature.holders import ABSENT, Fields, Slot, attributes_of

_HOOK_GETTERS = [operator.attrgetter(name) for name in torch_tensors.HOOK_TABLES]
_GRADIENT_DTYPE = operator.attrgetter("grad_dtype")
_TENSOR_GETTERS = [*_HOOK_GETTERS, operator.attrgetter("is_leaf")]


def hook_tables(tensor: torch.Tensor) -> list[dict[int, Any]]:
    return [table for get in _HOOK_GETTERS if (table := get(tensor)) is not None]


def _identical(now: Iterable[Any], before: list[Any]) -> bool:
    return all(map(operator.is_, now, before))


def _getter(holder: Any, key: Any) -> Callable[[], Any]:
    if isinstance(holder, dict):
        return functools.partial(dict.get, holder, key, ABSENT)
    if not isinstance(holder, Fields):
        return functools.partial(operator.getitem, holder, key)
    if isinstance(holder.owner, type):
        return functools.partial(vars(holder.owner).get, key, ABSENT)
    if holder.get(key) is ABSENT:
        return functools.partial(holder.get, key)
    return functools.partial(getattr, holder.owner, key, ABSENT)


class _Views:
    """Live views of containers, and what they showed."""

    def __init__(self, views: list[Any]) -> None:
        self._views, self._lengths = views, list(map(len, views))
        self._entries = list(itertools.chain.from_iterable(views))

    def unchanged(self) -> bool:
        same_lengths = list(map(len, self._views)) == self._lengths
        return same_lengths and _identical(itertools.chain.from_iterable(self._views), self._entries)


class ContainerWatch:
    """Leaves out the entries that hold input numbers or `replaced` tensors, and has a way to read each."""

    def __init__(
        self, signature: Signature, varying: Collection[str], replaced: list[Slot], more: list[dict[Any, Any]]
    ) -> None:
        homes = [signature.homes[path] for path in varying if path in signature.homes]
        self.numbers = {slot.path: _getter(slot.holder, slot.key) for slot in homes}
        self.tensors = {slot.path: _getter(slot.holder, slot.key) for slot in replaced}
        inputs = {(id(slot.holder), slot.key) for slot in (*homes, *replaced)}
        with_inputs = {holder for holder, _ in inputs}
        lookups = [(slot.holder, slot.key) for slot in (*signature.lookups, *signature.selected)]
        dicts, others, self._probes = [], [], list(signature.probes)
        for holder in (*(holder for holder, _ in signature.containers), *more):
            if isinstance(holder, Fields):
                lookups += [(holder, name) for name in holder.names]
            elif id(holder) in with_inputs:
                lookups += [(holder, key) for key in (holder if isinstance(holder, dict) else range(len(holder)))]
                self._probes.append(functools.partial(list, holder) if isinstance(holder, dict) else holder.__len__)
            elif isinstance(holder, dict):
                dicts.append(holder)
                if isinstance(holder, collections.OrderedDict) and len(holder) > 1:  # it keeps its order apart
                    others.append(collections.OrderedDict.keys(holder))
            else:
                others.append(holder)
        self._dicts = _Views([*map(dict.keys, dicts), *map(dict.values, filter(None, dicts))])
        self._fingerprint = fingerprints.of_dicts(dicts)
        self._others = _Views(others)
        self._instances = signature.instances
        self._kinds, self._tables = list(map(type, self._instances)), list(map(attributes_of, self._instances))
        self._getters = [_getter(holder, key) for holder, key in lookups if (id(holder), key) not in inputs]
        self._found = list(map(operator.call, self._getters))
        self._probed = list(map(operator.call, self._probes))

    def unchanged(self) -> bool:
        return (
            self._dicts_unchanged()
            and self._others.unchanged()
            and list(map(type, self._instances)) == self._kinds
            and _identical(map(vars, self._instances), self._tables)
            and list(map(operator.call, self._probes)) == self._probed
            and _identical(map(operator.call, self._getters), self._found)
        )

    def _dicts_unchanged(self) -> bool:
        if self._fingerprint is None:
            return self._dicts.unchanged()
        if not self._fingerprint.matches():
            if not self._dicts.unchanged():
                return False
            self._fingerprint.retake()  # they were changed and changed back, as by `eval()` and `train()`
        return True


class TensorWatch:
    """The tensors that are the same objects from call to call: parameters, buffers and optimizer state."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self._paths, self._tensors = list(tensors), list(tensors.values())
        self._dtensors = [each for each in self._tensors if isinstance(each, DTensor)]
        self._locals = list(map(torch_tensors.local_of, self._tensors))
        self._all = [*self._tensors, *map(torch_tensors.local_of, self._dtensors)]
        self._same_metadata = torch_tensors.same_metadata(self._all)
        self._parts, self._storages = self._identities(), list(map(torch_tensors.storage_id, self._locals))
        self._kept = [each.untyped_storage() for each in self._locals]  # so that no other takes their ids
        self.storages = set(self._storages)
        self._fingerprint = fingerprints.of_tensors(self._all)
        self._trained = [each for each in self._tensors if each.requires_grad and each.is_leaf]
        self._gradient_dtypes = list(map(_GRADIENT_DTYPE, self._trained))

    def unchanged(self) -> bool:
        return self._metadata_unchanged() and list(map(_GRADIENT_DTYPE, self._trained)) == self._gradient_dtypes

    def _metadata_unchanged(self) -> bool:
        if self._fingerprint and self._fingerprint.matches():
            return True
        same = self._same_metadata(*self._all) and _identical(self._identities(), self._parts)
        same = same and list(map(torch_tensors.storage_id, self._locals)) == self._storages
        if same and self._fingerprint:
            self._fingerprint = fingerprints.of_tensors(self._all)
        return same

    def gradients(self) -> dict[str, torch.Tensor]:
        """By their owners' paths. Call it only after `unchanged`."""
        count = len(self._tensors)
        positions = self._fingerprint.with_gradients() if self._fingerprint else range(count)
        owners = ((self._paths[at], self._tensors[at]) for at in positions if at < count)
        return {path: gradient for path, owner in owners if owner.is_leaf and (gradient := owner.grad) is not None}

    def _identities(self) -> list[Any]:
        parts = [map(get, self._dtensors) for get in (torch_tensors.inner_of, torch_tensors.spec_of)]
        return list(itertools.chain(*parts, *(map(get, self._tensors) for get in _TENSOR_GETTERS)))
