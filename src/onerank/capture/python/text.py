"""Text that holds a traced value. The trace gets a token in its place, and each rank formats it when it replays.

A token is not the value's text, so `text_uses` lets the step do nothing with it but pass it on.
"""

import contextlib
import dataclasses
import inspect
import re
import traceback
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Literal, NoReturn

import torch
from torch.distributed.tensor import DTensor

from onerank._torch import autograd, subclasses
from onerank._torch import symbols as symbolic
from onerank._torch.overrides import Overrides, caller
from onerank._torch.tensors import mark_parameter
from onerank.capture.python.callees import contents
from onerank.capture.python.instructions import follower_of
from onerank.capture.recorder import Recorder

_OPEN, _CLOSE = "\U0001d301", "\U0001d302"  # rare, and printable, so that `repr` leaves them alone
_TOKEN = re.compile(f"{_OPEN}(\\d+){_CLOSE}")
TRACES_OF_TOKENS = re.compile(f"[{_OPEN}{_CLOSE}]|(?i:\\\\U0001d30[12]|\\\\ud834\\\\udf0[12]|\\\\x9d\\\\x8c\\\\x8[12])")
_NEVER_ESCAPED = re.compile(r"[\w <>=^+\-#.,%*]*(?<![cs])")  # a spec with which a number's text is its own `repr`

Conversion = Literal["", "r", "%"]
Site = tuple[types.CodeType, int]  # an instruction that makes text


@dataclasses.dataclass(frozen=True)
class Token:
    value: Any
    conversion: Conversion
    spec: str
    grad_fn: str
    site: Site | None

    @property
    def survives_repr(self) -> bool:
        """Whether its true text has nothing that `repr` would escape."""
        is_number = not isinstance(self.value, torch.Tensor) or (
            type(self.value) is symbolic.FakeTensor
            and self.value.ndim == 0
            and not isinstance(self.value, torch.nn.Parameter)
            and (self.conversion == "" or self.spec.endswith(tuple("dieEfFgG")))
        )
        return is_number and _NEVER_ESCAPED.fullmatch(self.spec) is not None


class Texts:
    """At the sites in `concrete`, a number whose value the trace knows is given as that, under a condition."""

    def __init__(self, recorder: Recorder, concrete: Collection[Any], retry: Callable[[set[Any]], NoReturn]) -> None:
        self._recorder, self._concrete, self._retry = recorder, concrete, retry
        self.tokens: list[Token] = []
        self._is_output = False

    def install(self, overrides: Overrides) -> None:
        def replace(kind: type, name: str, conversion: Conversion) -> None:
            def method(value: Any, spec: str = "") -> str:
                if self._is_output or follower_of(caller()):
                    return self.text_of(value, conversion, spec)
                return original(value, spec) if name == "__format__" else original(value)

            original = overrides.method(kind, name, method)

        for kind in (*symbolic.SYMBOLIC, symbolic.FakeTensor, DTensor):
            replace(kind, "__format__", "")
            replace(kind, "__repr__", "r")

    @contextlib.contextmanager
    def for_output(self) -> Iterator[None]:
        """Within which onerank's own code makes text for the step."""
        before, self._is_output = self._is_output, True
        try:
            yield
        finally:
            self._is_output = before

    def split(self, text: str) -> list[str | Token]:
        parts: list[Any] = _TOKEN.split(text) if self.tokens else [text]
        parts[1::2] = [self.tokens[int(number)] for number in parts[1::2]]
        return parts

    def within(self, values: Iterable[Any]) -> list[Token]:
        """At any depth."""
        texts = (each for each in (contents(values) if self.tokens else ()) if issubclass(type(each), str))
        return [self.tokens[int(number)] for text in texts for number in _TOKEN.findall(text)]

    def reject(self, tokens: Collection[Token]) -> None:
        """The step needs their true text."""
        if any(not _is_known(each.value) or each.site in self._concrete for each in tokens):
            raise self._refusal()
        if tokens:
            self._retry({each.site for each in tokens})

    def text_of(self, value: Any, conversion: Conversion, spec: str) -> str:
        frame = next((each for each, _ in traceback.walk_stack(inspect.currentframe()) if follower_of(each)), None)
        site, follower = frame and (frame.f_code, frame.f_lasti), follower_of(frame)
        is_inspected = frame and follower and frame.f_lasti in follower.running and not follower.takes_text
        if _is_known(value) and (is_inspected or site in self._concrete):
            plain = symbolic.pinned(value)
            return repr(plain) if conversion == "r" else spec % plain if conversion else format(plain, spec)
        if is_inspected:
            raise self._refusal()
        if spec and not conversion:  # it raises now, as in eager, if the spec does not suit the type
            is_tensor = isinstance(value, torch.Tensor)
            if is_tensor and value.ndim:
                raise TypeError("unsupported format string passed to Tensor.__format__")
            kind = (float if value.is_floating_point() else int) if is_tensor else symbolic.PLAIN_TYPES[type(value)]
            format(kind(), spec)
        grad_fn = autograd.name_of(value.grad_fn) if isinstance(value, torch.Tensor) and value.grad_fn else ""
        self.tokens.append(Token(snapshot(value), conversion, spec, grad_fn, site))
        return f"{_OPEN}{len(self.tokens) - 1}{_CLOSE}"

    def _refusal(self) -> Exception:
        return self._recorder.refuse(
            "the step looks into text that holds a value from data, which it does not have yet. Only print, log, "
            "join or store such text, or format the value outside the step."
        )


def has_tokens(text: str) -> bool:
    return _TOKEN.search(text) is not None


def _is_known(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) and symbolic.hint_of(value) is not None


def snapshot(value: Any) -> Any:
    """A tensor as it is now, since its text is made only when the step has ended."""
    if not isinstance(value, torch.Tensor):
        return value
    is_wrapped = subclasses.is_wrapped(value)
    copy = subclasses.with_plain(value, lambda each: each.detach().clone()) if is_wrapped else value.detach().clone()
    if isinstance(value, torch.nn.Parameter) and is_wrapped:
        mark_parameter(copy)
    elif isinstance(value, torch.nn.Parameter):
        return torch.nn.Parameter(copy, value.requires_grad)
    return copy.requires_grad_(value.requires_grad)
