"""Text that holds a traced value. The trace gets a token in its place, and each rank formats it when it replays.

A token is not the value's text, so it is handed out only where the bytecode shows that the text is just passed on.
"""

import contextlib
import dataclasses
import dis
import functools
import re
import types
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch.distributed.tensor import DTensor

from onerank._torch import symbols as symbolic
from onerank._torch.overrides import Overrides, caller
from onerank.capture.recorder import Recorder
from onerank.signature.code import is_user_frame

_TOKEN = re.compile("\ue000(\\d+)\ue001")  # of Unicode's private use area
_PERCENT_FIELD = re.compile(r"(%(?:\(\w*\))?[-+ #0]*\d*(?:\.\d+)?[a-zA-Z%])")
_LARGEST_MARKER = 300  # its exponent
_PASSES_ON = ("BUILD_", "FORMAT_", "CONVERT_VALUE", "BINARY_OP", "CALL", "PRECALL", "LIST_", "RETURN", "YIELD", "NOP")
_PUSHES = (
    "LOAD_CONST",
    "LOAD_FAST",
    "LOAD_GLOBAL",
    "LOAD_DEREF",
    "LOAD_SMALL_INT",
    "PUSH_NULL",
    "KW_NAMES",
    "EXTENDED",
)


@dataclasses.dataclass(frozen=True)
class Token:
    value: Any
    conversion: Literal["", "r", "%"]
    spec: str
    grad_fn: str


class Texts:
    """With `is_concrete`, a number whose value the trace knows is always given as that, under a condition."""

    def __init__(self, recorder: Recorder, is_concrete: bool) -> None:
        self._recorder, self._is_concrete = recorder, is_concrete
        self._tokens: list[Token] = []
        self._unused: set[int] = set()
        self._is_output = False
        self._markers: dict[str, dict[float, int]] = {}  # by each template of `%`: what it was given, for which token

    @property
    def are_all_used(self) -> bool:
        """Otherwise the step has made some other use of a token, and would have made another of the true text."""
        return not self._unused

    def install(self, overrides: Overrides) -> None:
        def replace(kind: type, name: str, conversion: Any) -> None:
            def method(value: Any, spec: str = "") -> str:
                if self._is_output or is_user_frame(caller()):
                    return self._text(value, conversion, spec)
                return original(value, spec) if name == "__format__" else original(value)

            original = overrides.method(kind, name, method)

        for kind in (*symbolic.SYMBOLIC, symbolic.FakeTensor, DTensor):
            for name, conversion in (("__format__", ""), ("__repr__", "r")):
                replace(kind, name, conversion)
            for name in filter(dir(kind).__contains__, ("__float__", "__int__", "__index__")):
                self._mark_in_templates(overrides, kind, name)

    def _mark_in_templates(self, overrides: Overrides, kind: type, name: str) -> None:
        """`"%f" % value` takes only a real number. It gets a huge one, whose text later gives way to a token."""

        def method(value: Any) -> Any:
            frame, is_known = caller(), not isinstance(value, torch.Tensor) and symbolic.hint_of(value) is not None
            template = is_user_frame(frame) and _template_at(frame.f_code, frame.f_lasti)
            if not template or (is_known and self._is_concrete) or len(self._markers.get(template, ())) > 200:
                return original(value)
            markers = self._markers.setdefault(template, {})
            markers[marker := 10.0 ** (_LARGEST_MARKER - len(markers))] = self._add(Token(snapshot(value), "%", "", ""))
            return marker if name == "__float__" else int(marker)

        original = overrides.method(kind, name, method)

    def _add(self, token: Token) -> int:
        self._unused.add(len(self._tokens))
        self._tokens.append(token)
        return len(self._tokens) - 1

    def _with_tokens(self, template: str, found: re.Match[str]) -> str:
        parts = _PERCENT_FIELD.split(template)
        for at, text in zip(range(1, len(parts), 2), found.groups()):
            spec, parts[at] = re.sub(r"\(\w*\)", "", parts[at]), text
            for marker, number in self._markers[template].items() if spec != "%%" else ():
                if spec[-1] in "dieEfFgG" and text == spec % marker:
                    self._tokens[number] = dataclasses.replace(self._tokens[number], spec=spec)
                    parts[at] = f"\ue000{number}\ue001"
        return "".join(parts)

    @contextlib.contextmanager
    def for_output(self) -> Iterator[None]:
        before, self._is_output = self._is_output, True
        try:
            yield
        finally:
            self._is_output = before

    def split(self, text: str) -> list[str | Token]:
        for template in self._markers:
            text = _pattern_of(template).sub(functools.partial(self._with_tokens, template), text)
        parts: list[Any] = _TOKEN.split(text) if self._tokens else [text]
        self._unused -= set(map(int, parts[1::2]))
        parts[1::2] = [self._tokens[int(number)] for number in parts[1::2]]
        return parts

    def _text(self, value: Any, conversion: Literal["", "r"], spec: str) -> str:
        frame, is_tensor = caller(), isinstance(value, torch.Tensor)
        is_known = not is_tensor and symbolic.hint_of(value) is not None
        if not self._is_output and ((is_known and self._is_concrete) or not _is_passed_on(frame.f_code, frame.f_lasti)):
            if is_tensor:
                raise self._recorder.refuse(
                    "the step looks at a tensor's text, which it does not have yet. Only print or log it."
                )
            plain = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(value)]
            return format(plain(value), spec)
        grad_fn = type(value.grad_fn).__name__ if is_tensor and value.grad_fn else ""
        return f"\ue000{self._add(Token(snapshot(value), conversion, spec, grad_fn))}\ue001"


