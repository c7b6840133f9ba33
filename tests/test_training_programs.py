"""The first of the drawn training programs. `python tests/training_programs --help` has the longer mode."""

import os
import threading

import pytest
import torch
from training_programs.judging import Settings, Verdict, judge
from training_programs.program import FEATURES, Program
from training_programs.workers import Workers, report

from onerank.runtime import loader, resolver


@pytest.mark.parametrize(("ranks", "count", "verify"), [(1, 16, False), (2, 5, True)])
def test_drawn_programs_match_eager(ranks, count, verify):
    with Workers(ranks, Settings(verify=verify)) as workers:
        for seed in range(count):
            if (verdict := workers.verdict(program := Program.drawn(seed, ranks))).is_failure:
                pytest.fail(report(f"seed {seed}", *workers.shrunk(program, verdict)), pytrace=False)


def test_every_feature_is_python():
    for name in FEATURES:
        compile(Program.named(name).source(), name, "exec")


def test_a_slightly_wrong_update_is_found(monkeypatch, tmp_path):
    def load(*args):
        code = loader.load(*args)
        return lambda *inputs, entry: code(*(x * 1.01 if type(x) is float else x for x in inputs), entry=entry)

    monkeypatch.setenv("ONERANK_VERIFY", "0")  # so that the judge's setting of it is undone
    monkeypatch.setattr(resolver, "load", load)
    with torch.random.fork_rng([]):
        assert judge(Program.named("SGD"), Settings(), tmp_path).kind == "wrong"


def faulty_judge(program, *_):
    if "sinc" in program.names:
        os._exit(3)
    if "maximum" in program.names:
        threading.Event().wait()
    return Verdict("wrong" if {"Adam", "StepLR"} <= set(program.names) else "whole")


def test_a_death_or_a_hang_fails_only_its_program_and_a_failure_shrinks():
    with Workers(1, Settings(), judge=faulty_judge) as workers:
        assert workers.verdict(Program.named("sinc")) == Verdict("died", "exit code 3")
        large = Program.named("float32; Adam; two blocks; layer norm; StepLR; a restart; run as a global")
        assert str(workers.shrunk(large, workers.verdict(large))[0]) == "Adam; StepLR"
    with Workers(1, Settings(), timeout=1, judge=faulty_judge) as workers:
        assert workers.verdict(Program.named("maximum")).kind == "hung"


def test_a_hook_on_a_hidden_result_behind_tensor_parallel_layers():
    program = Program.named("on ranks; tensor parallel; wrapped module; hook from outside on a hidden tensor")
    with Workers(2, Settings()) as workers:
        assert workers.verdict(program).kind == "whole"


def test_a_hidden_result_that_is_kept_under_two_names():
    program = Program.named("hook from outside on a hidden tensor; retain_grad from outside")
    with Workers(1, Settings()) as workers:
        assert not workers.verdict(program).is_failure
