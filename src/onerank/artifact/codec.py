"""A program as JSON. No other code knows that spelling.

A dataclass with a tag is a list of the tag and its fields, and any other is an object. Decoding follows the fields'
types, and raises `ValueError` or `TypeError` at anything that is not of them.
"""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from onerank.program import results, sources
from onerank.program.program import MAIN, Entry, Guards, NumberType, Program, TensorType, digest

T = TypeVar("T")
Decoder = Callable[[Any], Any]

# Released artifacts hold these tags, so they never change.
_TAGS: dict[type, str] = {
    sources.NamedMesh: "mesh",
    sources.SlicedMesh: "slice",
    sources.FlatMesh: "flat",
    sources.NamedGroup: "group",
    sources.Rank: "rank",
    sources.Coordinate: "coordinate",
    sources.GroupRank: "group_rank",
    sources.Member: "member",
    sources.FirstMember: "origin",
    sources.MembersHash: "members",
    sources.MeshRanksHash: "mesh_ranks",
    sources.DeviceIndex: "device_index",
    sources.Number: "number",
    sources.Derived: "formula",
    sources.Object: "object",
    sources.Global: "global",
    sources.Attribute: "attribute",
    sources.AttributeNames: "attributes",
    sources.Import: "import",
    sources.CachedCall: "call",
    sources.Environment: "environment",
    sources.SourceFile: "source",
    sources.Settings: "settings",
    sources.Contents: "contents",
    sources.Backend: "backend",
    sources.Length: "length",
    sources.Item: "selected",
    sources.Gradients: "gradients",
    sources.MemoisedCall: "memoised",
    sources.LibraryNames: "library",
    sources.LogLevel: "log_level",
    sources.Identity: "identity",
    sources.OperatorRules: "operator_rules",
    sources.ShardingRules: "sharding_rules",
    results.Replicated: "replicate",
    results.Sharded: "shard",
    results.StridedSharded: "strided",
    results.Unreduced: "partial",
    results.UnreducedNorm: "norm",
    results.UnreducedLookup: "masked",
    results.Constant: "literal",
    results.Float: "float",
    results.Output: "output",
    results.Tensor: "tensor",
    results.Wrapper: "wrapper",
    results.Alias: "alias",
    results.TupleOf: "tuple",
    results.ListOf: "list",
    results.DictOf: "dict",
    results.Instance: "instance",
    results.Class: "class",
    results.EnumMember: "member",
    results.TorchName: "torch",
    results.Device: "device",
    results.Placement: "placement",
    results.Mesh: "mesh",
    results.SetGradient: "gradient",
    results.SetLayout: "layout",
    results.SetOptimizerState: "state",
    results.SetItem: "item",
    results.SetAttribute: "attribute",
    results.MarkStepped: "stepped",
    results.StepScheduler: "schedule",
    results.Shared: "shared",
    results.Formatted: "formatted",
    results.Text: "text",
    results.Logger: "logger",
    results.IdOf: "id",
    results.Update: "update",
    results.Refill: "refill",
    results.Invoke: "invoke",
    results.Log: "log",
    results.Warn: "warn",
    TensorType: "tensor",
    NumberType: "number",
}
_BARE_LISTS = (sources.Axis, results.Layout)
_STORED_NAMES = {"ops_hash": "trail"}  # of fields
_FIELD_NAMES = {stored: name for name, stored in _STORED_NAMES.items()}


