"""How a call differs from a program, field by field."""

import dataclasses
import functools
import re
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True)
class Difference:
    """One field in which a call differs from a program, or one program from another."""

    field: str
    before: str
    now: str

    def __str__(self) -> str:
        # Of a tensor's description, show only the parts that changed.
        before, now = self.before.split("; "), self.now.split("; ")
        if len(before) > 1 and len(now) > 1:
            before, now = [part for part in before if part not in now], [part for part in now if part not in before]
        return f"{self.field}: {'; '.join(before) or 'as usual'} -> {'; '.join(now) or 'as usual'}"


def differences(before: Mapping[str, str], now: Mapping[str, str]) -> list[Difference]:
    found = [
        Difference(field, before.get(field, "absent"), now.get(field, "absent"))
        for field in {**now, **before}
        if before.get(field) != now.get(field)
    ]
    moved = next(((first, second) for first, second in zip(before, now) if first != second), None)
    return found or ([Difference("the order of entries", f"{moved[0]} first", f"{moved[1]} first")] if moved else [])


def size_path(path: str, dim: int, measure: str = "size") -> str:
    return f"{path}.{measure}({dim})"


def with_sizes(facts: Mapping[str, str], numbers: Mapping[str, object]) -> dict[str, str]:
    """A tensor's facts have a `?` for each size and stride that is a number. Fill in those among `numbers`."""

    def filled(path: str, found: re.Match[str]) -> str:
        measure = "size" if found[1] == "shape" else "stride"
        parts = enumerate(found[2].split(","))
        known = (part.replace("?", str(numbers.get(size_path(path, dim, measure), "?"))) for dim, part in parts)
        return f"{found[1]} ({','.join(known)})"

    pattern = r"(shape|strides) \(([?\d, ]*)\)"
    return {
        path: re.sub(pattern, functools.partial(filled, path), fact) if "?" in fact else fact
        for path, fact in facts.items()
    }
