"""A wrapper subclass of a drawn make, and the places where a training program may have it."""

import random

from training_programs.tables import Feature, Table, one_of

WRAPPER = "a wrapper subclass"

# It stands for `data * scale * gain()`. `wrap` and `unwrap` are differentiable.
_CLASS = """
aten = torch.ops.aten
Pair = collections.namedtuple('Pair', 'gain name')
BOOST, RULES = 1.0, {{'boost': lambda x: x * 1.0}}
COPIES = {{aten.clone.default, aten._to_copy.default, aten.new_zeros.default, aten.empty_like.default}}
tree_leaves, tree_map_only = torch.utils._pytree.tree_leaves, torch.utils._pytree.tree_map_only


@dataclasses.dataclass(frozen=True)
class Recipe:
    gain: float


def context_of(gain):
    return {context}


class Scaled(torch.Tensor):
    {slots}
    boost = 1.0

    def __new__(cls, data, scale, context):
        options = dict(strides=data.stride(), dtype=data.dtype, device=data.device{options})
        return torch.Tensor._make_wrapper_subclass(cls, data.shape, **options)

    def __init__(self, data, scale, context):
        self._data, self._scale, self._context = data, scale, context

    def __repr__(self):
        return f'Scaled({{self._data}})'

    def __tensor_flatten__(self):
        return ['_data', '_scale'], self._context

    @classmethod
    def __tensor_unflatten__(cls, inner, context, *_):
        return cls(inner['_data'], inner['_scale'], context)

    def factor(self):
        factor = self._scale * {gain}
        return {boosted}

    {torch_function}

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        first, kwargs = args[0], kwargs or {{}}
        if op is torch.ops.prim.device.default:
            return first._data.device
        if isinstance(first, cls) and (op.is_view or op in COPIES):
            scale = first._scale if op.is_view else first._scale.to(kwargs.get('dtype') or first.dtype, copy=True)
            found = op(first._data, *args[1:], **kwargs)
            rebuilt = lambda each: type(first)(each, scale, first._context)
            return list(map(rebuilt, found)) if isinstance(found, list) else rebuilt(found)
        values = tree_map_only(cls, lambda each: each._data * each.factor(), args)
        result = op(*values, **kwargs)
        if op is torch.ops._c10d_functional.all_reduce.default:  # or eager would scale it while it is in flight
            result = torch.ops._c10d_functional.wait_tensor(result)
        if op._schema.is_mutable:
            written = [at for at, each in enumerate(op._schema.arguments[: len(args)]) if each.is_write]
            for target, value in zip(*(tree_leaves([each[at] for at in written]) for each in (args, values))):
                if isinstance(target, cls):
                    target._data.copy_(value / target.factor())
            return None if isinstance(first, list) else first
        return {result}


class Nested(Scaled):
    {no_slots}


class Gathered(Scaled):
    {no_slots}

    def fsdp_pre_all_gather(self, mesh, size, stride, module, policy):
        value, rows = self._data * self.factor(), -(-size[0] // mesh.size())
        (padded := value.new_zeros(rows, *size[1:]))[: len(value)] = value
        dist.all_reduce(peak := padded.abs().max() + 1, dist.ReduceOp.MAX, mesh.get_group())
        return (padded / peak,), peak

    def fsdp_post_all_gather(self, gathered, peak, dtype, *, out=None):
        if out is None:
            return Scaled(gathered[0], peak, context_of(1.0)), gathered
        out._scale = peak


def scaled(x, kind=Scaled, gain=2.0):
    scale = (x := plain(x)).new_full((), 0.75)
    return kind({inner}, scale, context_of(gain))


class Wrap(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: scaled(x))
    backward = staticmethod(lambda ctx, gradient: plain(gradient))


class Unwrap(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: plain(x))
    backward = staticmethod(lambda ctx, gradient: {gradient})


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x := scaled(x), y := scaled(y))
        return plain(x * y)

    @staticmethod
    def backward(ctx, gradient):
        x, y = ctx.saved_tensors
        return plain(scaled(gradient) * y), plain(gradient * x)


def plain(x):
    return plain(x._data * x.factor()) if isinstance(x, Scaled) else x


def wrap(x):
    return Wrap.apply(x)


def unwrap(x):
    return Unwrap.apply(x) if isinstance(x, Scaled) else x
"""
_OWN_FUNCTION = """@classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return (torch.Tensor.sin if function is torch.Tensor.tanh else function)(*args, **kwargs or {})"""
_KEPT = "tree_map_only(torch.Tensor, lambda each: scaled(each) if each.is_floating_point() else each, result)"
_TRAITS = [
    {
        "attributes": {"slots": "", "no_slots": "pass"},
        "slots": {"slots": "__slots__ = '_data', '_scale', '_context'", "no_slots": "__slots__ = ()"},
    },
    {
        "a number": {"context": "gain", "gain": "self._context"},
        "a named tuple": {"context": "Pair(gain, 'pair')", "gain": "self._context.gain"},
        "a dataclass": {"context": "Recipe(gain)", "gain": "self._context.gain"},
        "a dict": {"context": "{'gain': gain}", "gain": "self._context['gain']"},
    },
    {
        "a global": {"boosted": "factor * BOOST"},
        "a class attribute": {"boosted": "factor * self.boost"},
        "a table of rules": {"boosted": "RULES['boost'](factor)"},
    },
    {"no function": {"torch_function": ""}, "a torch function": {"torch_function": _OWN_FUNCTION}},
    {"its own device": {"options": ""}, "a dispatched device": {"options": ", dispatch_device=True"}},
    {
        "plain results": {"result": "result", "gradient": "gradient", "inner": "x / (gain * 0.75)"},
        "wrapped results": {"result": _KEPT, "gradient": "scaled(gradient)", "inner": "x / (gain * 0.75)"},
        "another within": {
            "result": "result",
            "gradient": "gradient",
            "inner": "x / 1.5 if kind is not Scaled else Inner(x / 1.5, scale / 1.5, context_of(2.0))",
        },
    },
]


