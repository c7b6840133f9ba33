"""Frameworks that we did not write, each with one line changed."""

import importlib.util
import re

import pytest
from cluster import ROOT, python, torchrun


def test_the_line_for_each_framework(tmp_path):
    printed = torchrun(2, ROOT / "tests" / "adopters.py", tmp_path).stdout
    programs = dict(re.findall(r"^(.*): (\d+) compiled$", printed, re.MULTILINE))
    assert programs == {"A plain loop": "1", "Trainer": "1", "accelerate": "1", "Lightning": "1", "`generate()`": "3"}


@pytest.mark.core
@pytest.mark.skipif(not importlib.util.find_spec("torchtitan"), reason="needs torchtitan, and so torch 2.16")
def test_torchtitan_precompiles_and_then_gives_eagers_losses(tmp_path):
    def figures(way):
        printed = torchrun(4, *recipe, f"--compile={way}", cwd=tmp_path, ONERANK_COMPILE="never").stdout
        return [float(each) for pair in re.findall(r"loss (\S+), gradient norm (\S+)", printed) for each in pair]

    recipe = ROOT / "examples" / "torchtitan_llama3.py", "--layers=2", "--steps=3", "--dtype=float32"
    assert len(eager := figures("none")) == 6
    for way in ("blocks", "whole"):
        made = python("-m", "onerank", "precompile", "--world-size=4", *recipe, f"--compile={way}", cwd=tmp_path)
        assert re.search(r"^[12] programs? for 4 ranks", made.stdout, re.MULTILINE) and "cannot fuse" not in made.stderr
        assert figures(way) == pytest.approx(eager, abs=1e-3)
