"""How a walk came by each value, so that the fast path can go the same way through another call."""

import dataclasses
from collections.abc import Callable
from typing import Any

from onerank.signature.holders import Fields, Measured, Selected


@dataclasses.dataclass(eq=False, slots=True)
class Computed:
    """The holder of what a function gives for `owner`. With no owner the function takes no argument."""

    owner: Any


@dataclasses.dataclass(eq=False, slots=True)
class Link:
    holder: Any
    key: Any  # for a `Computed` holder, the function
    value: Any
    path: str  # empty if the value only leads to others

    @property
    def owner(self) -> Any:
        if not isinstance(self.holder, Fields | Computed):
            return self.holder
        owner = self.holder.owner
        return owner.container if type(owner) in (Measured, Selected) else owner


@dataclasses.dataclass(eq=False, slots=True)
class Probe:
    """A function whose result must stay equal. It may hold nothing of the call's, and so is given its subject."""

    function: Callable[..., Any]
    subject: Any = None

    def result(self) -> Any:
        return self.function() if self.subject is None else self.function(self.subject)
