"""Drawn programs of views, in-place writes, aliases and mixed dtypes: `python tests/drawn.py COUNT [FIRST SEED]`."""

import logging
import random
import sys
import tempfile

import torch

import onerank

DTYPES = ["float32", "float32", "float32", "float64", "int64", "int32", "bool"]
VIEWS = [
    "{a}.t()",
    "{a}[1:]",
    "{a}[:, ::2]",
    "{a}[{n}]",
    "{a}.flatten()",
    "{a}.reshape(2, -1)",
    "{a}.unfold(0, 2, 2)",
    "{a}.diagonal()",
    "{a}[None].expand(2, *{a}.shape)",
    "{a}.chunk(2)[-1]",
    "{a}.contiguous()",
    "{a}.to(torch.{dtype})",
]
# All are exact on small whole numbers, so any difference is a fault.
RESULTS = [
    "{a} + {b}",
    "{a} - {n}",
    "{a} * {b}.clamp(-2, 2)",
    "{a} * 0.5",
    "{a} // 3",
    "{a} % 3",
    "{a}.clone()",
    "{a}.flip(0)",
    "{a}.abs()",
    "{a}.sum(0)",
    "{a}.amax(-1, True)",
    "{a} > {b}",
    "torch.where({a} > 0, {a}, {b})",
    "torch.maximum({a}, {b})",
    "torch.cat([{a}, {b}])",
    "{a}[torch.tensor([1, 0])]",
    "{a}.roll(1)",
    "{a}.tril()",
    "{a}.clamp(-2, 2) @ {b}.clamp(-2, 2)",
    "torch.zeros_like({a})",
]
WRITES = [
    "{a}.add_({b}.clone())",
    "{a}.sub_({n})",
    "{a}.mul_(2)",
    "{a}.copy_({b}.clone())",
    "{a}.copy_({a}.flip(0))",
    "{a}.fill_({n})",
    "{a}.zero_()",
    "{a}.neg_()",
    "{a}.clamp_(-1, 3)",
    "{a}.masked_fill_({b} > 0, {n})",
    "{a}.index_fill_(0, torch.tensor([0]), {n})",
]


def inputs(seed):
    """Some overlap, and some are not dense."""
    draw, data = random.Random(seed), torch.Generator().manual_seed(seed)
    size = draw.choice([4, 4, 18])
    wholes = [
        torch.randint(-4, 5, (size + 1, size), generator=data).to(getattr(torch, draw.choice(DTYPES))) for _ in "ab"
    ]
    dense = torch.randint(-4, 5, (size, size), generator=data).float()
    return [wholes[0][1:], draw.choice([wholes[0][:-1], wholes[1][1:].t(), wholes[1][1:].clone()]), dense]


def source(seed):
    """Only statements that eager accepts."""
    draw, lines = random.Random(seed), []
    values = {f"v{at}": each for at, each in enumerate(inputs(seed))}
    for _ in range(draw.randrange(5, 24)):
        a, b = draw.choices(list(values), k=2)
        form = draw.choice(draw.choices([VIEWS, RESULTS, WRITES], [2, 3, 3])[0])
        text = form.format(a=a, b=b, n=draw.randrange(2), dtype=draw.choice(DTYPES))
        if form in WRITES and 0 in values[a].stride():  # what a write to an expanded tensor does is not defined
            continue
        try:
            values[name := f"v{len(values)}"] = eval(text, {"torch": torch}, values)
        except (RuntimeError, IndexError, NotImplementedError):
            continue
        lines.append(f"{name} = {text}")
    returned = draw.sample(list(values), min(4, len(values)))
    return "\n    ".join(["def program(v0, v1, v2):", *lines, f"return [{', '.join(returned)}]"])


def wrong_seeds(seeds, **options):
    """All the programs go in one step, since each run of the C++ compiler takes seconds."""
    programs = []
    for seed in seeds:
        exec(source(seed), namespace := {"torch": torch})
        programs.append(namespace["program"])

    def step(arguments):
        return [program(*each) for program, each in zip(programs, arguments)]

    def outcome(call):
        arguments = [tuple(inputs(seed)) for seed in seeds]
        found = []
        for results, given in zip(call(arguments), arguments):
            tensors = [*results, *given]
            sharing = [
                [each.data_ptr() == other.data_ptr() for each in tensors if each.numel()]
                for other in tensors
                if other.numel()
            ]
            found.append([sharing, *((each.dtype, each.tolist()) for each in tensors)])
        return found

    return [
        seed
        for seed, got, wanted in zip(seeds, outcome(onerank.compile(step, **options)), outcome(step))
        if got != wanted
    ]


if __name__ == "__main__":
    count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    logging.getLogger("onerank").setLevel(logging.WARNING)
    wrong = []
    for start in range(first, first + count, 100):
        with tempfile.TemporaryDirectory() as cache:
            wrong += (found := wrong_seeds(range(start, min(start + 100, first + count)), cache_dir=cache))
        print(
            *(f"# seed {seed}\n{source(seed)}" for seed in found), f"# done up to {start + 100}", sep="\n", flush=True
        )
    print(f"{len(wrong)} of {count} programs differ from eager")
    sys.exit(bool(wrong))
