"""The file format, the cache, and what loading may and may not need."""

import dataclasses
import errno
import hashlib
import json
import os
import random
import shutil
import stat
import struct
from pathlib import Path

import pytest
import torch
from cluster import ROOT, python, torchrun
from support import assert_same, logged, replayed

import onerank
from onerank.artifact import bytecode, toolchain
from onerank.artifact import format as artifacts
from onerank.runtime.loader import load

FIXTURES = Path(__file__).parent / "fixtures"
WEIGHT = torch.full((40,), 123.456)


def fn(x):
    return (x * WEIGHT).sin() + torch.tensor([0.5] * 40)


def only_file(folder):
    (path,) = folder.iterdir()
    return path


def with_manifest(data, change, version=artifacts.VERSION):
    """The same artifact with an edited manifest and a checksum to match, written from the format's description."""
    (length,) = struct.unpack_from("<Q", data, 12)
    manifest = json.loads(data[52 : 52 + length])
    change(manifest)
    text = json.dumps(manifest).encode()
    return (
        b"ONERANK\n"
        + struct.pack("<IQ", version, len(text))
        + hashlib.sha256(text).digest()
        + text
        + data[52 + length :]
    )


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    """A cache with one Inductor program for `fn`."""
    folder = tmp_path_factory.mktemp("native")
    onerank.compile(fn, cache_dir=folder)(torch.ones(40))
    return folder


@pytest.mark.core
def test_an_artifact_holds_no_weights_paths_or_pickle(native):
    data = only_file(native).read_bytes()
    members = artifacts.from_bytes(data, "it").members
    assert set(members) == set(artifacts.MEMBERS) - {"kernels.cubin"}
    for absent in (
        WEIGHT[:2].numpy().tobytes(),
        b"123.456",
        bytes(ROOT),
        os.fsencode(Path(torch.__file__).parent),
        b"pickle",
    ):
        assert absent not in data
    assert b"_inductor" not in members["program.py"]


SCRIPT = """
import sys, torch, onerank
def step(x, index):
    return (x.sin() * 2)[index].cos().sum(1)
compiled, x = onerank.compile(step), torch.randn(64, 500)
for threads in (1, 3):
    torch.set_num_threads(threads)
    torch.testing.assert_close(compiled(x, torch.arange(64)), step(x, torch.arange(64)), rtol=1e-4, atol=1e-4)
    try:
        compiled(x, torch.arange(64) + 1)
    except IndexError as error:
        assert isinstance(error, onerank.Error)
    else:
        raise SystemExit("an index out of range passed")
heavy = "torch._inductor", "torch._dynamo", "onerank.capture", "onerank.lower"
print(compiled.stats.compiled, compiled.stats.loaded, any(name.startswith(heavy) for name in sys.modules))
"""


@pytest.mark.core
def test_a_moved_artifact_loads_with_no_compiler_tracer_or_inductor(tmp_path):
    (first := tmp_path / "first").mkdir()
    (first / "job.py").write_text(SCRIPT)
    assert python(first / "job.py", ONERANK_CACHE_DIR="", XDG_CACHE_HOME="", HOME=first).stdout.split() == [
        "1",
        "0",
        "True",
    ]
    assert stat.S_IMODE((first / ".cache/onerank").stat().st_mode) == 0o700
    second = first.rename(tmp_path / "second")
    done = python(
        second / "job.py", ONERANK_CACHE_DIR="", XDG_CACHE_HOME="", HOME=second, PATH="", ONERANK_COMPILE="never"
    )
    assert done.stdout.split() == ["0", "1", "False"]


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(onerank.Error, match=r'C\+\+ compiler.*g\+\+.*backend="eager"'):
        onerank.compile(fn)(torch.ones(40))
    assert_same(replayed(fn)(torch.ones(40)), fn(torch.ones(40)))


