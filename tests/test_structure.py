"""Rules about the source itself."""

import ast
import re
from collections import Counter

from cluster import ROOT, python

SOURCE = ROOT / "src" / "onerank"
STAGES = [
    "errors",
    "settings",
    "report",
    "process",
    "cxx",
    "program",
    "_torch",
    "artifact",
    "spmd",
    "signature",
    "ops",
    "graph",
    "capture",
    "lower",
    "job",
    "runtime",
    "verify",
    "parts",
    "step",
    "module",
    "stand_in",
    "cli",
]


def modules():
    return [(path.relative_to(SOURCE), ast.parse(path.read_text())) for path in SOURCE.rglob("*.py")]


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{each.name}".lstrip(".") for each in node.names)


def test_imports_run_one_way():
    for path, tree in modules():
        stage = path.parts[0].removesuffix(".py")
        for name in imports(tree.body) if stage in STAGES else ():
            if (used := name.removeprefix("onerank.").partition(".")[0]) in STAGES and name.startswith("onerank."):
                assert STAGES.index(used) <= STAGES.index(stage), f"{path} imports {name}"
                assert not (stage in ("job", "runtime", "step") and used in ("capture", "lower", "graph")), (
                    f"{path}: {name}"
                )


def test_private_pytorch_names_live_in_one_package():
    for path, tree in modules():
        if path.parts[0] == "_torch":
            continue
        assert not [name for name in imports(ast.walk(tree)) if re.match(r"torch(\.\w+)*\._", name)], path
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and re.match(r"_[a-zA-Z]", node.attr):
                assert not re.match(r"(torch|dist)\b", ast.unparse(node.value)), f"{path}:{node.lineno}"


def test_private_pytorch_names_are_overridden_in_that_package_too():
    for path, tree in modules():
        for node in ast.walk(tree) if path.parts[0] != "_torch" else ():
            if isinstance(node, ast.Call) and re.search(
                r"overrides\.(attribute|function|method)$", ast.unparse(node.func)
            ):
                assert not re.match(r"'_[a-zA-Z]", ast.unparse(node.args[1])), f"{path}:{node.lineno}"


def test_a_name_has_one_job():
    """A module in `_torch` is named after what it hides, and so may share the name of the one that uses it."""
    files = [path.stem for path, _ in modules() if path.parts[0] != "_torch" and path.stem != "__init__"]
    classes = [node.name for _, tree in modules() for node in tree.body if isinstance(node, ast.ClassDef)]
    assert [name for name, count in Counter([*files, *classes]).items() if count > 1] == []


def test_a_program_is_plain_data():
    assert python("-c", "import sys, onerank.artifact.format; print('torch' in sys.modules)").stdout == "False\n"
