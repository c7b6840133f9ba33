"""Shows each call, operator and attribute of the step's Python to those that watch it, just before it runs."""

import dataclasses
import dis
import enum
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, Protocol

from onerank.capture.python.frames import Bytecode, Stack, bytecode_of


class Kind(enum.Enum):
    """With the operands, from the bottom of the stack."""

    CALL = "the callee, then its arguments"
    ATTRIBUTE = "the owner"
    SET_ATTRIBUTE = "the value unless it is deleted, and the owner"
    OPERATOR = "left and right"
    COMPARE = "the two sides"
    CONTAINS = "the item and the container"
    IS = "the two objects"
    ITEM = "the container, and the key or the ends of a slice"
    ITERATE = "the iterable"
    HASH = "the members of a new set, or what is added to one"
    PAIRS = "keys and values of a dict, in turn"
    FORMAT = "the value, and its spec if it has one"
    MATCH = "the subject, the class and its attributes' names"


_NATIVE = (types.MethodDescriptorType, types.WrapperDescriptorType)
_CALLS = ("PRECALL" if "PRECALL" in dis.opmap else "CALL", "CALL_KW", "CALL_FUNCTION_EX")
_KINDS: dict[str, tuple[Kind, int | None]] = {  # with how many operands count; None for all that it takes
    **dict.fromkeys(_CALLS, (Kind.CALL, None)),
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "BEFORE_WITH", "LOAD_SPECIAL"), (Kind.ATTRIBUTE, 1)),
    "STORE_ATTR": (Kind.SET_ATTRIBUTE, 2),
    "DELETE_ATTR": (Kind.SET_ATTRIBUTE, 1),
    "BINARY_OP": (Kind.OPERATOR, 2),
    "COMPARE_OP": (Kind.COMPARE, 2),
    "CONTAINS_OP": (Kind.CONTAINS, 2),
    "IS_OP": (Kind.IS, 2),
    **dict.fromkeys(("BINARY_SUBSCR", "STORE_SUBSCR", "DELETE_SUBSCR"), (Kind.ITEM, 2)),
    **dict.fromkeys(("BINARY_SLICE", "STORE_SLICE"), (Kind.ITEM, 3)),
    **dict.fromkeys(
        ("GET_ITER", "GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND"), (Kind.ITERATE, 1)
    ),
    **dict.fromkeys(("SET_ADD", "SET_UPDATE"), (Kind.HASH, 1)),
    "BUILD_SET": (Kind.HASH, None),
    "BUILD_MAP": (Kind.PAIRS, None),
    "MAP_ADD": (Kind.PAIRS, 2),
    **dict.fromkeys(("FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE"), (Kind.FORMAT, None)),
    "MATCH_CLASS": (Kind.MATCH, 3),
}


@dataclasses.dataclass(frozen=True, slots=True)
class Instruction:
    kind: Kind
    name: str
    detail: Any  # an attribute's name, an operator's sign, a format's conversion, or a call's keywords
    start: int  # its operands' slots
    end: int
    offsets: range  # at which the frame stands while it runs
    drops_result: bool


@functools.lru_cache(4096)
def _instructions_of(code: types.CodeType) -> dict[int, Instruction]:
    """By the offset at which each is announced, which is that of its first prefix."""
    bytecode, found, first = bytecode_of(code), {}, None
    for at, step in enumerate(bytecode.steps):
        first = step.offset if first is None else first
        if step.opname in _KINDS and step.offset in bytecode.depths:
            found[first] = _instruction(bytecode, at, first)
        first = first if step.opname == "EXTENDED_ARG" else None
    return found


def _instruction(bytecode: Bytecode, at: int, first: int) -> Instruction:
    step, steps = bytecode.steps[at], bytecode.steps
    (kind, count), detail = _KINDS[step.opname], step.argval
    count = 1 - dis.stack_effect(step.opcode, step.arg) if count is None else count
    following = [each for each in steps[at + 1 : at + 6] if each.opname != "EXTENDED_ARG"]
    if step.opname == "PRECALL":  # Python 3.11 makes a call in two instructions
        count, following = count + 1, following[1:]
    if kind is Kind.CALL:
        before = next(each for each in reversed(steps[max(at - 4, 0) : at]) if each.opname != "EXTENDED_ARG")
        detail = bytecode.code.co_consts[before.arg or 0] if before.opname == "KW_NAMES" else ()
    elif kind is Kind.OPERATOR:
        kind, detail = Kind.ITEM if step.argrepr == "[]" else kind, step.argrepr.removesuffix("=")
    elif kind is Kind.FORMAT:
        detail = ("", "s", "r", "a")[(step.arg or 0) & 3]
    end, offsets = bytecode.depths[step.offset], range(first, following[0].offset)
    return Instruction(kind, step.opname, detail, end - count, end, offsets, following[0].opname == "POP_TOP")


