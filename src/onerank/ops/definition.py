"""What passes, the verifier and the loader may ask of an op."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("onerank", "DEF")


@dataclasses.dataclass(frozen=True, eq=False)
class Definition:
    """An op reads all of its operands. Each default is the cautious answer."""

    name: str  # stored programs call it by this, so it never changes
    kernel: Callable[..., Any] | None = dataclasses.field(default=None, repr=False)
    shape_rule: Callable[..., Any] | None = None  # like the kernel, on tensors that have no data
    takes_device: bool = False  # the kernel is given the rank's accelerator before its arguments
    is_pure: bool = False  # it need not run unless what it makes or writes is used
    keeps_order: bool = True  # it may use state that is not among its operands, such as a generator
    draws: bool = False
    writes: tuple[int, ...] = ()  # the positions of the arguments that it may write to, unless its schema tells
    is_fusible: bool = False  # into one of Inductor's kernels
    is_continuous: bool = False  # a small change in a float operand makes a small change in the result
    is_cheap: bool = False  # to compute again in the backward pass
    is_capturable: bool = False  # in a CUDA graph: given GPU tensors, it only launches work that their layouts decide
    workspace: float = 0  # what its kernel takes while it runs, as a share of the bytes of its operands and results
    needs_contiguous: bool = False  # its kernel copies any other operand

    def __str__(self) -> str:
        return self.name


FUNCTIONS: dict[str, Definition] = {}  # that a program calls by name
OPERATORS: dict[str, Definition] = {}  # in `torch.ops.onerank`


def define(name: str, kernel: Callable[..., Any] | None = None, **properties: Any) -> Definition:
    """An op that a program calls as a plain function."""
    FUNCTIONS[name] = Definition(name, kernel, **properties)
    return FUNCTIONS[name]


def define_operator(schema: str, kernel: Callable[..., Any], shape_rule: Callable[..., Any], **properties: Any) -> None:
    """An op that PyTorch's dispatcher knows, so that traced code can call it."""
    name = schema.partition("(")[0]
    _library.define(schema)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library.impl(name, shape_rule, "Meta")
    OPERATORS[name] = Definition(name, kernel, shape_rule, **{"is_pure": True, "keeps_order": False, **properties})
