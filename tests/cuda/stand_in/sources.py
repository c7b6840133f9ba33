"""The source of each Triton kernel. The driver gets only a binary, so the source is kept under the binary's hash."""

import ctypes
import dataclasses
import hashlib
import json
import os
import struct
from pathlib import Path

import triton

from stand_in import FOLDER, publish


@dataclasses.dataclass
class Kernel:
    name: str
    source: str
    helpers: list[str]  # the other Triton functions of its module
    parameters: dict[str, str]  # the type of each that a launch passes
    constants: dict[str, str]  # the repr of each

    def arguments(self, addresses):
        """Their bytes, from a launch's array of pointers to them."""
        pointers = (ctypes.c_void_p * len(self.parameters)).from_address(addresses)
        return {
            name: ctypes.string_at(at, 8 if kind[0] == "*" else width(kind))
            for (name, kind), at in zip(self.parameters.items(), pointers)
        }


kernels = {}  # by the driver's handle


def width(kind):
    """The bytes of a Triton type, or of what it points to."""
    return max(triton.language.str_to_ty(kind.lstrip("*"), None).primitive_bitwidth // 8, 1)


def record():
    """Call it before anything compiles. It moves Triton's and Inductor's caches, so that they hold nothing unknown."""
    (FOLDER / "sources").mkdir(exist_ok=True)
    os.environ.update({f"{name}_CACHE_DIR": str(FOLDER / name.lower()) for name in ("TRITON", "TORCHINDUCTOR")})
    triton.knobs.compilation.listener = _compiled


def keep():
    """As `record`, in a process that also runs the kernels."""
    from stand_in import runtime

    record()
    runtime.handlers.update(
        load=lambda handle, image: _load(handle, lambda size: ctypes.string_at(image, size)),
        load_file=lambda handle, path: _load(handle, _reader(ctypes.string_at(path).decode())),
    )


def _reader(path):
    return lambda size: Path(path).read_bytes()[:size]


def _path_for(read):
    """A cubin ends with its tables of sections and segments."""
    segments, sections, segment, segment_count, section, section_count = struct.unpack("32xQQ6x4H2x", read(64))
    image = read(max(segments + segment * segment_count, sections + section * section_count))
    return FOLDER / "sources" / hashlib.sha1(image).hexdigest()


def _compiled(src, metadata_group, **_):
    kernel = Kernel(
        src.fn.__name__,
        src.fn.src,
        [each.src for each in src.fn.fn.__globals__.values() if isinstance(each, triton.JITFunction)],
        {name: kind for name, kind in src.signature.items() if kind != "constexpr"},
        {src.fn.arg_names[at[0]]: _spelled(value) for at, value in src.constants.items()},
    )
    binary = next(path for name, path in metadata_group.items() if name.endswith(".cubin"))
    publish(_path_for(_reader(binary)), json.dumps(vars(kernel)).encode())


def _spelled(constant):
    return f"tl.dtype({constant.name!r})" if isinstance(constant, triton.language.dtype) else repr(constant)


def _load(handle, read):
    if (path := _path_for(read)).exists():  # PyTorch compiles some kernels of its own as it runs
        kernels[handle] = Kernel(**json.loads(path.read_text()))
