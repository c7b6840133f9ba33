"""The errors that onerank raises."""

import copyreg
import functools
import sys
from typing import Any

RANK_AS_INDEX = (
    "Python needs the rank's own value here, as for a list index, so each rank compiles a program of its own. For one "
    "program, index a tensor instead: `parts = x.new_zeros(world_size, *x.shape); parts[rank] = x`."
)


class Error(RuntimeError):
    """The base of every error that onerank raises."""

    concerns_peers = True  # and they have yet to be told


class Refusal(Error):
    """The step does something that cannot be compiled faithfully."""

    has_line = False

    def at(self, line: str) -> "Refusal":
        """Start the message with the user's line, unless it has one."""
        if line and not self.has_line:
            self.args, self.has_line = (f"{line}: {self}",), True
        return self


class OverBudgetError(Error):
    """No plan meets the `memory_budget` for this rank's call."""

    concerns_peers = False  # as for a bad batch


class ArtifactError(Error):
    """An artifact cannot be read: it is damaged or too large."""


class NewerFormatError(ArtifactError):
    """An artifact is of a format version that this release does not know."""


class _Combined(type):
    """The type of a class that is both an `Error` and another's. A DataLoader's worker pickles the class itself."""


def error_like(kind: str, message: str) -> Error:
    """An `Error` that is also of the exception class `kind`, so that a caller's `except` works as in eager."""
    return _class_like(kind)(message)


def _class_like(kind: str) -> type[Error]:
    module, _, name = kind.partition(":")
    original = getattr(sys.modules.get(module), name, None)
    if not isinstance(original, type) or not issubclass(original, Exception) or issubclass(Error, original):
        return Error
    return original if issubclass(original, Error) else _combined_with(original)  # type: ignore[arg-type]


@functools.cache
def _combined_with(original: type[Exception]) -> type[Error]:
    members = {"__init__": Exception.__init__, "__str__": Exception.__str__, "__reduce__": _reduce}
    metaclass: Any = _Combined if type(original) is type else type(original)
    try:
        return metaclass(original.__name__, (Error, original), members | {"__module__": __name__})
    except TypeError:  # the class cannot be combined with another
        return Error


def _reduce(error: Error) -> tuple[object, ...]:
    """Such a class has no name that pickle could find."""
    return error_like, (kind_of(error), str(error)), vars(error)


def kind_of(error: BaseException) -> str:
    """The name by which `error_like` finds this error's class, in any process."""
    return _name_of(type(error))


def _name_of(kind: type) -> str:
    if len(kind.__bases__) == 2 and kind.__bases__[0] is Error:
        kind = kind.__bases__[1]
    return f"{kind.__module__}:{kind.__name__}"


def _reduce_class(kind: type) -> Any:
    return _class_like, (_name_of(kind),)


copyreg.pickle(_Combined, _reduce_class)
