"""Deep models in which one block differs from the others in one way, from the start or from the fourth call on."""

import textwrap

from training_programs.tables import Feature, Table, one_of

DEEP = "six blocks"

ODD_BLOCKS = one_of(
    {
        "no odd block": Feature(never=DEEP),
        **{f"block {at} is odd": Feature(top=f"ODD = {at}", needs=DEEP) for at in (0, 1, 2, 4, 5)},
    }
)

_lines = dict  # the arguments of a `Feature`
_GAIN = "self.gain = 1.25"
_HALVE = "lambda module, args, h: h * 0.5"

# Each changes `odd`, in a model whose blocks all have the other lines.
_CHANGES = {
    "number": ("odd.gain = 0.5", _lines(block_init=_GAIN, block="h = h * self.gain")),
    "sign of zero": (
        "odd.zero = -0.0",
        _lines(block_init="self.zero = 0.0", block="h = h * math.copysign(1, self.zero)"),
    ),
    "switch": (
        "odd.bends = False",
        _lines(block_init="self.bends = True", block="h = h.sin() if self.bends else h / 2"),
    ),
    "name of a method": ("odd.how = 'cos'", _lines(block_init="self.how = 'sin'", block="h = getattr(h, self.how)()")),
    "optional attribute": ("odd.shift = 0.5", _lines(block="h = h + getattr(self, 'shift', 0)")),
    "attribute by vars": ("odd.lift = 0.5", _lines(block_init="self.lift = 0.1", block="h = h + vars(self)['lift']")),
    "mode": ("odd.eval()", _lines(block="h = h * (0.9 if self.training else 1.1)")),
    "item of a list": ("odd.gains[1] = 2", _lines(block_init="self.gains = [1, 3]", block="h = h / self.gains[1]")),
    "own settings": (
        "odd.settings.gain = 0.5",
        _lines(
            top="class Settings:\n    gain = 1.25",
            block_init="self.settings = Settings()",
            block="h = h * self.settings.gain",
        ),
    ),
    "other settings": (
        "odd.common = types.SimpleNamespace(gain=0.5)",
        _lines(
            top="COMMON = types.SimpleNamespace(gain=1.25)",
            block_init="self.common = COMMON",
            block="h = h * self.common.gain",
        ),
    ),
    "closure": (
        "odd.scaled = scaler(0.5)",
        _lines(
            top="def scaler(gain):\n    return lambda h: h * gain",
            block_init="self.scaled = scaler(1.25)",
            block="h = self.scaled(h)",
        ),
    ),
    "partial": (
        "odd.leaky = functools.partial(F.leaky_relu, negative_slope=0.5)",
        _lines(
            block_init="self.leaky = functools.partial(F.leaky_relu, negative_slope=0.1)", block="h = self.leaky(h)"
        ),
    ),
    "activation": ("odd.act = nn.Tanh()", _lines(block_init="self.act = nn.SiLU()", block="h = self.act(h)")),
    "child's option": (
        "odd.soft.dim = 1",
        _lines(block_init="self.soft = nn.Softmax(-1)", block="h = h + self.soft(h)"),
    ),
    "child's forward": (
        "odd.last.forward = torch.sin",
        _lines(block_init="self.last = nn.Tanh()", block="h = self.last(h)"),
    ),
    "hook": (f"odd.register_forward_hook({_HALVE})", _lines()),
    "child's hook": (f"odd.down.register_forward_hook({_HALVE})", _lines()),
    "child's backward hook": (
        "odd.tail.register_full_backward_hook(lambda module, gradients, _: (gradients[0] / 2,))",
        _lines(block_init="self.tail = nn.Softsign()", block="h = self.tail(h)", never="frozen"),
    ),
    "weight's hook": ("odd.up.weight.register_hook(lambda gradient: gradient / 2)", _lines(never="sharded, frozen")),
    "weight's attribute": (
        "odd.up.weight.gain = 0.5",
        _lines(block="h = h * getattr(self.up.weight, 'gain', 1)", never="sharded"),
    ),
    "frozen weight": ("odd.down.requires_grad_(False)", _lines(never="ddp, fsdp")),
    "tied weight": ("odd.up.weight = net.blocks[ODD - 1].up.weight", _lines(never="ddp, sharded")),
    "weight tied within": (
        "odd.second = odd.first",
        _lines(
            block_init="self.first, self.second = nn.Parameter(torch.rand(4)), nn.Parameter(torch.rand(4))",
            block="h = h * self.first + (self.second if self.first is not self.second else 0.5)",
            never="ddp, sharded",
        ),
    ),
    "dtype": (
        "odd.steps = odd.steps.to(torch.int8)",
        _lines(block_init="self.register_buffer('steps', torch.arange(4))", block="h = h + (self.steps * 100) / 512"),
    ),
    "buffer's size": (
        "odd.offset = odd.offset[:1].clone()",
        _lines(
            block_init="self.register_buffer('offset', torch.rand(4))", block="h = h + self.offset / len(self.offset)"
        ),
    ),
    "plain tensor": (
        "odd.mask = torch.arange(4) > 0",
        _lines(block_init="self.mask = None", block="h = h if self.mask is None else h * self.mask"),
    ),
    "place in a global": (
        "CHOSEN[0] = odd",
        _lines(top="CHOSEN = [None]", block="h = h / 2 if self is CHOSEN[0] else h", never="blocks as modules"),
    ),
    "weight's place in a global": (
        "WEIGHTS[0] = odd.up.weight",
        _lines(top="WEIGHTS = [None]", block="h = h / 2 if self.up.weight is WEIGHTS[0] else h", never="sharded"),
    ),
    "place in a set": (
        "SKIPPED.add(odd.up)",
        _lines(top="SKIPPED = set()", block="h = h / 2 if self.up in SKIPPED else h", never="blocks as modules"),
    ),
    "weak reference": (
        "LAST[0] = weakref.ref(odd.up)",
        _lines(
            top="import weakref\nLAST = [weakref.ref(nn.Module)]",
            block="h = h / 2 if self.up is LAST[0]() else h",
            never="blocks as modules",
        ),
    ),
    "entry by id": (
        "BY_ID[id(odd.up)] = 0.5",
        _lines(top="BY_ID = {}", block="h = h * BY_ID.get(id(self.up), 1)", never="a restart, on ranks"),
    ),
    "draw": (
        "odd.draws = 2",
        _lines(
            block_init="self.draws = 1", block="for _ in range(self.draws):\n    h = h + (torch.rand_like(h) < 2) / 8"
        ),
    ),
    "effect": (
        "odd.notes = True",
        _lines(
            block_init="self.notes = False",
            block="if self.notes:\n    self.noted = h.detach().mean()",
            parts="recomputed",  # since the backward pass then has the effect too
        ),
    ),
}

