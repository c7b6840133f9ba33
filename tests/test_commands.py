"""`onerank inspect`, `prune` and `demo`, and the display of progress."""

import json
import os
import pty
import re
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from cluster import python, run_on
from support import replayed

import onerank
from onerank.artifact import format as artifacts
from onerank.cli import main


def fill(folder):
    def branching(x):
        dist.all_reduce(x := x + 1 if dist.get_rank() == 0 else x * 2)
        return x

    replayed(branching, cache_dir=folder)(torch.ones(2, 3))


@pytest.fixture
def filled(cache):
    run_on(4, fill, folder=cache)
    return sorted(cache.iterdir())


def test_inspect_describes_a_cache_and_runs_none_of_it(filled, cache, capsys):
    artifact = artifacts.from_bytes(filled[0].read_bytes(), "it")
    filled[0].write_bytes(artifacts.Artifact(artifact.program, {**artifact.members, "program.py": b"1 / 0"}).to_bytes())
    assert main(["inspect", str(cache), "--graph"]) == 0
    text = capsys.readouterr().out
    for part in (
        "rank 0 of 4",
        "ranks 1-3 of 4",
        "rank != 0",
        "shape (2, 3)",
        "all_reduce",
        "24 B",
        "def step(",
        "torch ",
    ):
        assert part in text
    assert main(["inspect", str(cache), "--json"]) == 0
    programs = json.loads(capsys.readouterr().out)["programs"]
    assert sorted(each["ranks"] for each in programs) == [[0], [1, 2, 3]]
    assert [(each["checksums"], each["collectives"][0]["bytes"]) for each in programs] == [("ok", 24)] * 2


def test_inspect_reports_damage_and_missing_paths(filled, capsys):
    filled[0].write_bytes(filled[0].read_bytes()[:-1] + b"!")
    assert main(["inspect", str(filled[0])]) == 1 and "checksum of program.bytecode is wrong" in capsys.readouterr().out
    assert main(["inspect", "nowhere"]) == 1 and "nowhere does not exist" in capsys.readouterr().err


def test_inspect_against_shows_the_differences(tmp_path, capsys):
    for size in (2, 5):
        replayed(torch.sin, cache_dir=tmp_path / str(size))(torch.ones(size))
    assert main(["inspect", str(tmp_path / "2"), "--against", str(tmp_path / "5")]) == 0
    assert "shape (2,) -> shape (5,)" in capsys.readouterr().out


def test_prune_takes_only_what_it_is_asked_for(cache, capsys):
    for size in range(1, 5):
        replayed(torch.sin)(torch.ones(size))
    damaged, old, newer_format, fresh = sorted(cache.iterdir())
    damaged.write_bytes(b"ONERANK")
    newer_format.write_bytes(newer_format.read_bytes().replace(b"\n\x02", b"\n\x09", 1))
    os.utime(old, (0, time.time() - 10 * 86400))
    (notes := cache / "notes.txt").write_text("not ours")
    assert main(["prune", "--all", "--dry-run"]) == 0 and len(list(cache.iterdir())) == 5
    assert main(["prune", "--older-than", "7"]) == 0 and set(cache.iterdir()) == {newer_format, fresh, notes}
    assert main(["prune", "--max-size", "0"]) == 0 and list(cache.iterdir()) == [notes]


def test_paths_that_are_not_plain_files(cache, monkeypatch, capsys):
    replayed(torch.sin)(torch.ones(1))
    (artifact,) = cache.iterdir()
    (cache / "notes.onerank").write_text("not ours")
    (cache / "link.onerank").symlink_to("nowhere")
    os.mkfifo(cache / "pipe.onerank")
    monkeypatch.setenv("HOME", str(cache.parent))
    assert main(["inspect", "~/cache"]) == 1
    said = capsys.readouterr().out
    assert "link.onerank cannot be read" in said and "not a regular file" in said and artifact.name in said
    assert main(["prune", "--all", "~/cache"]) == 0
    assert sorted(each.stem for each in cache.iterdir()) == ["link", "notes", "pipe"]


def test_a_malformed_compiler_command_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "g++ 'unclosed")
    with pytest.raises(onerank.Error, match="CXX is"):
        onerank.compile(torch.sin)(torch.ones(1))


def test_a_terminal_gets_a_live_line():
    ours, theirs = pty.openpty()
    program = (
        "import time, torch, onerank; onerank.compile(lambda x: time.sleep(1) or x, backend='eager')(torch.ones(1))"
    )
    subprocess.run([sys.executable, "-c", program], stderr=theirs, check=True)
    shown = os.read(ours, 1 << 16).decode()
    assert len(set(re.findall(r"\r\x1b\[K[^\r\n]*tracing \(([\d.]+) s\)", shown))) > 2


def test_the_demo_learns_with_one_program():
    text = python("-m", "onerank", "demo", "--steps", 12).stdout
    assert (text.count("compiled it"), text.count("loaded it")) == (1, 3)
    losses = [float(each) for each in re.findall(r"^\d+ +([\d.]+) +[\d.]+ +#", text, re.MULTILINE)]
    assert losses[-1] < losses[0] - 1 and float(re.search(r"from eager: (\S+)", text)[1]) < 1e-3
