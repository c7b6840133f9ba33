"""Stands for a list, dict or set that the step only adds to. Its contents then stay out of the program's guards."""

from collections.abc import Callable
from typing import Any, NoReturn

_WRITES = frozenset({"add", "append", "appendleft", "clear", "extend", "update"})


class WasRead(BaseException):
    """The step reads the container after all, so it must be traced again."""


class WriteOnly:
    """A list may also be asked for its length, which is then an input, and for what the step has added to it."""

    __slots__ = ("_added", "_first_length", "_kind", "_on_read", "_on_write")

    def __init__(
        self, kind: type, on_write: Callable[..., None], on_read: Callable[[], None], length: Callable[[], Any] | None
    ) -> None:
        self._kind, self._on_write, self._on_read, self._first_length = kind, on_write, on_read, length
        self._added: list[Any] = []

    def length(self) -> Any:
        return self._first_length() + len(self._added) if self._first_length else self._read()

    def __getattr__(self, name: str) -> Any:
        if name not in _WRITES or not hasattr(self._kind, name):
            self._read()

        def write(*args: Any, **kwargs: Any) -> None:
            if name in ("extend", "update"):  # what they take may be a generator, or change later
                args = tuple(dict(each) if isinstance(each, dict) else list(each) for each in args)
            self._on_write(name, args, kwargs)
            if self._kind is list:
                getattr(self._added, name)(*args)
                self._first_length = int if name == "clear" else self._first_length

        return write

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._kind is list:  # it may replace what the step has added
            self._read()
        self._on_write("__setitem__", (key, value), {})

    def __getitem__(self, key: Any) -> Any:
        return self._added[key] if type(key) is int and -len(self._added) <= key < 0 else self._read()

    def __bool__(self) -> bool:
        return bool(self._added) or bool(self.length() > 0)

    def __iadd__(self, items: Any) -> "WriteOnly":  # type: ignore[misc]
        self.extend(items)
        return self

    def _read(self, *_: Any, **__: Any) -> NoReturn:
        self._on_read()
        raise WasRead

    __len__ = __iter__ = __reversed__ = __delitem__ = __contains__ = _read
    __repr__ = __eq__ = __add__ = __radd__ = __mul__ = __or__ = __ror__ = __reduce_ex__ = _read
