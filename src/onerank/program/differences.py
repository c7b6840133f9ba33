"""How a call differs from a program, field by field."""

import dataclasses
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
