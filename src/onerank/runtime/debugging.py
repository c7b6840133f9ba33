"""A loaded program's functions, and how they lead back to the user's code: in errors, profiles and anomaly detection.

Under a profiler or anomaly detection, a copy of the code runs that reports each statement. Otherwise nothing does.
"""

import ast
import contextlib
import dataclasses
import functools
import json
import traceback
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from onerank._torch import ambient
from onerank.artifact.bytecode import FILE_NAME
from onerank.artifact.format import CODE, ORIGINS, UNFUSED, Artifact
from onerank.errors import Error
from onerank.program.program import MAIN, WITHIN_BLOCK


@dataclasses.dataclass(frozen=True)
class _Statement:
    function: str  # that it calls
    line: str = ""
    module: str = ""
    phase: str = ""
    ranges: tuple[str, ...] = ()

    def within(self, call: "_Statement") -> "_Statement":
        """For one in a block's function."""
        module = call.module + self.module[1:] if self.module.startswith(WITHIN_BLOCK) else self.module
        return dataclasses.replace(self, module=module, ranges=call.ranges + self.ranges)

    def __str__(self) -> str:
        return f"{self.line or 'the step'}{self.module and f', in `{self.module}`'}" + " (backward pass)" * (
            self.phase == "backward"
        )


class LoadedCode:
    def __init__(self, artifact: Artifact, namespace: dict[str, Any]) -> None:
        self._namespace, self._program = namespace, artifact.program
        self._source, self._origins = artifact.members[CODE], artifact.members.get(ORIGINS)
        self._checking_entries = {name for name, entry in artifact.program.entries.items() if entry.checks_for_nans}

    def function(self, name: str) -> Any:
        return self._namespace[name]

    def is_observed(self, entry: str) -> bool:
        return (entry in self._checking_entries or ambient.is_watched()) and bool(self._origins)

    def _checks_nans(self, entry: str) -> bool:
        return entry in self._checking_entries or ambient.checks_for_nans()

    def __call__(self, *arguments: Any, entry: str = MAIN, replaced: Mapping[str, Any] | None = None) -> list[Any]:
        """`replaced` has what the entry point calls in the place of some of the program's functions."""
        try:
            if self.is_observed(entry):
                return self._observed(entry, arguments, self._checks_nans(entry))
            if replaced:
                return types.FunctionType(self._namespace[entry].__code__, {**self._namespace, **replaced})(*arguments)
            return self._namespace[entry](*arguments)
        except Exception as error:
            if (located := self._located(error, entry)) is error:
                raise
            raise located from error

    def _located(self, error: Exception, entry: str) -> Exception:
        frames = [pair for pair in traceback.walk_tb(error.__traceback__) if pair[0].f_code.co_filename == FILE_NAME]
        lines = {frame.f_code.co_name: line for frame, line in reversed(frames)}
        found = self._statement_at(entry, lines.get(entry))
        while found and (inner := self._statement_at(found.function, lines.get(found.function))):
            found = inner.within(found)
        where = f"{found or 'The step'}, running `{self._program.name}` compiled"
        if isinstance(error, NameError | StopIteration):
            return Error(
                f"{where}: onerank made a faulty program ({error!r}). Set ONERANK_COMPILE=off, and report this."
            )
        if found and len(error.args) == 1 and str(error) == error.args[0]:
            error.args = (f"{where}: {error}",)
        elif found:
            error.add_note(f"At {where}.")
        return error

    def _statement_at(self, function: str, line: int | None) -> _Statement | None:
        statements = enumerate(self._statements.get(function, ()))
        return next((each for at, each in statements if self._functions[function].body[at].lineno == line), None)

    @functools.cached_property
    def _functions(self) -> dict[str, ast.FunctionDef]:
        return {each.name: each for each in ast.parse(self._source).body if isinstance(each, ast.FunctionDef)}

    @functools.cached_property
    def _statements(self) -> dict[str, list[_Statement]]:
        table = json.loads(self._origins or '{"statements": {}}')

        def statement(node: Any, number: int) -> _Statement:
            line, module, phase, ranges = table["origins"][number]
            function = ast.unparse(node.value.func) if isinstance(getattr(node, "value", None), ast.Call) else ""
            return _Statement(function, line, module, phase, tuple(ranges))

        return {
            name: list(map(statement, self._functions[name].body, numbers))
            for name, numbers in table["statements"].items()
        }

    @functools.cached_property
    def _reporting_code(self) -> Any:
        """Each statement that computes something stands in `with report(function, position) as seen:`."""
        lines = []
        for name, statements in self._statements.items():
            function = self._functions[name]
            lines.append(f"def {name}({ast.unparse(function.args)}):")
            for at, (node, statement) in enumerate(zip(function.body, statements)):
                if statement.function in ("", "conform", "take"):
                    lines.append(f"    {ast.unparse(node)}")
                    continue
                target = node.targets[0] if isinstance(node, ast.Assign) else next(iter(node.value.args), None)  # type: ignore[attr-defined]
                lines.append(
                    f"    with report({name!r}, {at}) as seen: {ast.unparse(node)}; "
                    f"seen({ast.unparse(target) if target else None})"
                )
            lines.append(f"    {ast.unparse(function.body[-1])}")
        return compile("\n".join(lines), "<onerank program, observed>", "exec")

    def _observed(self, entry: str, arguments: tuple[Any, ...], checks_nans: bool) -> list[Any]:
        observer = _Observer(self._statements, checks_nans)
        exec(self._reporting_code, namespace := {**self._namespace, "report": observer.report})
        if checks_nans:  # a fused kernel would hide which of its ops it was
            namespace |= {name.removesuffix(UNFUSED): namespace[name] for name in self._statements}
        with contextlib.closing(observer):
            outputs = namespace[entry](*arguments)
            observer.end_backward()
            return outputs


