"""The examples and the README's code, run as a user runs them."""

import re

import pytest
from cluster import ROOT, torchrun


@pytest.mark.parametrize(
    ("ranks", "command"),
    [
        (3, "smollm_tensor_parallel.py --layers 2"),
        (2, "smollm_finetune.py --layers 2 --steps 3"),
        (4, "mixture_of_experts.py"),
    ],
)
def test_an_example_matches_its_reference_from_one_program(ranks, command):
    done = torchrun(ranks, *command.split(), cwd=ROOT / "examples")
    assert "Programs compiled: 1\n" in done.stdout and "cannot fuse" not in done.stderr
    assert float(re.search(r"Largest difference.*: (\S+)", done.stdout)[1]) < 1e-3


@pytest.mark.parametrize(
    ("ranks", "command", "difference"),
    [
        (2, "smollm_trainer.py --layers 2 --steps 4", r"Largest difference from eager: (\S+)"),
        (3, "smollm_generate.py --layers 2 --tokens 8", r"Tokens that differ from eager: (\S+)"),
    ],
    ids=["trainer", "generate"],
)
def test_a_framework_gives_eagers_results_and_a_restart_compiles_nothing(ranks, command, difference):
    for mode, programs in (("auto", "[1-4]"), ("never", "0")):
        done = torchrun(ranks, *command.split(), cwd=ROOT / "examples", ONERANK_COMPILE=mode)
        assert re.search(f"Programs compiled: {programs}\n", done.stdout) and "cannot fuse" not in done.stderr
        assert float(re.search(difference, done.stdout)[1]) < 1e-3


def test_sharded_initialisation_is_the_same_at_any_world_size():
    one, three = (torchrun(ranks, ROOT / "examples" / "sharded_init.py").stdout for ranks in (1, 3))
    assert "SHA-256" in one and one == three


def test_the_readmes_code_runs(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (tmp_path / "train.py").write_text(code)
    assert sorted(re.findall(r"compiled=(\d)", torchrun(2, tmp_path / "train.py").stdout)) == ["0", "1"]
