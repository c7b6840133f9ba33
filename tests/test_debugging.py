"""The page on debugging, and what else helps a user to find a fault."""

import ast
import re

import pytest
import torch
from cluster import ROOT, python
from support import logged, mlp, replayed
from torch import nn

import onerank


def test_the_pages_examples_print_what_their_comments_say(tmp_path):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/debugging.md").read_text(), re.DOTALL))
    (tmp_path / "page.py").write_text(code)
    printed, comments = python(tmp_path / "page.py").stdout, re.findall(r"print\(.*  # (.*)", code)
    assert len(comments) == 4 and all(each in printed for each in comments), printed
    line = next(number for number, text in enumerate(code.splitlines(), 1) if ".sqrt()" in text)
    assert printed.count(f"page.py:{line}") > 3


def test_torchs_own_switch_turns_it_off(monkeypatch, cache):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    assert onerank.compile(mlp())(torch.ones(8)).grad_fn.name() != "CompiledStepBackward" and not cache.exists()


def test_a_graph_names_a_parameter_by_its_usual_path_and_keeps_names_in_comments():
    model = nn.ModuleDict({"a\nraise": nn.Linear(2, 2), "last": nn.Linear(2, 2)})
    model["a\nraise"].register_forward_hook(lambda *call, last=model["last"]: call[2] + last.bias)
    text = str(replayed(lambda model, x: model["a\nraise"](x)).capture(model, torch.ones(2)))
    assert "model_last_bias_" in text and not any(isinstance(each, ast.Raise) for each in ast.walk(ast.parse(text)))


def test_another_scripts_step_of_the_same_name_is_no_recompile(monkeypatch):
    replayed(lambda x: x + 1)(torch.ones(1))
    monkeypatch.setattr("__main__.__file__", "other.py", raising=False)
    with logged() as lines:
        replayed(lambda x: x + 2)(torch.ones(1))
    assert lines and not any("Recompiling" in each for each in lines)


def test_a_refusal_in_an_installed_package_says_what_the_user_can_do():
    exec(compile("def draw(x): return x * random.random()", "site-packages/other/model.py", "exec"), found := {})
    found.update(random=__import__("random"), __name__="other.model")
    with pytest.raises(onerank.Error, match=r"model.py:1.*in other, called from test_debugging.py:\d+; if you cannot"):
        replayed(lambda x: found["draw"](x))(torch.ones(1))
