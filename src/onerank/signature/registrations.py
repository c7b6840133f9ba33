"""Facts about the rules that an application has registered for operators, which no walk from the step leads to."""

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

import torch

from onerank._torch import registrations
from onerank.program import sources
from onerank.signature import code, patches
from onerank.signature.routes import Probe
from onerank.signature.walk import Walk

_MOST_WRAPPERS = 4  # that PyTorch puts around a rule


def read_rules(walk: Walk, what: sources.OperatorRules | sources.ShardingRules) -> None:
    if isinstance(what, sources.ShardingRules):
        tables = registrations.sharding_tables()
        walk.probes.append(Probe(lambda: [list(table.values()) for table in tables]))
        for op in filter(None, map(registrations.operator_named, what.operators)):
            for number, table in enumerate(tables):
                _visit_parts(walk, table.get(op), f"the sharding rule {number} of {op}")
    elif custom := registrations.operator_named(what.operator):
        walk.probes.append(Probe(functools.partial(registrations.rules_of, custom)))
        for name, rule in registrations.rules_of(custom).items():
            if isinstance(rule, str | types.BuiltinFunctionType):
                walk.visit(rule, f"the {name} of {custom}")
            else:
                _visit_parts(walk, rule, f"the {name} of {custom}")


def _visit_parts(walk: Walk, rule: Any, path: str) -> None:
    for number, part in enumerate(_foreign_parts(rule, _MOST_WRAPPERS)):
        walk.visit(part, f"{path}[{number}]")
        _read_globals(walk, part, set())


def _foreign_parts(value: Any, depth: int) -> Iterator[Any]:
    """What the application gave to PyTorch, from within PyTorch's wrappers."""
    if isinstance(value, functools.partial):
        inner = [value.func, *value.args, *value.keywords.values()]
        if patches.is_foreign(value.func):
            yield value
            return
    elif isinstance(value, torch.dtype) or patches.is_foreign(value):
        yield value
        return
    else:
        inner = [*registrations.held_by(value)]
        for cell in getattr(value, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # it is empty
                inner.append(cell.cell_contents)
    for each in inner if depth else ():
        yield from _foreign_parts(each, depth - 1)


def _read_globals(walk: Walk, function: Any, seen: set[types.FunctionType]) -> None:
    """Fake kernels and sharding rules run within an op, where a trace does not follow what is read."""
    if isinstance(function, types.FunctionType) and patches.is_foreign(function) and function not in seen:
        seen.add(function)
        if module := walk.name_of_namespace(function.__globals__):
            for name in (name for body in code.nested_code(function.__code__) for name in code.global_names(body)):
                walk.read(sources.Global(module, name))
                _read_globals(walk, function.__globals__.get(name), seen)
