"""Temporary overrides, all undone on exit. Other threads go on seeing stock behaviour."""

import contextlib
import functools
import inspect
import itertools
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

Function = Callable[..., Any]
_INHERITED = object()
_OWN_FILE = inspect.getfile(lambda: None)
_SWITCH = "Overrides.switch.<locals>.switch"


class _Suspension(threading.local):
    active = False


_suspension = _Suspension()


@contextlib.contextmanager
def stock(suspend: bool = True) -> Iterator[None]:
    """Run the block with the stock version of every overridden function, or, within such a block, with ours."""
    before, _suspension.active = _suspension.active, suspend
    try:
        yield
    finally:
        _suspension.active = before


_FORWARDING = """
def enclosing({cells}):
    def forward(*args, _onerank_target, **kwargs):
        return _onerank_target(*args, **kwargs)
        return [{cells}]
"""


@functools.cache
def _forwarding_code(cells: int) -> types.CodeType:
    """Code that only calls its target, for a function whose closure has so many cells."""
    module = compile(_FORWARDING.format(cells=", ".join(f"cell{n}" for n in range(cells))), _OWN_FILE, "exec")
    (enclosing,) = (each for each in module.co_consts if isinstance(each, types.CodeType))
    return next(each for each in enclosing.co_consts if isinstance(each, types.CodeType))


def unswitched(value: Any) -> Any:
    """What an attribute holds when it is not overridden."""
    while isinstance(value, types.FunctionType) and value.__code__.co_qualname == _SWITCH:
        value = value.original  # type: ignore[attr-defined]
    return value


def stock_code(function: types.FunctionType) -> types.CodeType:
    """A function's own code, even while it is overridden."""
    target = (function.__kwdefaults__ or {}).get("_onerank_target")
    return stock_code(target.original) if target else function.__code__


def caller() -> types.FrameType:
    """From within a replacement, the frame that called the overridden function."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    outer = itertools.dropwhile(lambda frame: frame.f_code.co_qualname != _SWITCH, frames)
    return next(frame for frame in outer if frame.f_code.co_filename != _OWN_FILE)


def _completed(args: tuple[Any, ...], kwargs: dict[str, Any], original: Any, replacement: Any) -> tuple[Any, ...]:
    """Move the replacement's required arguments out of `kwargs`, where they have the original's names."""
    theirs, ours = (getattr(each, "__code__", None) for each in (inspect.unwrap(original), replacement))
    if not (theirs and ours):
        return args
    required = ours.co_argcount - len(replacement.__defaults__ or ()) - inspect.ismethod(replacement)
    missing = theirs.co_varnames[: theirs.co_argcount][len(args) : required]
    return *args, *(kwargs.pop(name) for name in itertools.takewhile(kwargs.__contains__, missing))


def by_position(replacement: Function, original: Function) -> Function:
    """The replacement, for callers that pass its required arguments under the original's names."""

    def call(*args: Any, **kwargs: Any) -> Any:
        args = _completed(args, kwargs, original, replacement) if kwargs else args
        return replacement(*args, **kwargs)

    return call


def class_called_as(kind: type, constructor: Function) -> type:
    """A class that passes for the native class `kind`, whose own constructor cannot be overridden."""

    class Constructing(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return constructor(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, kind)

    return Constructing(kind.__name__, (kind,), {})


class Overrides(contextlib.ExitStack):
    """A stack of overrides."""

    def __init__(self) -> None:
        super().__init__()
        self.switches: dict[int, Function] = {}  # by the original's id, for code that has imported that by name

    def attribute(self, owner: Any, name: str, value: Any) -> None:
        """Set an existing attribute of a class, module or object."""
        getattr(owner, name)  # a name that has moved must fail here, not be created unnoticed
        before = vars(owner).get(name, _INHERITED)
        setattr(owner, name, value)
        if before is _INHERITED:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, before)

    def method(self, owner: Any, name: str, replacement: Function) -> Function:
        """Replace a callable that is always looked up on `owner`, and return the original."""
        original = getattr(owner, name)
        switch = self.switch(replacement, original)
        static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        if isinstance(owner, types.ModuleType):
            self.switches[id(original)] = switch
        self.attribute(owner, name, staticmethod(switch) if static else switch)
        return original

    def function(self, owner: Any, name: str, replacement: Function) -> Function:
        """Replace a Python function under every name that it was imported as, and return the original."""
        function = getattr(owner, name)
        code, keywords = function.__code__, function.__kwdefaults__
        original = types.FunctionType(code, function.__globals__, name, function.__defaults__, function.__closure__)
        original.__kwdefaults__ = keywords
        self.callback(setattr, function, "__kwdefaults__", keywords)
        self.callback(setattr, function, "__code__", code)  # first, since another thread may call it in between
        function.__kwdefaults__ = {**(keywords or {}), "_onerank_target": self.switch(replacement, original)}
        function.__code__ = _forwarding_code(len(code.co_freevars))
        return original

    def switch(self, replacement: Function, original: Function) -> Function:
        """A function that calls `replacement` on this thread until exit, and otherwise `original`."""
        by_thread = {threading.get_ident(): replacement}
        self.callback(by_thread.clear)  # a module that is first imported meanwhile may keep the switch

        def switch(*args: Any, **kwargs: Any) -> Any:
            if (ours := by_thread.get(threading.get_ident())) is None or _suspension.active:
                return original(*args, **kwargs)
            if kwargs:
                args = _completed(args, kwargs, original, ours)
            return ours(*args, **kwargs)

        functools.update_wrapper(switch, original, ("__module__", "__name__", "__qualname__"), ())
        switch.original = original  # type: ignore[attr-defined]
        return switch


def log_with_stock_functions(overrides: Overrides) -> None:
    """PyTorch's logs ask for the rank, and must get a plain number."""
    from torch._logging import _internal

    def unpatched(override: Callable[..., Function], owner: Any, name: str) -> None:
        original: Function = override(owner, name, stock()(lambda *args, **kwargs: original(*args, **kwargs)))

    unpatched(overrides.function, _internal, "trace_structured")
    unpatched(overrides.method, _internal.TorchLogsFormatter, "format")


def override_imports(overrides: Overrides, context: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
    """Load each module that is first imported meanwhile within `context`."""

    def load(*args: Any) -> Any:
        with context():
            return original(*args)

    original = overrides.method(sys.modules["_frozen_importlib"], "_find_and_load", load)
