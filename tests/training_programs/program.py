"""A program is a list of features' names. This draws one, writes its source, and lists those that are smaller."""

import dataclasses
import random
import re
import textwrap

from training_programs import block_features, features, python_features, subclass_features
from training_programs.tables import ALWAYS

TABLES = [*features.TABLES, *python_features.TABLES, *block_features.TABLES, *subclass_features.TABLES]
FEATURES = {name: feature for table in TABLES for name, feature in table.features.items()}
_TABLE_OF = {name: table for table in TABLES for name in table.features}
assert len(FEATURES) == sum(len(table.features) for table in TABLES), "two features have one name"

# A line that starts with `$` is a slot. `main` yields all that is compared, after each call.
TEMPLATE = """
$top


class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.up, self.down = nn.Linear(4, 6, bias=False), nn.Linear(6, 4, bias=False)
        $block_init

    def forward(self, h):
        h = h + self.down(self.up(h).tanh())
        $block
        return h


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(8, 4), nn.Linear(4, 8)
        $blocks
        $net_init

    def forward(self, x):
        h = self.embed(x)
        $embedded
        for block in self.blocks:
            $layer
        $net
        logits = self.head(h)
        $returns


def main(compile):
    $globals

    def criterion(logits, y):
        $criterion

    def loss_of(x, y, scale):
        $forward
        loss = criterion(logits, y)
        $loss
        return loss

    def step(x, y, scale):
        shown = []
        $before
        $backward
        $gradients
        $update
        $after
        return loss.detach(), shown

    $precision
    model = net = Net().to(dtype)
    $state
    run.seen, schedulers, rows, length, scale = [], {}, 3, 5, 0.5
    $built
    $inside_wrapper
    $wrapper
    $outside_wrapper
    $parameters
    $optimizer
    $setup
    for call in range(5):
        $sizes
        $batch
        $between
        $stores
        $call
        $afterwards
        yield dict(result=result, x=x, y=y, net=net, optimizer=optimizer, schedulers=schedulers, run=run)
"""
_SLOT = re.compile(r"^( *)\$(\w+)\n", re.MULTILINE)
_SLOTS = {name for _, name in _SLOT.findall(TEMPLATE)}
assert all(_SLOTS.issuperset(each.lines) for each in FEATURES.values()), "a feature has a slot that is not there"

_MODULES = "collections contextlib copy dataclasses functools io itertools json logging math random sys tempfile time"
_IMPORTS = {
    **{name: f"import {name}" for name in (*_MODULES.split(), "types", "warnings", "torch")},
    "np": "import numpy as np",
    "dist": "import torch.distributed as dist",
    "F": "import torch.nn.functional as F",
    "nn": "from torch import nn",
    "optim": "from torch import optim",
    "lr_scheduler": "from torch.optim import lr_scheduler",
    "fsdp": "from torch.distributed import fsdp",
    "checkpoint": "from torch.utils.checkpoint import checkpoint",
    "helpers": "from training_programs import helpers",
}
_SHARE_OF_WHOLE = 0.6  # of programs that draw only what must compile whole, since one refusal hides all else


@dataclasses.dataclass(frozen=True)
class Program:
    names: tuple[str, ...]  # within a slot, lines come in this order

    @classmethod
    def drawn(cls, seed, ranks=1, is_deep=False, has_subclass=False):
        draw, program = random.Random(seed), cls((features.ON_RANKS,) if ranks > 1 else ())
        program = cls((*program.names, *[block_features.DEEP] * is_deep))
        if has_subclass:
            program = cls((*program.names, draw.choice(list(subclass_features.CLASSES.features)[1:])))
        must_be_whole = draw.random() < _SHARE_OF_WHOLE
        for table in TABLES:
            is_settled = table.default and not table.features.keys().isdisjoint(program.names)
            if has_subclass and not is_settled and table not in subclass_features.TABLES and draw.random() < 0.5:
                is_settled = not table.default  # so that the time goes to the subclass
            for _ in range(0 if is_settled else draw.choice(table.counts)):
                longer = [cls((*program.names, name)) for name in table.features if name not in program.names]
                while longer:
                    (chosen,) = draw.choices(longer, [FEATURES[each.names[-1]].weight for each in longer])
                    if chosen.is_valid and (chosen.is_whole or not must_be_whole):
                        program = chosen
                        break
                    longer.remove(chosen)
        return cls(tuple(draw.sample(program.names, len(program.names))))

    @classmethod
    def named(cls, text):
        """The inverse of `str`."""
        names = [each.strip() for each in text.split(";") if each.strip()]
        lacking = [table.default for table in TABLES if table.default and table.features.keys().isdisjoint(names)]
        return cls((*names, *lacking))

    def __str__(self):
        return "; ".join(self.chosen)

    @property
    def chosen(self):
        return [name for name in self.names if name != _TABLE_OF[name].default]

    @property
    def tags(self):
        return {ALWAYS, *self.names, *(tag for name in self.names for tag in FEATURES[name].tags)}

    @property
    def is_valid(self):
        tags = self.tags
        return all(each.needs & tags and not each.never & tags for each in map(FEATURES.get, self.names))

    @property
    def is_whole(self):
        tags = self.tags
        return not any(FEATURES[name].parts & tags for name in self.names)

    def without(self, names):
        """With each of these left out, or replaced by its table's first."""
        kept = (_TABLE_OF[name].default if name in names else name for name in self.names)
        return Program(tuple(filter(None, kept)))

    def smaller(self):
        """Large cuts come first."""
        names = self.chosen
        size = max(len(names), 2)
        while size := size // 2:
            cuts = (self.without(names[at : at + size]) for at in range(0, len(names), size))
            yield from (each for each in cuts if each.is_valid)

    def source(self):
        chosen = [FEATURES[name] for name in self.names]
        homes = dict(each.home for each in chosen if each.home)

        def fill(match):
            lines = [each.lines[match[2]] for each in chosen if match[2] in each.lines]
            return "".join(textwrap.indent(textwrap.dedent(each).strip(), match[1]) + "\n" for each in lines)

        body = _at_home(_SLOT.sub(fill, TEMPLATE), homes).strip()
        imports = [line for name, line in _IMPORTS.items() if re.search(rf"(?<![\w.]){name}[.(]", body)]
        return "\n".join([*imports, "", "", body, ""])


def _at_home(source, homes):
    """Make `loss_of` and `step` reach each object in its own way. Each is passed only those that it needs."""
    for function in ("loss_of", "step"):
        text = re.search(rf"    def {function}\(.*?\n\n", source, re.DOTALL)[0]
        changed, passed = text, ""
        for name, home in sorted(homes.items()):
            changed, uses = re.subn(rf"(?<![\w.'\"]){name}\b", name if home == "argument" else home, changed)
            passed += f"{name}, " * (home == "argument" and uses > 0)
        source = re.sub(rf"(?<![\w.]){function}\(", f"{function}({passed}", source.replace(text, changed))
    return source
