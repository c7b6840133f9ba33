"""Shows how keys and printed programs differ between two commits: `compare_commits.py OLD [NEW] [--PYTEST-OPTION...]`.

It runs OLD's tests on both, so that the steps are the same, keeps every program that they compile, and compares the two
sets. Without NEW it takes the working tree. A change that only restructures should print no difference.
"""

import argparse
import difflib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
TESTS = [f"tests/test_{name}.py" for name in ("step", "optimizers", "random", "experts", "training", "ranks")]
OWN = ["tests/cluster.py", "tests/test_random.py"]  # they import modules that may have moved

# Appended to the copy of the module that writes artifacts, whose interface is as old as the format.
KEEP_PROGRAMS = """
def _keeping(artifact, write=Artifact.to_bytes):
    import os, pathlib
    program, members = artifact.program, artifact.members
    name = f"{program.name}-{program.key}-{[list(span) for span in program.rank_spans]}"
    text = members["graph.py"] + b"\\n" + members["program.py"]
    (folder := pathlib.Path(os.environ["KEEP_PROGRAMS_IN"], name)).mkdir(parents=True, exist_ok=True)
    (folder / hashlib.sha256(text).hexdigest()).write_bytes(text)
    return write(artifact)
Artifact.to_bytes = _keeping
"""


def git(*arguments: str) -> bytes:
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, capture_output=True).stdout


def programs(commit: str, tests_from: str, pytest_arguments: list[str]) -> dict[str, set[str]]:
    """The texts of the programs, by their steps' names, keys and ranks."""
    with tempfile.TemporaryDirectory() as scratch:
        for revision, folders in ((tests_from, ["tests"]), (commit, ["src", "examples", "pyproject.toml", *OWN])):
            subprocess.run(["tar", "-x", "-C", scratch], input=git("archive", revision, *folders), check=True)
        with Path(scratch, "src/onerank/artifact/format.py").open("a") as source:
            source.write(KEEP_PROGRAMS)
        environment = {**os.environ, "PYTHONPATH": f"{scratch}/src", "KEEP_PROGRAMS_IN": f"{scratch}/kept"}
        subprocess.run(
            [sys.executable, "-m", "pytest", "-q", *pytest_arguments], cwd=scratch, env=environment, check=True
        )
        return {each.name: {path.read_text() for path in each.iterdir()} for each in Path(scratch, "kept").iterdir()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?")
    options, chosen = parser.parse_known_args()
    newer = options.new or git("stash", "create").decode().strip() or "HEAD"
    old, new = (programs(commit, options.old, [*TESTS, *chosen]) for commit in (options.old, newer))
    differing = sorted(name for name in {*old, *new} if old.get(name) != new.get(name))
    for name in differing:
        before, after = ("".join(sorted(side.get(name, ()))).splitlines(keepends=True) for side in (old, new))
        print(*list(difflib.unified_diff(before, after, name, name, n=1))[:24], sep="")
    print(f"{len(old)} keys before and {len(new)} after; {len(differing)} differ.")
    return int(bool(differing))


if __name__ == "__main__":
    sys.exit(main())