# These happen within the forward pass, in a hook that runs before each block.
_AROUND = {
    "a global": ("globals()['LEVEL'] = 0.5 if is_odd else 1.25", _lines(top="LEVEL = 1.25", block="h = h * LEVEL")),
    "a shared object": (
        "SHARED.level = 0.5 if is_odd else 1.25",
        _lines(top="SHARED = types.SimpleNamespace(level=1.25)", block="h = h * SHARED.level"),
    ),
    "a class": ("Block.level = 0.5 if is_odd else 1.25", _lines(block="h = h * self.level")),
    "the block": ("block.tilt = 0.5 if is_odd else 1.25", _lines(block="h = h * self.tilt")),
    "the model": (
        "net.slope = 0.5 if is_odd else 1.25",
        _lines(top="NETS = []", built="NETS.append(net)", block="h = h * NETS[0].slope", never="module"),
    ),
}


def _changes():
    for name, (change, lines) in _CHANGES.items():
        change = f"odd = net.blocks[ODD]\n{change}"
        yield f"odd {name}", Feature(built=change, needs=DEEP, **lines)
        yield (
            f"odd {name} later",
            Feature(between=f"if call == 3:\n{textwrap.indent(change, '    ')}", needs=DEEP, **lines),
        )
    for name, (change, lines) in _AROUND.items():
        hook = f"""
            def before_block(block, args, is_odd):
                {change}
            for at, block in enumerate(net.blocks):
                block.register_forward_pre_hook(functools.partial(before_block, is_odd=at == ODD))
        """
        never = ", ".join(filter(None, ("recomputed", lines.get("never"))))
        yield f"odd setting of {name}", Feature(setup=hook, needs=DEEP, **lines | {"never": never})


DIFFERENCES = Table((1, 1, 1, 0), dict(_changes()))
TABLES = [ODD_BLOCKS, DIFFERENCES]
