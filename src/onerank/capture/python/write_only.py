"""Stands for a list, dict or set that the step does not read whole. Its contents then stay out of the program's guards.

The step may add to it, and use the one item that an input number selects. A list may also be asked for its length,
which is then an input, and for what the step has added. On any other use the step is traced again, with a true copy.
"""

import collections.abc
import dataclasses
import dis
import inspect
import re
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn

import torch

from onerank._torch.trees import stop_flattening
from onerank.signature import code
from onerank.signature.holders import ABSENT, Selected
from onerank.signature.walk import Walk

_WRITES = frozenset({"add", "append", "appendleft", "clear", "extend", "update"})


class WasRead(BaseException):
    """The step reads the container after all, so it must be traced again."""


@dataclasses.dataclass(frozen=True)
class Callbacks:
    on_write: Callable[[str, tuple[Any, ...], dict[str, Any]], None]
    on_read: Callable[[], None]
    item: Callable[[torch.SymInt], Any]  # gives `ABSENT` unless a program can be guarded by that item alone
    length: Callable[[], Any] | None


class WriteOnly:
    __slots__ = ("_added", "_first_length", "_is_rearranged", "_is_selected", "_item", "_uses", "kind", "written")

    def __init__(self, kind: type, uses: Callbacks) -> None:
        self.kind, self._uses, self._first_length = kind, uses, uses.length
        self._added: list[Any] = []
        self.written: list[Any] = []  # the arguments of all writes
        self._item: Any = ABSENT  # what the step has put in the selected item's place
        self._is_selected = False
        self._is_rearranged = False  # by a write that may have moved or replaced that item

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`. Code that asks by name, as `json` does, has found that it is not what it says."""
        frame: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        return self._read() if dis.opname[frame.f_code.co_code[frame.f_lasti]] == "LOAD_ATTR" else self.kind

    def length(self) -> Any:
        return self._first_length() + len(self._added) if self._first_length else self._read()

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self.kind, name):
            raise AttributeError(f"{self.kind.__name__!r} object has no attribute {name!r}")
        if name not in _WRITES:
            return self._read if callable(getattr(self.kind, name)) else self._read()

        def write(*args: Any, **kwargs: Any) -> None:
            if name in ("extend", "update"):  # what they take may be a generator, or change later
                args = tuple(map(dict if issubclass(self.kind, dict) else list, args))
            if self.kind is list:
                getattr(self._added, name)(*args, **kwargs)
                self._first_length = int if name == "clear" else self._first_length
            self._is_rearranged = True
            self._write(name, args, kwargs)

        return write

    def __setitem__(self, key: Any, value: Any) -> None:
        if issubclass(self.kind, dict) and not self._is_selected:
            self._is_rearranged = True
        else:
            self._selected(key)
            self._item = value
        self._write("__setitem__", (key, value), {})

    def _write(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.written += args, kwargs
        self._uses.on_write(method, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self._added[key] if type(key) is int and -len(self._added) <= key < 0 else self._selected(key)

    def _selected(self, key: Any) -> Any:
        if type(key) is not torch.SymInt or self._is_rearranged or (first := self._uses.item(key)) is ABSENT:
            self._read()
        self._is_selected = True
        return first if self._item is ABSENT else self._item

    def __bool__(self) -> bool:
        return bool(self._added) or bool(self.length() > 0)

    def __iadd__(self, items: Any) -> "WriteOnly":  # type: ignore[misc]
        self.extend(items)
        return self

    def _read(self, *_: Any, **__: Any) -> NoReturn:
        self._uses.on_read()
        raise WasRead

    __len__ = __iter__ = __reversed__ = __delitem__ = __contains__ = __repr__ = __reduce_ex__ = __sizeof__ = _read
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _read
    __or__ = __ror__ = __and__ = __rand__ = __xor__ = __rxor__ = _read


@collections.abc.Sequence.register  # so that a `match` statement goes on to read it
class WriteOnlySequence(WriteOnly):
    __slots__ = ()


@collections.abc.Mapping.register
class WriteOnlyMapping(WriteOnly):
    __slots__ = ()


stop_flattening(WriteOnlySequence, WriteOnly._read)
stop_flattening(WriteOnlyMapping, WriteOnly._read)


def write_only(kind: type, uses: Callbacks) -> WriteOnly:
    return (WriteOnly if kind is set else WriteOnlyMapping if issubclass(kind, dict) else WriteOnlySequence)(kind, uses)


def indexed_containers(walk: Walk, paths: Collection[str], keys: Collection[int]) -> set[str]:
    """A guess at those of which the step uses only the item at one of the keys, by the names that it subscripts."""
    bodies = (nested for body in (walk.hashed if keys else ()) for nested in code.nested_code(body))
    names = {name for body in bodies for name in _subscripted_by_variables(body)}
    named = (path for path in paths if re.split(r"\W+", path.strip("]'>"))[-1] in names)
    return {path for path in named if any(Selected(walk.objects[path], key).item is not ABSENT for key in keys)}


def _subscripted_by_variables(body: types.CodeType) -> Iterator[str]:
    """Each `name` in `name[variable]` or `name[variable.attribute]`."""
    loads: list[tuple[bool, Any]] = []  # the latest ones: whether each is of an attribute, and its name
    for each in dis.get_instructions(body):
        if each.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_ATTR")):
            names = each.argval if isinstance(each.argval, tuple) else [each.argval]
            loads += [(each.opname == "LOAD_ATTR", name) for name in names]
        elif each.opname != "EXTENDED_ARG":
            starts = [at for at, (is_attribute, _) in enumerate(loads) if not is_attribute]
            if (each.opname.endswith("_SUBSCR") or each.argrepr == "[]") and starts and starts[-1]:
                yield loads[starts[-1] - 1][1]
            loads = []
