"""Reads from Inductor's Python how much memory a region's kernels take at once."""

import ast
import math
from collections.abc import Mapping

import torch


def most_bytes(module: str, symbols: Mapping[str, int]) -> int:
    """Of all that its `call` allocates, with its results. `symbols` has the sizes that vary, by Inductor's names."""
    call = next(each for each in ast.parse(module).body if isinstance(each, ast.FunctionDef) and each.name == "call")
    statements = sorted((each for each in ast.walk(call) if isinstance(each, ast.stmt)), key=_place)
    held: dict[str, ast.Call] = {}  # the allocation behind each variable
    sizes: dict[ast.Call, int] = {}
    most = 0
    for each in statements:
        match each:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Name(maker), arguments) as made) if "empty_strided" in maker:
                shape, _, dtype = (eval(ast.unparse(e), {"torch": torch, "math": math}, symbols) for e in arguments[:3])
                held[name], sizes[made] = made, math.prod(shape) * dtype.itemsize
                most = max(most, sum(map(sizes.__getitem__, set(held.values()))))
            case ast.Assign([ast.Name(name)], ast.Name(other) | ast.Call(_, [ast.Name(other), *_])) if other in held:
                held[name] = held[other]
            case ast.Delete(targets):
                held = {name: made for name, made in held.items() if name not in map(ast.unparse, targets)}
    return most


def _place(statement: ast.stmt) -> tuple[int, int]:
    return statement.lineno, statement.col_offset