def _drawn_class(seed):
    draw = random.Random(seed)
    names = [draw.choice(list(each)) for each in _TRAITS]
    source = _CLASS.format(**{key: text for each, name in zip(_TRAITS, names) for key, text in each[name].items()})
    if "another within" in names:  # a class of its own, since each takes its own instances apart
        outer = source[source.index("class Scaled") : source.index("class Nested")]
        source = source.replace("class Nested", outer.replace("Scaled", "Inner") + "class Nested")
    tags = ", ".join((WRAPPER, *names))
    return f"a subclass with {', '.join(names)}".replace(",", " +"), Feature(top=source, tags=tags, never="half")


CLASSES = one_of({"no subclass": Feature(weight=100), **dict(map(_drawn_class, range(40)))})


def _use(needs=WRAPPER, **others):
    return Feature(needs=needs, **others)


def _for_each_block(lines):
    return f"for block in net.blocks:\n    {lines}"


_FROZEN = "block.mix = nn.Parameter(scaled(torch.eye(4, dtype=dtype) + 0.1), requires_grad=False)"
_BUFFER = "net.register_buffer('mean', scaled(torch.ones(4, dtype=dtype)))"
_TRAINED = "block.up.weight = nn.Parameter(scaled(block.up.weight.detach(), {}))"
_PLAIN_RESULTS = "wrapped results, another within"

USES = Table(
    (1, 2, 3),
    {
        "a frozen wrapper": _use(
            built=_for_each_block(_FROZEN), block="h = unwrap(F.linear(h, self.mix))", tags="mix", never="sharded"
        ),
        "a wrapper as a buffer": _use(
            built=_BUFFER,
            net="h = h * plain(self.mean).clone()\nself.mean.mul_(0.5).add_(h.detach().mean((0, 1)).tanh())",
            tags="mean",
            never="ddp, tp",
        ),
        "a wrapper saved for the backward pass": _use(block="h = Product.apply(h, h.sin())"),
        "ops on a wrapper": _use(block="h = unwrap((wrap(h) * 0.5 + h).tanh())"),
        "a trained wrapper": _use(
            built=_for_each_block(_TRAINED.format("Nested")),
            tags="trained wrapper",
            never=f"tp, {_PLAIN_RESULTS}",
        ),
        "a trained wrapper with wrapped gradients": _use(
            built="net.gain = nn.Parameter(scaled(torch.ones(4, dtype=dtype)))",
            net="h = unwrap(h * self.gain)",
            tags="trained wrapper",
            never="sharded, AMSGrad that maximizes",  # the drawn class takes no `out=`
        ),
        "FSDP2's extension": _use(
            built=_for_each_block(_TRAINED.format("Gathered")),
            tags="trained wrapper",
            never=f"no wrapper, tp, ddp, a trained wrapper, {_PLAIN_RESULTS}",
        ),
        "a wrapper as a block's result": _use(
            built=_for_each_block("block.register_forward_hook(lambda module, args, h: unwrap(h))"),
            top="def rewrapped(forward):\n    return lambda self, h: wrap(forward(self, h)) * 1.0",
            precision="Block.forward = rewrapped(Block.forward)",
            tags="wrapped blocks",
        ),
        "a wrapper as a block's argument": _use(
            built=_for_each_block("block.register_forward_pre_hook(lambda module, args: (wrap(args[0]),))"),
            top="def unwrapping(forward):\n    return lambda self, h: forward(self, unwrap(h))",
            precision="Block.forward = unwrapping(Block.forward)",
        ),
        "a wrapper as a result": _use(after="shown.append(scaled(loss.detach().expand(2).clone()).detach())"),
        "a wrapper kept in the state": _use(
            setup="run.total = None",
            after="""
                if run.total is None:
                    run.total = scaled(torch.zeros_like(loss))
                run.total.add_(loss.detach())
            """,
        ),
        "a wrapper's scale replaced in the step": _use(
            setup="run.level = scaled(torch.ones(2, dtype=dtype))",
            loss="loss = loss * plain(run.level).mean()",
            after="run.level._scale = run.level._scale * 0.9",
        ),
    },
)


def _at_the_fourth_call(lines, needs):
    # Once `scaled` changes a value, a sum of wrapped gradients depends on its order.
    return _use(needs, between=f"if call == 3:\n    {lines}", never="" if "net." in lines else "wrapped results")


CHANGES = Table(
    (0, 1, 1),
    {
        "a global that dispatch reads": _at_the_fourth_call("globals()['BOOST'] = 1.25", "a global"),
        "a class attribute that dispatch reads": _at_the_fourth_call("Scaled.boost = 1.25", "a class attribute"),
        "a rule that dispatch calls": _at_the_fourth_call("RULES['boost'] = lambda x: x * 1.25", "a table of rules"),
        "a wrapper's method patched": _at_the_fourth_call("Scaled.factor = lambda self: self._scale * 1.5", WRAPPER),
        "a wrapper's context": _at_the_fourth_call("net.blocks[0].mix._context = context_of(3.0)", "mix"),
        "a wrapper's values": _at_the_fourth_call("net.blocks[-1].mix.mul_(0.5)", "mix"),
        "a wrapper's inner tensor": _at_the_fourth_call("net.mean._scale = net.mean._scale * 2", "mean"),
        "a wrapper made plain": _at_the_fourth_call("net.mean = plain(net.mean)", "mean"),
    },
)

TABLES = [CLASSES, USES, CHANGES]