class _Observer:
    def __init__(self, statements: dict[str, list[_Statement]], checks_nans: bool) -> None:
        self._statements, self._checks_nans = statements, checks_nans
        self._ranges: list[tuple[str, Any]] = []
        self._callers: list[_Statement] = []
        self._block: _Statement | None = None  # the call of the one that is running
        self._first_nans: dict[str, _Statement] = {}  # by phase
        self._gradients: list[weakref.ref[torch.Tensor]] = []  # that hold a NaN

    @contextlib.contextmanager
    def report(self, function: str, position: int) -> Iterator[Callable[[Any], None]]:
        statement = self._statements[function][position]
        if outer := self._block:
            statement = statement.within(outer)
        if statement.function in self._statements:
            self._block = statement
            yield lambda _: None
            self._block = outer
            return
        if self._callers:  # a region serves many modules
            statement = dataclasses.replace(statement, module=self._callers[-1].module)
        elif statement.phase != "backward":
            self.end_backward()
        is_region = statement.function + UNFUSED in self._statements
        if not self._callers:
            module = statement.module and statement.module + " (backward)" * (statement.phase == "backward")
            self._enter_ranges([*statement.ranges, *filter(None, [module])])
        self._callers.append(statement)
        try:
            with (
                torch.profiler.record_function(self._kernel_name(statement.function))
                if is_region
                else contextlib.nullcontext()
            ):
                yield (
                    functools.partial(self._look_for_nans, statement)
                    if self._checks_nans and not is_region
                    else lambda _: None
                )
        except Exception as error:
            error.add_note(f"At {statement}.")
            raise
        finally:
            self._callers.pop()

    def _kernel_name(self, region: str) -> str:
        functions = (each.function.split(".") for each in self._statements[region + UNFUSED])
        return f"onerank {region}: {', '.join(dict.fromkeys(parts[-2] for parts in functions if len(parts) > 2))}"

    def _enter_ranges(self, names: list[str]) -> None:
        while [name for name, _ in self._ranges] != names[: len(self._ranges)]:
            self._ranges.pop()[1].__exit__(None, None, None)
        self._ranges += [
            (name, torch.profiler.record_function(name).__enter__()) for name in names[len(self._ranges) :]
        ]

    def _look_for_nans(self, statement: _Statement, results: Any) -> None:
        for each in results if isinstance(results, list) else [results]:
            if isinstance(each, torch.Tensor) and "empty" not in statement.function and each.isnan().any():
                self._first_nans.setdefault(statement.phase, statement)
                self._gradients += [weakref.ref(each)] * (statement.phase == "backward")

    def end_backward(self) -> None:
        """A NaN that a gradient's formula masks out again does no harm, so only those count that are still there."""
        if any(each is not None and each.isnan().any() for each in (ref() for ref in self._gradients)):
            places = (f"{each.function} at {each}" for each in self._first_nans.values())
            raise Error(f"A gradient has nan values. They were first made by {', and then by '.join(places)}.")
        self._gradients.clear()

    def close(self) -> None:
        self._enter_ranges([])
