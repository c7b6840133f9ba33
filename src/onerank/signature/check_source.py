"""Builds a Python function of assignments and conditions, which returns None at the first condition that fails."""

import functools
import itertools
import types
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch

from onerank.signature.code import user_line_of

_TEMPLATE = """
def check(args, kwargs):
    numbers = {{}}
    try:
        {}
    except Exception as error:  # as for a sequence of another length
        if error.__traceback__.tb_next and user_line_of(error):  # which a signal's handler may have raised
            raise
"""


class CheckSource:
    """Every value enters by a name, so none of the user's text becomes code, and like calls share their bytecode."""

    def __init__(self) -> None:
        self.references: list[weakref.ref[Any]] = []
        self._lines: list[str] = []
        self._conditions: list[str] = []
        self._constants: dict[str, Any] = {}
        self._names: dict[int, str] = {}  # of the constants, by their ids
        self._count = itertools.count()

    def constant(self, value: Any) -> str:
        if id(value) not in self._names:
            self._names[id(value)] = name = f"c{len(self._names)}"
            self._constants[name] = value
        return self._names[id(value)]

    def weakly(self, value: Any) -> str:
        """A name for an object that this need not keep alive. PyTorch cannot swap a tensor with a weak reference."""
        if not type(value).__weakrefoffset__ or issubclass(type(value), torch.Tensor):
            return self.constant(value)
        self.references.append(reference := weakref.ref(value))
        variable = self.variable(f"{self.constant(reference)}()")
        self.require(f"{variable} is not None")
        return variable

    def variable(self, expression: str) -> str:
        if expression.isidentifier():
            return expression
        self.add(f"{(name := f'v{next(self._count)}')} = {expression}")
        return name

    def unpacked(self, expression: str, length: int, lasting: Collection[int]) -> list[str]:
        """Only the names at the `lasting` positions outlive the next statement. A large frame is slow to make."""
        names = [f"v{next(self._count)}" if at in lasting else f"t{at}" for at in range(length)]
        self.add(f"[{', '.join(names)}] = {expression}")
        return names

    def require(self, condition: str) -> None:
        self._conditions.append(condition)

    def add(self, statement: str) -> None:
        if self._conditions:
            self._lines.append(f"if not ({' and '.join(self._conditions)}): return None")
            self._conditions.clear()
        self._lines.append(statement)

    def function(self) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
        """Its statements have `args`, `kwargs` and the dict `numbers`."""
        # A copy, since the interpreter specialises bytecode for one dict of globals.
        code = _compiled(_TEMPLATE.format("\n        ".join(self._lines))).replace()
        return types.FunctionType(code, self._constants | {"__name__": __name__, "user_line_of": user_line_of})


@functools.lru_cache(64)
def _compiled(source: str) -> types.CodeType:
    module = compile(source, "<onerank check>", "exec")
    return next(each for each in module.co_consts if isinstance(each, types.CodeType))