def encode(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return list(map(encode, value))
    if isinstance(value, dict):
        return {key: each if type(each) is str else encode(each) for key, each in value.items()}
    if not dataclasses.is_dataclass(value):
        return value
    fields = {_STORED_NAMES.get(name, name): encode(getattr(value, name)) for name in value.__dataclass_fields__}
    if type(value) in _TAGS:
        return [_TAGS[type(value)], *fields.values()]
    return list(fields.values()) if isinstance(value, _BARE_LISTS) else fields


def decode(kind: type[T], data: Any) -> T:
    return _decoder(kind)(data)  # type: ignore[arg-type]


def decode_program(data: Any, version: int) -> Program:
    program = decode(Program, _from_version_1(data) if version == 1 else data)
    if not all(0 <= first <= last < program.world_size <= 2**24 for first, last in program.rank_spans):
        raise ValueError("its ranks lie outside its world")
    if MAIN not in program.entries:
        raise ValueError("it has no entry point")
    return program


def program_id(program: Program) -> str:
    """Tells apart the programs of one key. It does not depend on line numbers."""
    tests = tuple(dataclasses.replace(each, line="") for each in program.guards.conditions)
    return digest([encode(dataclasses.replace(program.guards, conditions=tests)), program.toolchain, program.revision])[
        :12
    ]


def _from_version_1(old: dict[str, Any]) -> dict[str, Any]:
    """It had one entry point, and all fields side by side."""

    def value_type(each: dict[str, Any]) -> list[Any]:
        if "number" in each:
            return ["number", each["number"]]
        return ["tensor", each["dtype"], each["device"], each["shape"], each["strides"]]

    def fields_of(kind: type) -> dict[str, Any]:
        return {field.name: new[field.name] for field in dataclasses.fields(kind) if field.name in new}

    new = old | {
        "reads": [[*each[:2], each[2:]] if each[:1] == ["call"] else each for each in old["reads"]],
        "constants": list(map(value_type, old["constants"])),
        "outputs": list(map(value_type, old["outputs"])),
        "collectives": [
            {name: each[name] for name in each.keys() - {"device", "strides"}} for each in old["collectives"]
        ],
    }
    return fields_of(Program) | {"guards": fields_of(Guards), "entries": {MAIN: fields_of(Entry)}}


def _expect(data: Any, *kinds: type) -> Any:
    if type(data) not in kinds:
        raise TypeError(f"{data!r:.60} is not of type {' or '.join(each.__name__ for each in kinds)}")
    return data


@functools.cache
def _decoder(kind: Any) -> Decoder:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return lambda data: parts[parts.index(data)]
    if origin is dict:
        each = _decoder(parts[1])
        return lambda data: {key: each(value) for key, value in _expect(data, dict).items()}
    if origin is tuple and parts[-1] is ...:
        each = _decoder(parts[0])
        return lambda data: tuple(map(each, _expect(data, list)))
    if origin is tuple:
        return lambda data: tuple(_decoder(part)(each) for part, each in zip(parts, _expect(data, list), strict=True))
    if origin in (types.UnionType, typing.Union) or dataclasses.is_dataclass(kind):
        return _choice_decoder(parts or (kind,))
    return lambda data: data if type(data) is kind else _expect(data, kind)


def _choice_decoder(choices: tuple[Any, ...]) -> Decoder:
    tagged = {_TAGS[each]: each for each in choices if each in _TAGS}
    untagged = [each for each in choices if dataclasses.is_dataclass(each) and each not in _TAGS]

    def decode_choice(data: Any) -> Any:
        if type(data) in choices:
            return data
        if untagged:
            return _build(untagged[0], data)
        tag, *fields = _expect(data, *([list] if tagged else choices))
        if tag not in tagged:
            raise ValueError(f"{tag!r:.60} is none of {', '.join(tagged)}")
        return _build(tagged[tag], fields)

    return decode_choice


def _build(kind: Any, data: Any) -> Any:
    """Fields that have a default may be left out."""
    decoders = _field_decoders(kind)
    if kind not in _TAGS and kind not in _BARE_LISTS:
        data = {_FIELD_NAMES.get(name, name): value for name, value in _expect(data, dict).items()}
        if unknown := data.keys() - decoders.keys():
            raise ValueError(f"a {kind.__name__} has no field {unknown.pop()!r:.60}")
        return kind(**{name: decoders[name](value) for name, value in data.items()})
    if len(_expect(data, list)) > len(decoders):
        raise ValueError(f"a {kind.__name__} has only {len(decoders)} fields")
    return kind(*[each(value) for each, value in zip(decoders.values(), data)])


@functools.cache
def _field_decoders(kind: Any) -> dict[str, Decoder]:
    return {name: _decoder(hint) for name, hint in typing.get_type_hints(kind).items()}
