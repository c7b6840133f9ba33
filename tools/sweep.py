"""Compares onerank with eager on PyTorch's own samples of operators, modules and optimizers, forward and backward.

    pip install expecttest
    python tools/sweep.py [ops] [modules] [optimizers] [--backend inductor] [--only NAME...]

It prints each case that is refused or wrong, and exits with 1 if any is wrong.
"""

import argparse
import collections
import copy
import itertools
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import onerank

# A case's name, a step, and its arguments.
Case = tuple[str, Callable[..., Any], tuple[Any, ...]]


def gradients(result: Any, inputs: Any) -> Any:
    outputs = [each for each in tree_leaves(result) if torch.is_tensor(each) and each.requires_grad]
    wanted = [each for each in tree_leaves(inputs) if torch.is_tensor(each) and each.requires_grad]
    weights = [torch.arange(each.numel()).view(each.shape).cos().to(each.dtype) for each in outputs]
    return outputs and wanted and torch.autograd.grad(outputs, wanted, weights, allow_unused=True)


def call_operator(op: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return (result := op(*args, **kwargs)), gradients(result, (args, kwargs))


def call_module(module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    return (result := module(*args, **kwargs)), gradients(result, (args, [*module.parameters()])), [*module.buffers()]


def update(optimizer: torch.optim.Optimizer, model: torch.nn.Module, x: torch.Tensor) -> Any:
    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        (loss := model(x).sin().sum()).backward()
        return loss

    for _ in range(2):
        optimizer.step(closure)
    return [each.detach() for each in model.parameters()]


def spread(samples: Any, count: int) -> list[Any]:
    found = list(itertools.islice(samples, 40))
    return found[:: -max(1, len(found) // count)][:count]


def ops(count: int) -> Iterator[Case]:
    from torch.testing._internal.common_methods_invocations import op_db

    for info in op_db:
        dtypes = [
            each for each in (torch.float32, torch.int64, torch.complex64) if each in info.supported_dtypes("cpu")
        ]
        if dtypes and "empty" not in info.name:
            is_trained = info.supports_autograd and dtypes[0] in info.supported_backward_dtypes("cpu")
            for each in spread(info.sample_inputs("cpu", dtypes[0], is_trained and dtypes[0] != torch.int64), count):
                yield info.full_name, call_operator, (info.op, (each.input, *each.args), each.kwargs)


def modules(count: int) -> Iterator[Case]:
    from torch.testing._internal.common_modules import module_db

    for info, training in itertools.product(module_db, (True, False)):
        for each in spread(info.module_inputs_func(info, "cpu", torch.float32, True, training), count // 2 or 1):
            if given := each.forward_input:
                module = info.module_cls(*each.constructor_input.args, **each.constructor_input.kwargs).train(training)
                yield info.name, call_module, (module, given.args, given.kwargs)


def optimizers(count: int) -> Iterator[Case]:
    from torch.testing._internal.common_optimizers import optim_db

    for info in optim_db:
        for each in info.optim_inputs_func(device="cpu"):
            model = torch.nn.Linear(3, 2, bias=False)
            yield info.name, update, (info.optim_cls(model.parameters(), **each.kwargs), model, torch.randn(4, 3))


def copied(arguments: Any) -> Any:
    """Each tensor becomes a leaf, which `deepcopy` needs."""
    leaves = tree_map_only(torch.Tensor, lambda each: each.detach().requires_grad_(each.requires_grad), arguments)
    return copy.deepcopy(leaves, {} if hasattr(leaves[0], "state_dict") else {id(leaves[0]): leaves[0]})


def verdict(step: Callable[..., Any], arguments: Any, backend: str) -> tuple[str, str]:
    try:
        given, state = copied(arguments), torch.get_rng_state()
        wanted = step(*given)
    except Exception:
        return "rejected by eager", ""
    is_random = not torch.equal(state, torch.get_rng_state())
    try:
        with tempfile.TemporaryDirectory() as cache:
            got = onerank.compile(step, backend=backend, cache_dir=cache, fullgraph=True)(*copied(arguments))
    except Exception as error:
        return "refused" if isinstance(error, onerank.Error) else "wrong", f"{type(error).__name__}: {error}"
    try:
        ours, theirs = tree_leaves(got), tree_leaves(wanted)
        assert len(ours) == len(theirs), "the results differ in number"
        for each, other in zip(ours, theirs):
            if is_random and torch.is_tensor(other):
                assert (each.shape, each.dtype) == (other.shape, other.dtype), "the types differ"
            elif isinstance(other, torch.Tensor | float):
                torch.testing.assert_close(each, other, rtol=1e-3, atol=1e-4, equal_nan=True)
            else:
                assert each == other, f"{each} is not {other}"
    except (AssertionError, TypeError) as error:
        return "wrong", str(error)
    return "random, and of the right type" if is_random else "right", ""


def main() -> int:
    kinds = {each.__name__: each for each in (ops, modules, optimizers)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=list(kinds))
    parser.add_argument("--backend", default="eager")
    parser.add_argument("--samples", type=int, default=4, help="of each operator or module")
    parser.add_argument("--only", nargs="*", default=[], metavar="NAME")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    os.environ["ONERANK_RECOMPILE_LIMIT"] = "1000"
    from torch.testing._internal import common_methods_invocations

    # The samples of random operators seed the generator around each call, which a compiled step refuses.
    common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    for kind in options.kinds:
        for name, step, arguments in kinds[kind](options.samples):
            if name in options.only or not options.only:
                outcome, why = verdict(step, arguments, options.backend)
                counts[kind, outcome] += 1
                if why:
                    print(f"{name}: {outcome}: {' '.join(why.split())[:400]}", flush=True)
    print(*(f"{kind}: {count} {outcome}" for (kind, outcome), count in sorted(counts.items())), sep="\n")
    return int(any(outcome == "wrong" for _, outcome in counts))


if __name__ == "__main__":
    sys.exit(main())
