"""Artifacts of earlier releases, and guards that outlive this one. The fixtures must never be made anew."""

import dataclasses
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from cluster import on_ranks, python, torchrun
from fixtures import version2, version3
from support import assert_same, from_all_ranks, logged, replayed
from torch import nn

import onerank
from onerank import cli
from onerank.artifact import codec, toolchain
from onerank.artifact.cache import Cache
from onerank.program.program import Guards
from onerank.program.sources import Global
from onerank.signature.legacy import _without_our_commands

FIXTURES = Path(__file__).parent / "fixtures"
PRECOMPILED = ["version1_precompiled", "version2_precompiled", "version3_precompiled"]
FOLDERS = [
    *("version2/eager", "version2/inductor", "version2/forgetful", "version3/eager", "version3/inductor"),
    *("version3_gpu", *PRECOMPILED),
]


def programs_in(folder):
    problems = []
    programs = Cache.programs(Cache(folder).paths(), problems)
    assert programs and not problems
    return programs


same_toolchain = pytest.mark.skipif(
    any(toolchain.mismatches(each.toolchain) for each in programs_in(FIXTURES / "version2/eager").values()),
    reason="they open, and were made with another toolchain",
)


def given(fixture, compile):
    """Fills the cache that the ranks share."""
    cache, os.environ["ONERANK_COMPILE"] = Path(os.environ["ONERANK_CACHE_DIR"]), compile
    if dist.get_rank() == 0:
        shutil.copytree(FIXTURES / fixture, cache, dirs_exist_ok=True)
    dist.barrier()
    return cache


@pytest.mark.core
@pytest.mark.parametrize("fixture", FOLDERS)
def test_they_open_in_inspect_and_prune(fixture, cache, capsys):
    shutil.copytree(FIXTURES / fixture, cache)
    for path, program in programs_in(cache).items():
        assert program.version == int(fixture[len("version")])
        assert cli.main(["inspect", str(path)]) == 0
        assert program.name in capsys.readouterr().out
    assert cli.main(["prune", str(cache)]) == 0
    assert "Deleted 0 files" in capsys.readouterr().out
    assert cli.main(["prune", str(cache), "--all"]) == 0 and not list(cache.iterdir())


@same_toolchain
@pytest.mark.parametrize("backend", ["eager", "inductor"])
@on_ranks(2)
def test_version_2_runs_with_a_warning_where_nothing_may_compile(backend):
    given(f"version2/{backend}", "never")
    with logged() as lines:
        counts = version2.main(backend)
    assert all(each.loaded and not each.compiled for each in counts)
    assert any("earlier onerank" in line and "Precompile it again" in line for line in lines)


@same_toolchain
@pytest.mark.parametrize("backend", ["eager", "inductor"])
@on_ranks(2)
def test_version_3_runs_where_nothing_may_compile(backend):
    given(f"version3/{backend}", "never")
    counts = version3.main(backend)
    assert all(each.loaded and not each.compiled for each in counts)
    assert sum(each.in_parts for each in counts) == 1


@same_toolchain
@on_ranks(2)
def test_version_2_is_rebuilt_once_beside_the_old_files():
    cache = given("version2/eager", "auto")
    old = {path: path.read_bytes() for path in cache.iterdir()}
    dist.barrier()
    with logged() as lines:
        counts = version2.main("eager")
    assert all(map(sum, zip(*from_all_ranks([each.compiled for each in counts]))))
    assert any("earlier onerank" in line and "rebuilt" in line for each in from_all_ranks(lines) for line in each)
    with logged() as lines:
        assert not any(each.compiled for each in version2.main("eager"))
    assert not [line for line in lines if "earlier onerank" in line]
    assert all(path.read_bytes() == data for path, data in old.items())


@same_toolchain
@on_ranks(2)
def test_a_program_that_loses_its_optimizer_state_never_runs():
    given("version2/forgetful", "never")
    with pytest.raises(onerank.Error, match="optimizer"):
        version2.compare(version2.model_named_by_the_loss, "eager")
    assert not version2.OPTIMIZER.state


@same_toolchain
def test_what_precompile_made_for_a_script_that_reads_its_rank_still_runs(tmp_path):
    folders = (shutil.copytree(FIXTURES / each, tmp_path / each) for each in PRECOMPILED)
    arguments = map("{}={}".format, ("eager", "inductor", "eager"), folders)
    done = torchrun(2, FIXTURES / "precompiled.py", *arguments, ONERANK_COMPILE="never")
    assert done.stderr.count("Precompile it again") >= 2


def test_a_module_that_our_command_named_first_goes_by_the_users_name():
    ours = "onerank.cli.probe::os"
    facts = {ours: "module os", "a::os": f"the same object as {ours}", "b::os": f"the same object as {ours}"}
    guards = Guards(tuple(Global(*path.split("::")) for path in facts), facts, {}, {}, ())
    assert _without_our_commands(guards) == dataclasses.replace(
        guards, reads=guards.reads[1:], read_facts={"a::os": "module os", "b::os": "the same object as a::os"}
    )


def mentions_of_our_code(folder):
    described = [(each.facts, codec.encode(each.guards)) for each in programs_in(folder).values()]
    return re.findall(r"onerank\.(?!compile')[\w.]+|_onerank\w*|__main__\.py|<locals>\.\w+", str(described))


class Gated(nn.Linear):
    def forward(self, x):
        return super().forward(x).sigmoid() * x


def through_compiled_modules(first, second, x, compile):
    return compile(second, backend="eager")(first(x))


def test_no_guard_holds_our_code(cache):
    first, second, x = replayed(Gated(4, 4)), replayed(nn.Linear(4, 4)), torch.randn(4)
    assert_same(replayed(through_compiled_modules)(first, second, x, onerank.compile), second(first(x)))
    assert not mentions_of_our_code(cache)


def test_the_class_of_a_compiled_module_is_still_guarded():
    def fn(model, x):
        return model(x)

    for original in (Gated(4, 4), nn.Linear(4, 4)):
        model, step, x = replayed(original), replayed(fn), torch.randn(4)
        assert_same([step(model, x) for _ in range(3)], [original(x)] * 3)
        type(model).forward = lambda self, x: x * 2
        assert_same(step(model, x), x * 2)


def test_nor_does_one_that_precompile_makes(cache):
    python("-m", "onerank", "precompile", "--world-size", 2, FIXTURES / "precompiled.py", f"eager={cache}")
    assert not mentions_of_our_code(cache)
