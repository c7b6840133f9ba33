import logging
import os
import shutil

import cluster  # which also has every pass verified
import precompiled_header
import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def quick_compiler():
    with pytest.MonkeyPatch.context() as patch:
        if compiler := shutil.which("g++"):
            patch.setenv("PATH", str(precompiled_header.folder_for(compiler)), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Every test starts from an empty cache and the same seed."""
    folder = tmp_path / "cache"
    monkeypatch.setenv("ONERANK_CACHE_DIR", str(folder))
    torch.manual_seed(0)
    return folder


@pytest.fixture(autouse=True)
def every_region_fuses(caplog):
    yield
    warnings = [each.getMessage() for each in caplog.get_records("call") if each.levelno >= logging.WARNING]
    assert not [message for message in warnings if "cannot fuse" in message]


@pytest.fixture(autouse=True, scope="module")
def shared_ranks():
    """Each gloo group polls even when idle, so ranks that outlived their file would take a third of the cores."""
    yield
    cluster.close_shared()
