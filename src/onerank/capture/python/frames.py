"""The operands of the instruction that a frame is about to run. Python shows a trace function everything but these.

They lie on the frame's stack, just after its variables, at a depth that follows from the bytecode.
"""

import ctypes
import dataclasses
import dis
import functools
import inspect
import itertools
import types
from _ctypes import Py_DECREF, Py_INCREF, PyObj_FromPtr
from typing import Any

_WORD = ctypes.sizeof(ctypes.c_void_p)
_DATA = object.__basicsize__ + _WORD  # where a frame object points to the interpreter's own frame
_BORROWED = 1  # from Python 3.14, the bit that marks a reference as not counted
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")


@dataclasses.dataclass(frozen=True)
class Handler:
    target: int  # the offset of its first instruction
    depth: int  # of the stack that it keeps


class Bytecode:
    def __init__(self, code: types.CodeType) -> None:
        self.code, whole = code, dis.Bytecode(code)
        self.steps = list(whole)
        self.index = {step.offset: at for at, step in enumerate(self.steps)}
        self.variables = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
        self._table = whole.exception_entries  # type: ignore[attr-defined]
        self.depths = self._depths()  # before each instruction that can be reached, by its offset

    def handler_at(self, offset: int) -> Handler | None:
        return next((Handler(each.target, each.depth) for each in self._table if each.start <= offset < each.end), None)

    def successors(self, step: dis.Instruction) -> list[tuple[dis.Instruction, bool]]:
        """Each with whether it is reached by a jump."""
        found = [] if step.opname in (*_ENDS, *_JUMPS) else [(self.steps[self.index[step.offset] + 1], False)]
        return [*found, (self.steps[self.index[step.argval]], True)] if step.opcode in dis.hasjrel else found

    def _depths(self) -> dict[int, int]:
        depths: dict[int, int] = {}
        unvisited = [(self.steps[self.index[each.target]], each.depth + each.lasti + 1) for each in self._table]
        unvisited.append((self.steps[0], 0))
        while unvisited:
            step, depth = unvisited.pop()
            if step.offset not in depths:
                depths[step.offset] = depth
                unvisited += [(after, depth + _effect(step, jumps)) for after, jumps in self.successors(step)]
        return depths


def _effect(step: dis.Instruction, jumps: bool) -> int:
    if step.opname == "RETURN_GENERATOR":  # it goes on with the value that is sent first
        return 1
    return dis.stack_effect(step.opcode, step.arg, jump=jumps)


@functools.lru_cache(4096)
def bytecode_of(code: types.CodeType) -> Bytecode:
    return Bytecode(code)


def _data_of(frame: types.FrameType) -> int:
    return ctypes.c_size_t.from_address(id(frame) + _DATA).value


def _find_variables(marker: object) -> int:
    """How far into the interpreter's frame its first variable lies."""
    data, offset = _data_of(inspect.currentframe()), 0  # type: ignore[arg-type]
    while ctypes.c_size_t.from_address(data + offset).value & ~_BORROWED != id(marker):
        offset += _WORD
    return offset


_VARIABLES = _find_variables(object())


class Stack:
    """Of a frame that is running. A slot holds an object only while it is below the present depth."""

    __slots__ = ("_words",)

    def __init__(self, frame: types.FrameType, bytecode: Bytecode) -> None:
        start = _data_of(frame) + _VARIABLES + bytecode.variables * _WORD
        self._words = (ctypes.c_size_t * frame.f_code.co_stacksize).from_address(start)

    def read(self, start: int, end: int) -> list[Any]:
        """Without the empty slots that go with a call."""
        return [PyObj_FromPtr(word & ~_BORROWED) for word in self._words[start:end] if word > _BORROWED]

    def replace(self, slot: int, value: Any) -> None:
        """Put `value` in the first slot from this one on that is not empty."""
        slot = next(at for at in itertools.count(slot) if self._words[at] > _BORROWED)
        old = self._words[slot]
        Py_INCREF(value)
        self._words[slot] = id(value)
        if not old & _BORROWED:
            Py_DECREF(PyObj_FromPtr(old))