def test_a_forbidden_miss_names_the_nearest_artifact_and_each_difference(cache, monkeypatch):
    def add(a, b, mode):
        return a + b

    replayed(add)(torch.ones(2), torch.ones(2), "fast")
    near = only_file(cache).name
    replayed(add)(torch.ones(5), torch.ones(1).double(), "other")
    monkeypatch.setenv("ONERANK_COMPILE", "never")
    with pytest.raises(onerank.Error) as caught:
        replayed(add)(torch.ones(2).int(), torch.ones(2), "slow")
    assert all(
        part in str(caught.value) for part in (near, "a: dtype float32 -> dtype int32", "mode: 'fast' -> 'slow'")
    )


def main_of(manifest):
    return manifest["program"]["entries"]["step"]


DAMAGE = {
    "truncated": lambda data: data[:-10],
    "checksum of program.py": lambda data: data.replace(b"conform(", b"cONFORM(", 1),
    "checksum of its manifest": lambda data: data.replace(b"float32", b"float64", 1),
    "format version 4": lambda data: with_manifest(data, lambda manifest: None, version=4),
    "over the limit": lambda data: data[:12] + struct.pack("<Q", 2**40) + data[20:],
    "members.*over the limit": lambda data: with_manifest(data, lambda each: each["members"][0].update(size=2**40)),
    "'guess' is none of": lambda data: with_manifest(
        data, lambda each: each["program"]["guards"]["reads"].append(["guess"])
    ),
    "'undo' is none of": lambda data: with_manifest(data, lambda each: main_of(each)["effects"].append(["undo", "x"])),
    "'ragged' is none of": lambda data: with_manifest(
        data, lambda each: main_of(each).update(result=["placement", ["ragged"]])
    ),
    "malformed": lambda data: with_manifest(data, lambda each: each["members"][0].update(name="../../escaped.py")),
}


@pytest.mark.parametrize("said", DAMAGE)
def test_a_damaged_artifact_is_refused_by_name_or_rebuilt(said, cache, monkeypatch):
    x = torch.randn(40)
    replayed(fn)(x)
    path = only_file(cache)
    path.write_bytes(DAMAGE[said](path.read_bytes()))
    monkeypatch.setenv("ONERANK_COMPILE", "never")
    with pytest.raises(onerank.Error, match=said) as caught:
        replayed(fn)(x)
    assert path.name in str(caught.value)
    monkeypatch.delenv("ONERANK_COMPILE")
    with logged() as lines:
        assert_same((step := replayed(fn))(x), fn(x))
    assert step.stats.compiled == 1 and any("being rebuilt" in line for line in lines)
    assert artifacts.from_bytes(only_file(cache).read_bytes(), "it").program.name == "fn"


def test_mutated_artifacts_give_an_error_or_the_right_result(native, cache, monkeypatch):
    shutil.copytree(native, cache)
    monkeypatch.setenv("ONERANK_COMPILE", "never")
    path, draw, x, refused = only_file(cache), random.Random(0), torch.randn(40), 0
    original = path.read_bytes()
    for _ in range(300):
        at, span = draw.randrange(draw.choice([60, 4000, len(original)])), draw.choice([0, 1, 1, 8, 10**6])
        path.write_bytes(original[:at] + draw.randbytes(draw.choice([0, 1, min(span, 8)])) + original[at + span :])
        try:
            assert_same(onerank.compile(fn)(x), fn(x), 1e-4)
        except onerank.Error:
            refused += 1
    assert 200 < refused < 300


@pytest.mark.parametrize("field", ["torch", "python", "instruction set"])
def test_another_toolchain_is_a_message_before_any_code_loads(field, native, cache, monkeypatch):
    shutil.copytree(native, cache)
    artifact = artifacts.from_bytes(only_file(cache).read_bytes(), "it")
    program = dataclasses.replace(artifact.program, toolchain={**artifact.program.toolchain, field: "other"})
    only_file(cache).write_bytes(
        artifacts.Artifact(program, {**artifact.members, "program.py": b"raise SystemExit"}).to_bytes()
    )
    monkeypatch.setenv("ONERANK_COMPILE", "never")
    with pytest.raises(onerank.Error, match=f"{field}: other -> "):
        onerank.compile(fn)(torch.ones(40))


