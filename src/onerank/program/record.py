"""Frozen dataclasses that share their methods. Generating those for each class would be a third of a warm start."""

import dataclasses
from typing import Any, NoReturn, TypeVar, dataclass_transform

T = TypeVar("T")


def _init(self: Any, *args: Any, **kwargs: Any) -> None:
    vars(self).update(zip(self.__match_args__, args), **kwargs)
    if len(args) + len(kwargs) != len(self.__match_args__) or vars(self).keys() != self.__dataclass_fields__.keys():
        raise TypeError(f"a {type(self).__name__} has the fields {self.__match_args__}")


def _values(self: Any) -> tuple[Any, ...]:
    return tuple(map(vars(self).get, self.__match_args__))


def _frozen(self: Any, name: str, *_: Any) -> NoReturn:
    raise dataclasses.FrozenInstanceError(name)


_METHODS = {
    "__init__": _init,
    "__eq__": lambda self, other: type(self) is type(other) and vars(self) == vars(other),
    "__hash__": lambda self: hash(_values(self)),
    "__repr__": lambda self: f"{type(self).__name__}{_values(self)}",
    "__setattr__": _frozen,
    "__delattr__": _frozen,
}


@dataclass_transform(frozen_default=True)
def record(kind: type[T]) -> type[T]:
    """No field may have a default."""
    kind.__doc__ = kind.__doc__ or kind.__name__  # or else one would be generated
    for name, method in _METHODS.items():
        setattr(kind, name, method)
    return dataclasses.dataclass(init=False, repr=False, eq=False)(kind)
