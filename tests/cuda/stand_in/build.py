"""Builds runtime.cpp on top of the package's stand-in, unless that is done, and prints the library's folder."""

import contextlib
import hashlib
import importlib.metadata
import tempfile
from pathlib import Path

from onerank.stand_in import library

SOURCE = Path(__file__).with_name("runtime.cpp")

if __name__ == "__main__":
    sources = SOURCE, Path(library.__file__), *sorted(library.FOLDER.glob("runtime.*"))
    torch = importlib.metadata.distribution("torch").locate_file("torch/version.py")
    name = hashlib.sha1(b"".join(each.read_bytes() for each in (*sources, torch))).hexdigest()[:10]
    if not (folder := Path(tempfile.gettempdir(), f"cuda-stand-in-{name}")).exists():
        with tempfile.TemporaryDirectory() as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            library.build(draft, [SOURCE])
            with contextlib.suppress(OSError):  # another run has built it meanwhile
                draft.rename(folder)
    print(folder)
