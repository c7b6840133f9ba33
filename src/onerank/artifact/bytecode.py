"""A program's Python, parsed once by the rank that compiles it. Parsing would be most of each rank's loading time."""

import hashlib
import importlib.util
import marshal
import types

FILE_NAME = "<onerank program>"
_MARSHAL_VERSION = 2  # the last whose bytes do not depend on reference counts


def compiled(source: bytes) -> bytes:
    return _stamp(source) + marshal.dumps(_parsed(source), _MARSHAL_VERSION)


def code_of(source: bytes, bytecode: bytes) -> types.CodeType:
    """From the bytecode if it was made of this source by this Python."""
    stamp = _stamp(source)
    return marshal.loads(bytecode[len(stamp) :]) if bytecode.startswith(stamp) else _parsed(source)


def _parsed(source: bytes) -> types.CodeType:
    return compile(source, FILE_NAME, "exec", dont_inherit=True, optimize=0)


def _stamp(source: bytes) -> bytes:
    return importlib.util.MAGIC_NUMBER + hashlib.sha256(source).digest()