def has_tokens(text: str) -> bool:
    return _TOKEN.search(text) is not None


@functools.lru_cache(1024)
def _pattern_of(template: str) -> re.Pattern[str]:
    """Matches what `template % values` gives, with a group for each field."""
    parts = _PERCENT_FIELD.split(template)
    number = r"( *[-+]?(?:nan|inf|\d+\.?\d*(?:[eE][-+]\d+)?))"
    fields = (number if each[-1] in "dieEfFgG" else "(.*?)" for each in parts[1::2])
    return re.compile("".join(re.escape(text) + field for text, field in zip(parts[::2], (*fields, ""))), re.DOTALL)


@functools.lru_cache(1024)
def _template_at(code: types.CodeType, offset: int) -> str | None:
    """If the instruction at `offset` applies `%` to a literal string, and its result is only passed on."""
    *before, step = (each for each in dis.get_instructions(code) if each.offset <= offset)
    if (step.opname, step.argrepr) != ("BINARY_OP", "%") or not _is_passed_on(code, offset):
        return None
    start = step.positions and (step.positions.lineno, step.positions.col_offset)
    literals = (each for each in before if each.opname == "LOAD_CONST" and isinstance(each.argval, str))
    found = [each.argval for each in literals if each.positions and each.positions[::2] == start]
    return found[-1] if found else None


def snapshot(value: Any) -> Any:
    """A tensor as it is now, since its text is made only when the step has ended."""
    if not isinstance(value, torch.Tensor):
        return value
    copy = value.detach().clone()
    if isinstance(value, torch.nn.Parameter):
        return torch.nn.Parameter(copy, value.requires_grad)
    return copy.requires_grad_(value.requires_grad)


@functools.lru_cache(1024)
def _is_passed_on(code: types.CodeType, offset: int) -> bool:
    """Whether the result of the instruction at `offset` only goes into longer text, calls and local variables."""
    steps = list(dis.get_instructions(code))
    followed: set[str] = set()

    def follow(at: int, above: int) -> bool:
        """`above` is how many items lie on it on the stack."""
        for step in steps[at + 1 :]:
            after = above + dis.stack_effect(step.opcode, step.arg, jump=False)
            if step.opname.startswith(_PUSHES) or (above > 0 and after > 0):
                above = after
            elif step.opname in ("POP_TOP", "RAISE_VARARGS") or step.opname.startswith("RETURN"):
                return True
            elif step.opname == "STORE_FAST":
                return step.argval in followed or follow_variable(step.argval)
            elif step.opname.startswith(_PASSES_ON):
                above = 0
            else:
                return False
        return False

    def follow_variable(name: str) -> bool:
        followed.add(name)
        loads = ((at, step.argval) for at, step in enumerate(steps) if "LOAD_FAST" in step.opname)
        uses = ((at, names if isinstance(names, tuple) else (names,)) for at, names in loads)
        return all(follow(at, names[::-1].index(name)) for at, names in uses if name in names)

    return follow(max(at for at, step in enumerate(steps) if step.offset <= offset), 0)