def test_the_instruction_set_can_be_chosen(cache, monkeypatch):
    monkeypatch.setenv("ONERANK_ISA", "generic")
    assert_same(onerank.compile(fn)(torch.ones(40)), fn(torch.ones(40)), 1e-4)
    assert artifacts.from_bytes(only_file(cache).read_bytes(), "it").program.toolchain["instruction set"] == "generic"
    monkeypatch.setenv("ONERANK_ISA", "sse9")
    with pytest.raises(onerank.Error, match=r"'sse9'.*Choose one of"):
        onerank.compile(fn)(torch.ones(40))


def test_a_full_disk_is_a_warning_and_leaves_nothing_behind(cache, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with logged() as lines:
        assert_same(replayed(fn)(torch.ones(40)), fn(torch.ones(40)))
    assert any("No space left" in line for line in lines) and not list(cache.iterdir())


@pytest.mark.parametrize("name", ["ONERANK_COMPILE", "ONERANK_RECOMPILE_LIMIT"])
def test_bad_settings_are_named(name, monkeypatch):
    step = replayed(fn)
    step(torch.ones(40))
    monkeypatch.setenv(name, "sometimes")
    with pytest.raises(onerank.Error, match=f"{name} is 'sometimes'"):
        step(torch.ones(1))


@pytest.mark.core
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_format_version_1_still_opens_and_runs(backend):
    """The fixtures are what `fixtures/version1.py` wrote with the first release. They must never be made anew."""
    path = only_file(FIXTURES / "version1" / backend)
    artifact = artifacts.from_bytes(path.read_bytes(), path.name)
    assert (artifact.program.name, artifact.program.main.inputs) == ("step", ("x", "weight"))
    assert b"aten.mm" in artifact.members["graph.py"]
    differences = toolchain.mismatches(artifact.program.toolchain)
    done = python(
        FIXTURES / "version1.py", backend, check=False, ONERANK_CACHE_DIR=path.parent, ONERANK_COMPILE="never"
    )
    assert done.returncode == bool(differences), done.stderr
    assert all(f"{each.field}: {each.before} -> " in done.stderr for each in differences)
    if backend == "eager":  # no native code, so it runs on any toolchain
        x, weight = torch.randn(2, 3), torch.randn(3, 3)
        assert_same(load(artifact, None)(x, weight, 0.5), [(x @ weight).relu() * 0.5 + torch.tensor([1.0, 2.0, 3.0])])


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_version_1_programs_for_several_ranks_still_run(backend, cache):
    """Likewise `fixtures/version1_ranks.py`, which compares with eager. The random values are the first release's."""
    shutil.copytree(FIXTURES / "version1_ranks" / backend, cache)
    programs = [artifacts.from_bytes(path.read_bytes(), path.name).program for path in cache.iterdir()]
    assert sorted(each.name for each in programs) == ["draw", "positions", "positions", "train"]
    if any(toolchain.mismatches(each.toolchain) for each in programs):
        pytest.skip("they open, and were made with another toolchain")
    done = torchrun(4, FIXTURES / "version1_ranks.py", backend, ONERANK_COMPILE="never")
    assert done.stdout == "[0, 2, 0, 0, 0, 2, 0, 0, 0, 0, 0, 2] [5, 4, 0, 1, 3, 2]\n"


def test_a_version_1_module_runs_with_a_warning_or_is_rebuilt_beside_it(cache):
    shutil.copytree(FIXTURES / "version1_module", cache)
    old = only_file(cache)
    if toolchain.mismatches(artifacts.from_bytes(old.read_bytes(), old.name).program.toolchain):
        pytest.skip("it opens, and was made with another toolchain")
    assert "Precompile it again" in python(FIXTURES / "version1_module.py", ONERANK_COMPILE="never").stderr
    python(FIXTURES / "version1_module.py")
    assert old.exists() and len(list(cache.iterdir())) == 2


def test_bytecode_serves_only_its_own_source_and_python():
    def value(source, compiled):
        exec(bytecode.code_of(source, compiled), namespace := {})
        return namespace["x"]

    compiled = bytecode.compiled(b"x = 1")
    assert [value(b"x = 1", compiled), value(b"x = 2", compiled), value(b"x = 1", b"????" + compiled[4:40])] == [
        1,
        2,
        1,
    ]