@dataclasses.dataclass(slots=True)
class Use:
    """An instruction that is about to run."""

    follower: "Follower"
    instruction: Instruction
    operands: list[Any]

    def replace(self, position: int, value: Any) -> None:
        self.follower.stack.replace(self.instruction.start + position, value)


@dataclasses.dataclass(slots=True)
class PythonCall:
    """Seen through bound methods, `partial` and `__call__`, so that `args` starts with the owner of a method."""

    use: Use
    function: Any
    args: list[Any]
    keywords: dict[str, Any]

    def redirect(self, wrapper: Callable[..., Any]) -> None:
        """Have `wrapper(function, *args, **keywords)` called instead."""
        use, callee = self.use, self.use.operands[0]

        def redirected(*args: Any, **keywords: Any) -> Any:
            call = _resolved(PythonCall(use, callee, list(args), keywords))
            return wrapper(call.function, *call.args, **call.keywords)

        use.replace(0, redirected)


def call_of(use: Use) -> PythonCall:
    (function, *args), names = use.operands, use.instruction.detail
    if use.instruction.name == "CALL_FUNCTION_EX":
        keywords = dict(args[1]) if len(args) > 1 and type(args[1]) is dict else {}
        args = list(args[0]) if issubclass(type(args[0]), list | tuple) else args[:1]  # a generator must stay unread
    else:
        names = args.pop() if use.instruction.name == "CALL_KW" else names
        keywords = {name: args.pop() for name in reversed(names)}
    return _resolved(PythonCall(use, function, args, keywords))


def _resolved(call: PythonCall) -> PythonCall:
    while (kind := type(function := call.function)) is not types.FunctionType:
        if kind is types.MethodType:
            call.function, call.args = function.__func__, [function.__self__, *call.args]
        elif kind is functools.partial:
            call.function, call.args = function.func, [*function.args, *call.args]
            call.keywords = function.keywords | call.keywords
        elif kind in (types.BuiltinMethodType, types.MethodWrapperType):
            owner, name = function.__self__, function.__name__
            methods = (vars(base).get(name) for base in type(owner).__mro__)  # `super()` may have skipped some
            if owner is not None and (method := next((each for each in methods if type(each) in _NATIVE), None)):
                call.function, call.args = method, [owner, *call.args]
            break
        elif type(method := look_up(kind, "__call__")) is types.FunctionType and not issubclass(kind, type):
            call.function, call.args = method, [function, *call.args]
        else:
            break
    return call


def look_up(kind: type, name: str) -> Any:
    """Without running any of the class's code."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


class Watcher(Protocol):
    def before(self, use: Use) -> None: ...

    def on_return(self, frame: types.FrameType, value: Any) -> None: ...


class Follower:
    """Its `trace` is the trace function of one frame. `on_event` gets all events but those of instructions."""

    __slots__ = ("_instructions", "_on_event", "_watcher", "running", "stack", "takes_numbers", "takes_text")

    def __init__(self, frame: types.FrameType, watcher: Watcher, on_event: Callable[..., Any]) -> None:
        self._instructions, self._watcher, self._on_event = _instructions_of(frame.f_code), watcher, on_event
        self.stack = Stack(frame, bytecode_of(frame.f_code))
        self.running = range(0)  # the offsets of the last instruction that was shown
        self.takes_text = self.takes_numbers = True  # whether that may meet stand-ins which are made while it runs
        frame.f_trace, frame.f_trace_opcodes, frame.f_trace_lines = self.trace, True, sys.version_info >= (3, 13)

    def trace(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if event != "opcode":
            frame.f_trace_opcodes = True  # from Python 3.13, another frame of the same code may have turned it off
            self._on_event(frame, event, argument)
            if event == "return":
                self._watcher.on_return(frame, argument)
                frame.f_trace = None  # a generator may go on when the trace has ended
        elif instruction := self._instructions.get(frame.f_lasti):
            self.running, self.takes_text, self.takes_numbers = instruction.offsets, True, True
            self._watcher.before(Use(self, instruction, self.stack.read(instruction.start, instruction.end)))


def announce_instructions() -> None:
    """Python 3.12 does so only if some frame has asked for it before `settrace` is called."""
    inspect.currentframe().f_trace_opcodes = True  # type: ignore[union-attr]


def follower_of(frame: types.FrameType | None) -> Follower | None:
    owner = getattr(frame and frame.f_trace, "__self__", None)
    return owner if type(owner) is Follower else None
