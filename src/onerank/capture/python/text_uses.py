"""All that a step may do with text that holds a traced value: lengthen it, store it, pass it on and write it out."""

import dataclasses
import io
import itertools
import re
import string
from collections.abc import Iterable
from typing import Any

import torch

from onerank._torch import symbols as symbolic
from onerank.capture.python.callees import Handling, handling_of
from onerank.capture.python.instructions import Kind, PythonCall, Use
from onerank.capture.python.text import Texts
from onerank.capture.python.write_only import WriteOnly

_PERCENT_FIELD = re.compile(r"%(?:\(([^()]*)\))?([-+ #0]*\d*(?:\.\d*)?[hlL]?[a-zA-Z%])")
_OF_WHOLE_BUFFERS = frozenset(
    map(id, (io.StringIO.getvalue, io.StringIO.close, io.StringIO.flush, io.StringIO.__enter__))
)
_TRACED = (*symbolic.SYMBOLIC, torch.Tensor)


class TextUses:
    def __init__(self, texts: Texts) -> None:
        self._texts = texts

    def check(self, use: Use) -> None:
        """Of any instruction. Of a call, only that it does not unpack text."""
        kind, operands = use.instruction.kind, use.operands
        if kind is Kind.CALL:
            self._shallow(operands[1:2] if use.instruction.name == "CALL_FUNCTION_EX" else ())
        elif kind is Kind.FORMAT:
            self._format(use)
        elif kind is Kind.OPERATOR:
            self._operator(use)
        elif kind is Kind.ITERATE:
            self._shallow(operands)
        elif kind is Kind.ITEM:
            self._shallow(operands[:1])
            if use.instruction.name.startswith("STORE") and (len(operands) > 2 or type(operands[1]) is slice):
                self._shallow(use.follower.stack.read(use.instruction.start - 1, use.instruction.start))
            self._deep(() if issubclass(type(operands[0]), WriteOnly) else operands[1:])
        elif kind is Kind.PAIRS:
            self._deep(operands[::2])
        elif kind in (Kind.COMPARE, Kind.CONTAINS, Kind.HASH):
            use.follower.takes_text = False
            is_by_key = kind is Kind.CONTAINS and issubclass(type(operands[1]), dict | set | frozenset)
            self._deep(operands[:1] if is_by_key else operands)

    def check_call(self, call: PythonCall, function: Any) -> None:
        """Of a callee that is not followed."""
        handling, args = handling_of(function), call.args
        if _is_write(call, function):
            handling = Handling.KEEPS if call.use.instruction.drops_result else Handling.INSPECTS  # it gives a length
        elif args and type(args[0]) is io.StringIO and id(function) not in _OF_WHOLE_BUFFERS:
            self._deep([] if args[0].closed else [args[0].getvalue()])
        if handling is Handling.ITERATES and (_makes_keys(function, args) or _has_unseen_operands(call)):
            handling = Handling.INSPECTS
        if handling is Handling.INSPECTS:
            call.use.follower.takes_text = False
            self._deep([*args, *call.keywords.values()])
        elif handling is Handling.ITERATES:
            self._shallow(args[1:] if function is str.join else args)
        elif handling is Handling.LOOKS_UP:
            self._deep(args[1:2])
        elif function is str.format and args:
            self._fields(call)
        elif function is format and args:
            self._shown(args[0], "", args[1] if args[1:] else "")
        elif handling is Handling.SHOWS:
            for each in args:
                self._shown(each, "r" if function is repr else "s", "")

    def _deep(self, values: Iterable[Any]) -> None:
        self._texts.reject(self._texts.within(values))

    def _shallow(self, values: Iterable[Any]) -> None:
        self._deep(each for each in values if issubclass(type(each), str))

    def _shown(self, value: Any, conversion: str, spec: Any) -> bool:
        """For `{value!conversion:spec}`. Says whether text that `value` makes meanwhile is left as it is."""
        self._deep([spec])
        if spec or conversion == "a":
            self._deep([value])
        elif conversion == "r" or not issubclass(type(value), str):
            tokens = self._texts.within(_shown_parts(value, conversion))
            self._texts.reject([each for each in tokens if not each.survives_repr])
        return conversion != "a" and not (conversion and spec)

    def _format(self, use: Use) -> None:
        value, spec = *use.operands[:1], "".join(use.operands[1:])
        use.follower.takes_text = self._shown(value, use.instruction.detail, spec)

    def _fields(self, call: PythonCall) -> None:
        template, *args = call.args
        self._deep([template])
        try:
            fields = [field for _, *field in string.Formatter().parse(template) if field[0] is not None]
        except (TypeError, ValueError):  # as the call will say
            return
        values, numbers = {**{str(at): each for at, each in enumerate(args)}, **call.keywords}, itertools.count()
        for name, spec, conversion in fields:
            name = name or str(next(numbers))
            if name not in values or "{" in (spec or ""):  # it takes an attribute, an item, or its spec from another
                self._deep(values.values())
                call.use.follower.takes_text &= "{" not in (spec or "") and not conversion
            else:
                call.use.follower.takes_text &= self._shown(values[name], conversion or "", spec)

    def _operator(self, use: Use) -> None:
        (left, right), sign = use.operands, use.instruction.detail
        if sign == "%" and issubclass(type(left), str):
            self._deep([left])
            if type(left) is str and "%" not in _PERCENT_FIELD.sub("", left):
                use.replace(0, _Template(left, self))
            else:
                use.follower.takes_text = False
                self._deep([right])
        elif sign in ("&", "|", "-", "^") and not (issubclass(type(left), dict) and issubclass(type(right), dict)):
            use.follower.takes_text = False
            self._deep(use.operands)
        elif (sign, type(left), type(right)) not in (("+", str, str), ("*", str, int), ("*", int, str)):
            self._shallow(use.operands)

    def percent_field(self, spec: str, value: Any) -> str:
        if isinstance(value, _TRACED):
            return self._texts.text_of(value, "%", spec)
        self._shown(value, spec[-1], "")
        with self._texts.for_output():
            text = spec % (value,)
        self._deep([text] if spec not in ("%s", "%r") else ())
        return text


