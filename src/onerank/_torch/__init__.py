"""Every private PyTorch name that onerank uses, and every temporary override of PyTorch."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

from onerank.errors import Error

SUPPORTED = "2.11.0 through 2.16.0"


@contextlib.contextmanager
def explaining_moved_names() -> Iterator[None]:
    """Turn this package's failure to find a name into an error that says which releases are supported."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        if Path(traceback.extract_tb(error.__traceback__)[-1].filename).parent != Path(__file__).parent:
            raise
        import torch

        raise Error(
            f"torch {torch.__version__} lacks a name that onerank needs ({error}). "
            f"The supported releases are torch {SUPPORTED}: install one of them."
        ) from error
