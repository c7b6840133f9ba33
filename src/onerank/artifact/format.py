"""One artifact as bytes: a header, a JSON manifest, then its members. docs/artifact-format.md is the reference."""

import dataclasses
import hashlib
import io
import json
import struct
from typing import Any, BinaryIO

from onerank.artifact import codec
from onerank.errors import ArtifactError, NewerFormatError
from onerank.program.program import VERSION, Program

MANIFEST_LIMIT = 64 * 2**20
SIZE_LIMIT = 4 * 2**30

MEMBERS = ("graph.py", "program.py", "program.bytecode", "kernels.so", "kernels.cubin", "constants.bin", "origins.json")
GRAPH, CODE, BYTECODE, KERNELS, GPU_KERNELS, CONSTANTS, ORIGINS = MEMBERS
UNFUSED = "_unfused"  # ends the name of the function that runs a region's ops one by one

_MAGIC = b"ONERANK\n"
_HEADER = struct.Struct("<8sIQ32s")  # magic, version, the manifest's length, the manifest's SHA-256


@dataclasses.dataclass(frozen=True)
class Artifact:
    program: Program
    members: dict[str, bytes]

    def to_bytes(self) -> bytes:
        listing = [
            {"name": name, "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
            for name, data in self.members.items()
        ]
        manifest = json.dumps(
            {"format_version": VERSION, "members": listing, "program": codec.encode(self.program)}
        ).encode()
        _check_limits("the new artifact", len(manifest), sum(map(len, self.members.values())))
        header = _HEADER.pack(_MAGIC, VERSION, len(manifest), hashlib.sha256(manifest).digest())
        return b"".join([header, manifest, *self.members.values()])


class Reader:
    """Reads and checks the manifest at once, and the members on request. It runs none of them."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name = file, name
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        manifest = self._read_manifest(size)
        try:
            self.listing: list[dict[str, Any]] = manifest["members"]
            self.program = codec.decode_program(manifest["program"], self.version)
            names, sizes = [each["name"] for each in self.listing], [each["size"] for each in self.listing]
            if not {GRAPH, CODE} <= set(names) <= set(MEMBERS) or len(set(names)) < len(names):
                raise ValueError(f"its members are {names}")
            if not all(type(each["size"]) is int and each["size"] >= 0 and each["sha256"] for each in self.listing):
                raise ValueError("a member lacks a size or a checksum")
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise self._damaged(f"its manifest is malformed ({error!r})") from None
        _check_limits(name, 0, sum(sizes))
        if (expected := file.tell() + sum(sizes)) != size:
            raise self._damaged(f"it is {'truncated' if size < expected else 'too long'}: {size} bytes, not {expected}")

    def artifact(self) -> Artifact:
        members = {}
        for entry in self.listing:
            members[entry["name"]] = data = self._file.read(entry["size"])
            if hashlib.sha256(data).hexdigest() != entry["sha256"]:
                raise self._damaged(f"the checksum of {entry['name']} is wrong")
        return Artifact(self.program, members)

    def _read_manifest(self, size: int) -> Any:
        header = self._file.read(_HEADER.size)
        if not _MAGIC.startswith(header[: len(_MAGIC)]):
            raise self._damaged("it does not begin as an onerank artifact does")
        if len(header) < _HEADER.size:
            raise self._damaged("it is truncated within its header")
        _, self.version, length, checksum = _HEADER.unpack(header)
        if not 1 <= self.version <= VERSION:
            raise NewerFormatError(
                f"{self._name} has format version {self.version}, and this onerank reads versions 1 to {VERSION}. "
                "Upgrade onerank, or delete the file and compile again."
            )
        _check_limits(self._name, length, 0)
        if _HEADER.size + length > size:
            raise self._damaged("it is truncated within its manifest")
        text = self._file.read(length)
        if hashlib.sha256(text).digest() != checksum:
            raise self._damaged("the checksum of its manifest is wrong")
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise self._damaged("its manifest is not JSON") from None

    def _damaged(self, how: str) -> ArtifactError:
        return ArtifactError(f"{self._name} is damaged: {how}. Delete it and compile again, or copy it anew.")


def version_of(file: BinaryIO) -> int | None:
    header = file.read(_HEADER.size)
    return _HEADER.unpack(header)[1] if len(header) == _HEADER.size and header.startswith(_MAGIC) else None


def from_bytes(data: bytes, name: str) -> Artifact:
    return Reader(io.BytesIO(data), name).artifact()


def _check_limits(name: str, manifest: int, members: int) -> None:
    for what, size, limit in (("manifest", manifest, MANIFEST_LIMIT), ("members", members, SIZE_LIMIT)):
        if size > limit:
            raise ArtifactError(
                f"The {what} of {name} would take {size:,} bytes, over the limit of {limit:,}. "
                "Pass large constants to the step as tensors, or delete the file if it is damaged."
            )