@dataclasses.dataclass(frozen=True)
class _Template:
    """Takes the place of the text on the left of `%`, which would ask each number for its value."""

    text: str
    uses: TextUses

    def __mod__(self, right: Any) -> str:
        fields = [found for found in _PERCENT_FIELD.findall(self.text) if found[1] != "%"]
        values = list(right) if isinstance(right, tuple) else [right]
        if fields and all(name for name, _ in fields):
            values = [right[name] for name, _ in fields]
        if len(values) != len(fields) or len({not name for name, _ in fields}) > 1:
            return self.text % right
        texts = (self.uses.percent_field(f"%{spec}", value) for (_, spec), value in zip(fields, values))
        return _PERCENT_FIELD.sub(lambda found: "%" if found[2] == "%" else next(texts), self.text)


def _shown_parts(value: Any, conversion: str) -> list[Any]:
    """The part of a value whose `repr` is taken."""
    is_message = conversion != "r" and issubclass(type(value), BaseException) and len(value.args) == 1
    return [] if is_message and type(value.args[0]) is str and not issubclass(type(value), KeyError) else [value]


def _is_write(call: PythonCall, function: Any) -> bool:
    """To a buffer that the step has made, or to a lasting file, whose methods are overridden."""
    is_files = function is not call.function or (call.args and type(call.args[0]) is io.StringIO)
    return bool(is_files) and getattr(function, "__name__", "") in ("write", "writelines")


def _has_unseen_operands(call: PythonCall) -> bool:
    """They come from a generator, as in `zip(*rows)`."""
    return call.use.instruction.name == "CALL_FUNCTION_EX" and not isinstance(call.use.operands[1], list | tuple)


def _makes_keys(function: Any, args: list[Any]) -> bool:
    """Whether a dict is filled from pairs."""
    owner = getattr(function, "__objclass__", function)
    is_dicts = isinstance(owner, type) and issubclass(owner, dict)
    return is_dicts and not all(issubclass(type(each), dict) or callable(each) or each is None for each in args)
