"""The job's c10d Store, which is polled and never blocked on."""

import json
from typing import Any

_CHUNK_BYTES = 4 * 2**20  # the Store refuses a value over 8 MiB


class Keys:
    """The Store's keys under one prefix. Reading one never makes it."""

    def __init__(self, store: Any, prefix: str) -> None:
        self._store, self.prefix = store, prefix

    def __truediv__(self, name: object) -> "Keys":
        return Keys(self._store, f"{self.prefix}/{name}")

    def add(self, name: str, step: int = 1) -> int:
        return self._store.add(f"{self.prefix}/{name}", step)

    def count(self, name: str) -> int:
        return self.peek(name) or 0

    def post(self, name: str, value: Any) -> None:
        self._store.set(f"{self.prefix}/{name}", json.dumps(value))

    def post_first(self, name: str, value: Any) -> Any:
        """Post unless another rank has, and return the value that stands."""
        return json.loads(self._store.compare_set(f"{self.prefix}/{name}", "", json.dumps(value)))

    def advance(self, name: str, before: int) -> None:
        """Count on from `before`, once however many ranks ask."""
        self._store.compare_set(f"{self.prefix}/{name}", str(before or ""), str(before + 1))

    def peek(self, name: str) -> Any:
        return None if (data := self._get(name)) is None else json.loads(data)

    def append(self, name: str, value: Any) -> None:
        self._store.append(f"{self.prefix}/{name}", json.dumps(value) + "\n")

    def entries(self, name: str) -> list[Any]:
        return list(map(json.loads, (self._get(name) or b"").splitlines()))

    def delete(self, *names: str) -> None:
        for name in names:
            self._store.delete_key(f"{self.prefix}/{name}")

    def post_bytes(self, name: str, data: bytes) -> None:
        starts = range(0, len(data), _CHUNK_BYTES)
        for number, start in enumerate(starts):
            self._store.set(f"{self.prefix}/{name}/{number}", data[start : start + _CHUNK_BYTES])
        self.post(name, len(starts))

    def fetch_bytes(self, name: str) -> bytes | None:
        chunks: list[Any] = [self._get(f"{name}/{number}") for number in range(self.count(name))]
        return b"".join(chunks) if chunks and None not in chunks else None

    def delete_bytes(self, name: str) -> None:
        self.delete(name, *[f"{name}/{number}" for number in range(self.count(name))])

    def _get(self, name: str) -> bytes | None:
        """In one request that cannot block, as `get` would if another rank had just deleted the key."""
        found = self._store.compare_set(f"{self.prefix}/{name}", _NEVER_STORED, _NEVER_STORED)
        return None if found in (b"", _NEVER_STORED.encode()) else found


_NEVER_STORED = "?"  # a Store answers with this, or with nothing, if it lacks the key
