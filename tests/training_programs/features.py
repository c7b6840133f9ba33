"""The features of training itself. Tables are drawn in the order of `TABLES`."""

from training_programs.tables import ALWAYS, Feature, Table, one_of

ON_RANKS = "on ranks"

JOB = Table((0,), {ON_RANKS: Feature()})

COMPILED = one_of(
    {
        "step": Feature(setup="step = compile(step)", tags="function", weight=8),
        "module": Feature(inside_wrapper="model = net = compile(model)", tags="backward outside", weight=2),
        "wrapped module": Feature(outside_wrapper="model = compile(model)", tags="backward outside", needs=ON_RANKS),
        "blocks' forward": Feature(
            inside_wrapper="for block in net.blocks:\n    block.forward = compile(block.forward)",
            tags="backward outside, blocks",
        ),
        "blocks as modules": Feature(
            inside_wrapper="net.blocks = nn.ModuleList(map(compile, net.blocks))", tags="backward outside, blocks"
        ),
        "loss function": Feature(setup="loss_of = compile(loss_of)", tags="backward outside, function", parts="ddp"),
        "criterion": Feature(setup="criterion = compile(criterion)", tags="backward outside", weight=0.5),
    }
)

_SAME, _OWN = (f"x, y = helpers.batch(call, rows, length, is_own={each})" for each in (False, True))


def _ddp(options="", tags="", **others):
    wrapper = f"model = nn.parallel.DistributedDataParallel(model{options})"
    return Feature(wrapper=wrapper, batch=_OWN, needs=ON_RANKS, tags=f"ddp, {tags}", **others)


def _fsdp(options="", modules="*net.blocks, model", **others):
    wrapper = f"for each in [{modules}]:\n    fsdp.fully_shard(each, mesh=helpers.mesh(){options})"
    return Feature(wrapper=wrapper, batch=_OWN, needs=ON_RANKS, tags="fsdp, sharded", **others)


WRAPPERS = one_of(
    {
        "no wrapper": Feature(batch=_SAME, weight=0.5),
        "DDP": _ddp(tags="every parameter used", weight=2),
        "DDP that finds unused": _ddp(", find_unused_parameters=True"),
        "DDP with bucket views": _ddp(", gradient_as_bucket_view=True", tags="every parameter used", weight=0.5),
        "FSDP2": _fsdp(weight=2),
        "FSDP2 at the root": _fsdp(modules="model"),
        "FSDP2 that keeps weights": _fsdp(", reshard_after_forward=False", weight=0.5),
        "tensor parallel": Feature(
            built="helpers.split_tensors(net)", batch=_SAME, needs=ON_RANKS, tags="tp, sharded", weight=2
        ),
    }
)

# Adam divides by its `eps` where a gradient is only rounding, so that is set well above the rounding.
PRECISIONS = one_of(
    {
        "float64": Feature(precision="dtype, eps = torch.float64, 1e-8", weight=6),
        "float32": Feature(precision="dtype, eps = torch.float32, 1e-3", tags="rounds", weight=3),
        "bfloat16": Feature(precision="dtype, eps = torch.bfloat16, 0.1", tags="rounds, half"),
    }
)

DEPTHS = one_of(
    {
        "one block": Feature(blocks="self.blocks = nn.ModuleList([Block(0)])", weight=2),
        "two blocks": Feature(blocks="self.blocks = nn.ModuleList([Block(0), Block(1)])"),
        "six blocks": Feature(blocks="self.blocks = nn.ModuleList(map(Block, range(6)))", never="half"),
    }
)


def _homes(name):
    return one_of(
        {
            f"{name} in a closure": Feature(weight=2),
            f"{name} as an argument": Feature(home=(name, "argument"), weight=2),
            f"{name} as a global": Feature(globals=f"global {name}", weight=2),
            f"{name} as an attribute": Feature(
                top=f"class {name.title()}Owner:\n    pass",
                setup=f"{name}_owner = {name.title()}Owner()",
                stores=f"{name}_owner.held = {name}",
                home=(name, f"{name}_owner.held"),
            ),
            f"{name} as an item": Feature(
                top=f"{name}_table = {{}}", stores=f"{name}_table[0] = {name}", home=(name, f"{name}_table[0]")
            ),
        }
    )


STATES = one_of(
    {
        "a namespace": Feature(state="run = types.SimpleNamespace()"),
        "an ordinary object": Feature(top="class Run:\n    pass", state="run = Run()"),
    }
)

LAYERS = one_of(
    {
        "plain layers": Feature(layer="h = block(h)", weight=12),
        "checkpoint": Feature(layer="h = checkpoint(block, h, use_reentrant=False)", tags="recomputed", weight=2),
        "reentrant checkpoint": Feature(
            layer="h = checkpoint(block, h, use_reentrant=True)",
            tags="recomputed, reentrant",
            never="DDP that finds unused",
            parts="module, wrapped module, loss function",
        ),
        "reentrant checkpoint after frozen layers": Feature(
            built="net.embed.requires_grad_(False)",
            embedded="h.requires_grad_()",
            layer="h = checkpoint(block, h, use_reentrant=True)",
            tags="recomputed, reentrant, frozen",
            never="DDP that finds unused",
            parts="module, wrapped module, loss function",
        ),
        "each block twice": Feature(layer="h = block(block(h))"),
        "LayerDrop by a host draw": Feature(
            layer="if random.random() < 0.6:\n    h = block(h)",
            tags="unused",
            never="every parameter used",
            parts=ALWAYS,
        ),
        "LayerDrop by data": Feature(
            layer="if x[0, 0] != 2:\n    h = block(h)", tags="unused", never="every parameter used, six blocks"
        ),
    }
)

BLOCKS = Table(
    (0, 1, 1, 2),
    {
        "layer norm": Feature(block_init="self.norm = nn.LayerNorm(4)", block="h = F.gelu(self.norm(h))", never="tp"),
        "rms norm": Feature(block_init="self.rms = nn.RMSNorm(4, 1e-5)", block="h = self.rms(h * 1.5)", never="tp"),
        "gather": Feature(block="h = h + h.gather(-1, torch.tensor([3, 0, 0, 1]).expand(h.shape)) / 2"),
        "repeated index": Feature(block="h = h + h[..., torch.tensor([1, 1, -1, 0])] / 2"),
        "batch norm": Feature(
            block_init="self.stats_norm = nn.BatchNorm1d(4)", block="h = self.stats_norm(h.mT).mT", never="tp, half"
        ),
        "convolution": Feature(
            block_init="self.conv = nn.Conv1d(4, 4, 3, padding=1)", block="h = self.conv(h.mT).mT", never="tp"
        ),
        "attention with a key's bias": Feature(
            block_init="self.key = nn.Linear(4, 4)",
            # A mean, since the bias's gradient is mere rounding, which Adam magnifies if each block doubles `h`.
            block="h = (h + (h @ self.key(h).mT / 2).softmax(-1) @ h) / 2",
            never="tp",
        ),
        "causal attention": Feature(block="h = h + F.scaled_dot_product_attention(h, h, h, is_causal=True)"),
        "own index": Feature(block_init="self.index = index", block="h = h / (self.index + 2)", weight=2),
        "own index in a list": Feature(
            top="GAINS = [0.5, 1.5]", block_init="self.place = index", block="h = h * GAINS[self.place % 2]"
        ),
        "maximum": Feature(block="h = h - (h * 1.1).sin().amax(-1, keepdim=True)", never="half"),
        "max norm": Feature(block="h = h / (1 + (h * 0.7).norm(math.inf, -1, keepdim=True))", never="half"),
        "sinc": Feature(block="h = h + torch.sinc(h * (h > 0))"),
        "write through data": Feature(block="g = h * 1.5\nh = g.exp().clamp(max=2) * h\ng.data.mul_(0.5)"),
        "write to a view": Feature(block="h = h.clone()\nh[..., :2].mul_(0.5)\nh[:, 0] += 1"),
        "booleans with alpha": Feature(block="b = h.detach().abs() >= 0\nh = h * torch.add(b, b, alpha=2)"),
        "unused booleans": Feature(block="b = h.reshape(-1, 1) > 0\ntorch.add(b, b, alpha=2)"),
        "mixed dtypes": Feature(block="h = h + torch.arange(4, dtype=torch.int8).mul(100).div(64).to(h.dtype)"),
        "running mean": Feature(
            block_init="self.register_buffer('mean', torch.zeros(4))",
            block="self.mean.lerp_(h.detach().mean((0, 1)), 0.25)\nh = h - self.mean",
            never="recomputed",
        ),
        "replaced buffer": Feature(
            block_init="self.register_buffer('total', torch.zeros(4))",
            block="self.total = self.total + h.detach().mean((0, 1))",
            never="recomputed",
        ),
        "counter in a block": Feature(block_init="self.calls = 0", block="self.calls += 1", never="recomputed"),
        "shape as a key": Feature(
            block_init="self.ramps = {}",
            block="""
                if h.shape not in self.ramps:
                    self.ramps[h.shape] = torch.arange(h.shape[1], dtype=h.dtype)[:, None] / 8
                h = h + self.ramps[h.shape]
            """,
            never="recomputed",
        ),
        "memoised table": Feature(
            top="@functools.cache\ndef ramp(length):\n    return torch.arange(length)[:, None] / 8",
            block="h = h + ramp(h.shape[1]).to(h.dtype)",
            never="recomputed",
        ),
        "deep copy of a tensor": Feature(block="h = h + copy.deepcopy(h.detach()) / 4"),
        "tensor of scalar tensors": Feature(
            block="g = h.detach()\nh = h * torch.tensor([g.cos().mean(), g.mean()])[0]"
        ),
        "is compiling": Feature(block="if not torch.compiler.is_compiling():\n    h.detach().double().cpu().numpy()"),
        "training flag": Feature(block="h = h * (0.9 if self.training else 1.1)"),
        "custom function": Feature(
            top="""
                class Rounded(torch.autograd.Function):
                    forward = staticmethod(lambda ctx, h: h.sin())
                    backward = staticmethod(lambda ctx, gradient: gradient / 2)
            """,
            block="h = Rounded.apply(h)",
        ),
        "backward registered anew": Feature(
            built="helpers.doubled.register_autograd(lambda ctx, gradient: gradient * 2)",
            block="h = helpers.doubled(h) / 2",
            between="if call == 3:\n    helpers.doubled.register_autograd(lambda ctx, gradient: -gradient)",
        ),
        "draw that cancels": Feature(block="noise = torch.rand_like(h)\nh = h + (noise - noise)"),
        "jvp": Feature(
            block="""
                g = h.detach()
                h = h + torch.func.jvp(lambda g: F.silu(F.layer_norm(g, (4,))), (g,), (g.cos(),))[1] / 4
            """,
            never="recomputed, half",
        ),
        "experts that were hit": Feature(
            block="""
                for expert in (h.detach()[0, 0] > 0).nonzero()[:2, 0].tolist():
                    h = h + h[..., expert, None] / 8
            """,
            never="half",
            parts=ALWAYS,
        ),
    },
)

MODELS = Table(
    (0, 0, 1, 2),
    {
        "tied weights": Feature(net_init="self.head.weight = self.embed.weight", never="tp"),
        "frozen embedding": Feature(built="net.embed.requires_grad_(False)", tags="frozen", never="reentrant"),
        "unused parameter": Feature(
            net_init="self.spare = nn.Linear(2, 2)", tags="unused", never="every parameter used, tp"
        ),
        "auxiliary loss on the module": Feature(net="self.aux = h.square().mean()", loss="loss = loss + net.aux / 4"),
        "auxiliary loss in a global": Feature(
            top="extras = []", net="extras.append(h.square().mean())", loss="loss = loss + extras.pop() / 4"
        ),
        "hidden tensor in the loss": Feature(
            block="self.hidden = h\nh = h.sin()",
            loss="loss = loss + net.blocks[0].hidden.square().mean()",
            never="recomputed, unused",
            parts="backward outside",
        ),
        "retain_grad on a hidden tensor": Feature(
            net="if h.requires_grad:\n    h.retain_grad()\n    self.kept = h",
            gradients="shown.append(net.kept.grad)",
            never="frozen",
            parts=ALWAYS,
        ),
        "retain_grad from outside": Feature(
            net="self.last = h",
            loss="net.last.retain_grad()",
            tags="watched from outside",
            gradients="shown.append(net.last.grad)",
            never="frozen",
            parts=ALWAYS,
        ),
        "hook on a hidden tensor": Feature(net="if h.requires_grad:\n    h.register_hook(lambda g: g * 0.5)"),
        "hook from outside on a hidden tensor": Feature(
            net="self.hooked = h",
            loss="net.hooked.register_hook(lambda g: g * 0.5)",
            tags="watched from outside",
            never="frozen",
            parts="backward outside",
        ),
        "weight decay in the loss": Feature(loss="loss = loss + net.head.weight.square().sum() / 16", never="sharded"),
        "write to a weight in forward": Feature(
            embedded="self.head.weight.data.mul_(0.95)", parts="fsdp, backward outside"
        ),
        "forward that a trainer assigns": Feature(
            setup="net.forward = functools.partial(lambda inner, x: inner(x.flip(1)), net.forward)"
        ),
        "forward assigned around the compiled one": Feature(
            setup="""
                inner = model.forward
                model.forward = types.MethodType(lambda self, x: inner(x.flip(1)), model)
            """,
            never="forward that a trainer assigns",
        ),
    },
)

RESULTS = one_of(
    {
        "returns a tensor": Feature(returns="return logits", forward="logits = model(x)", weight=6),
        "returns a tuple": Feature(returns="return logits, h.detach(), None, 3", forward="logits = model(x)[0]"),
        "returns a dict": Feature(returns="return {'a': [logits], 'h': h}", forward="logits = model(x)['a'][0]"),
        "returns a dataclass": Feature(
            top="@dataclasses.dataclass\nclass Output:\n    logits: torch.Tensor",
            returns="return Output(logits)",
            forward="logits = model(x).logits",
        ),
        "returns an object": Feature(
            returns="return types.SimpleNamespace(logits=logits)",
            forward="logits = model(x).logits",
            never="DDP that finds unused, fsdp",
        ),
        "returns a distribution": Feature(
            returns="return torch.distributions.Categorical(logits=logits, validate_args=False)",
            forward="logits = model(x).logits",
            never="DDP that finds unused, fsdp",
        ),
        "returns a function": Feature(
            returns="return lambda: logits",
            forward="logits = model(x)()",
            never="DDP that finds unused, fsdp",
            parts="module, wrapped module",
        ),
        "stores its result": Feature(
            returns="self.logits = logits", forward="model(x)\nlogits = net.logits", never="DDP that finds unused, fsdp"
        ),
    }
)

CRITERIA = one_of(
    {
        "squares": Feature(criterion="return (logits - y[..., None] / 8).square().mean()", weight=2),
        "cross entropy": Feature(criterion="return F.cross_entropy(logits.flatten(0, 1), y.flatten())", weight=2),
        "smoothed labels": Feature(criterion="return F.cross_entropy(logits.mT, y, label_smoothing=0.1)"),
        "a fully masked batch": Feature(
            criterion="return F.cross_entropy(logits.flatten(0, 1), y.flatten())",
            between="y[: rows if call == 3 else 1] = -100",
            tags="nan",
        ),
        "rows by a mask": Feature(criterion="return logits[y > 1].logsumexp(-1).mean()"),
    }
)

PARAMETERS = one_of(
    {
        "one group": Feature(parameters="groups = list(net.parameters())", weight=3),
        "two groups": Feature(
            parameters="first, *rest = net.parameters()\ngroups = [{'params': rest}, {'params': [first], 'lr': 0.02}]"
        ),
        "not every parameter": Feature(parameters="groups = list(net.parameters())[1:]", weight=0.5),
    }
)


def _optimizer(call, **others):
    return Feature(optimizer=f"optimizer = {call}", **others)


OPTIMIZERS = one_of(
    {
        "SGD": _optimizer("optim.SGD(groups, 0.05)", weight=4),
        "momentum": _optimizer("optim.SGD(groups, 0.05, momentum=0.9, weight_decay=0.1)", tags="has momentum"),
        "Nesterov with foreach": _optimizer(
            "optim.SGD(groups, 0.05, momentum=0.9, nesterov=True, foreach=True)", tags="has momentum"
        ),
        # In bfloat16, PyTorch's own kernel leaves most of its momentum uninitialised.
        "fused SGD": _optimizer(
            "optim.SGD(groups, 0.05, momentum=0.5, fused=True)", never="sharded, unused, frozen, bfloat16"
        ),
        "Adam": _optimizer("optim.Adam(groups, 0.03, eps=eps)", tags="has momentum", weight=3),
        "AdamW with foreach": _optimizer("optim.AdamW(groups, 0.03, eps=eps, foreach=True)", tags="has momentum"),
        "fused AdamW": _optimizer("optim.AdamW(groups, 0.03, eps=eps, fused=True)", tags="has momentum", weight=2),
        "AMSGrad that maximizes": _optimizer("optim.Adam(groups, 0.01, eps=eps, amsgrad=True, maximize=True)"),
        "a tensor as the rate": _optimizer("optim.AdamW(groups, torch.tensor(0.03), eps=eps)", never="sharded"),
        "RMSprop": _optimizer("optim.RMSprop(groups, 0.005, eps=eps, centered=True, momentum=0.5)", weight=0.5),
        "Adagrad": _optimizer("optim.Adagrad(groups, 0.03, lr_decay=0.1, eps=eps)", weight=0.5),
        "NAdam": _optimizer("optim.NAdam(groups, 0.03, eps=eps)", weight=0.5),
        "a subclass of Adam": _optimizer("Tuned(groups, 0.03, eps=eps)", top="class Tuned(optim.Adam):\n    pass"),
        "a subclass with its own step": _optimizer(
            "Counting(groups, 0.03, eps=eps)",
            top="""
                class Counting(optim.AdamW):
                    updates = 0

                    def step(self, closure=None):
                        self.updates += 1
                        loss = super().step(closure)
                        for state in filter(None, self.state.values()):
                            state['exp_avg'].mul_(0.5)
                        return loss
            """,
        ),
        "an optimizer of its own": _optimizer(
            "Averaging(groups, {'lr': 0.05})",
            top="""
                class Averaging(optim.Optimizer):
                    @torch.no_grad()
                    def step(self):
                        for group in self.param_groups:
                            for each in (each for each in group['params'] if each.grad is not None):
                                state = self.state[each]
                                state['mean'] = each.grad / 2 + (state['mean'] / 2 if state else 0)
                                each.sub_(state['mean'] * group['lr'])
            """,
        ),
    }
)

BACKWARDS = one_of(
    {
        "one pass": Feature(backward="loss = loss_of(x, y, scale)\nloss.backward()", weight=10),
        "scaled loss": Feature(backward="loss = loss_of(x, y, scale)\n(loss * scale).backward()", weight=2),
        "two passes": Feature(
            backward="for each in (x, x.flip(0)):\n    loss = loss_of(each, y, scale)\n    loss.backward()"
        ),
        "two forward passes": Feature(
            backward="loss = loss_of(x, y, scale) + loss_of(x.flip(0), y, scale)\nloss.backward()",
            never="reentrant, batch norm, write to a weight in forward",
            parts="backward outside",
        ),
        "retained graph": Feature(
            backward="loss = loss_of(x, y, scale)\nloss.backward(retain_graph=True)\n(loss / 2).backward()",
            never="ddp, fsdp, reentrant",
        ),
        "no_sync within the step": Feature(
            backward="""
                with model.no_sync():
                    loss_of(x.flip(0), y, scale).backward()
                loss = loss_of(x, y, scale)
                loss.backward()
            """,
            needs="ddp",
            weight=4,
        ),
        "FSDP2 that accumulates": Feature(
            backward="""
                for is_last in (False, True):
                    model.set_requires_gradient_sync(is_last)
                    loss = loss_of(x, y, scale)
                    loss.backward()
            """,
            needs="fsdp",
            weight=3,
        ),
        "autograd.grad": Feature(
            backward="""
                loss, leaves = loss_of(x, y, scale), [each for each in net.parameters() if each.requires_grad]
                for each, gradient in zip(leaves, torch.autograd.grad(loss, leaves, allow_unused=True)):
                    each.grad = gradient if gradient is None else gradient.contiguous().clone()
            """,
            never="ddp, fsdp, reentrant, retain_grad on a hidden tensor, retain_grad from outside",
        ),
        "second derivative": Feature(
            backward="""
                loss = loss_of(x, y, scale)
                (slope,) = torch.autograd.grad(loss, net.embed.weight, create_graph=True)
                (loss + slope.square().sum()).backward()
            """,
            never="ddp, sharded, reentrant, frozen, causal attention, half, nan, watched from outside",
            parts="backward outside",
        ),
        "autocast": Feature(
            backward="""
                with torch.autocast(x.device.type, torch.bfloat16):
                    loss = loss_of(x, y, scale)
                loss.backward()
            """,
            needs="float32",
            tags="half",
            weight=2,
        ),
    }
)

UPDATES = one_of(
    {
        "clears after": Feature(update="optimizer.step()\noptimizer.zero_grad()", weight=4),
        "clears before": Feature(before="optimizer.zero_grad()", update="optimizer.step()", weight=3),
        "zeroes": Feature(update="optimizer.step()\nmodel.zero_grad(set_to_none=False)"),
        "never clears": Feature(update="optimizer.step()"),
        "every second call": Feature(
            setup="run.micro = 0",
            update="run.micro += 1\nif run.micro % 2 == 0:\n    optimizer.step()\n    optimizer.zero_grad()",
        ),
        "skipped by data": Feature(update="if x[0, 0] < 7:\n    optimizer.step()\noptimizer.zero_grad()"),
        "updates outside": Feature(afterwards="optimizer.step()\noptimizer.zero_grad()"),
    }
)

CALLS = one_of(
    {
        "a plain call": Feature(call="result = step(x, y, scale)", weight=12),
        "by keyword": Feature(call="result = step(x, scale=scale, y=y)"),
        "no_sync around the step": Feature(
            call="with model.no_sync() if call % 2 == 0 else contextlib.nullcontext():\n    result = step(x, y, scale)",
            needs="ddp",
            weight=5,
        ),
        "an error of its own": Feature(
            after="if x[0, 0] == 7:\n    raise KeyError('seven')",
            call="try:\n    result = step(x, y, scale)\nexcept KeyError:\n    result = 'raised'",
            parts="step",
        ),
    }
)


def _scheduler(call, at="after", arguments="", **others):
    name = call.partition("(")[0].lower()
    return Feature(
        **{"setup": f"schedulers[{name!r}] = lr_scheduler.{call}", at: f"schedulers[{name!r}].step({arguments})"},
        **others,
    )


SCHEDULERS = Table(
    (0, 0, 0, 1, 1, 2, 3),
    {
        "StepLR": _scheduler("StepLR(optimizer, 2, 0.5)"),
        "ExponentialLR before the update": _scheduler("ExponentialLR(optimizer, 0.8)", at="gradients"),
        "CosineAnnealingLR": _scheduler("CosineAnnealingLR(optimizer, 6)"),
        "LinearLR outside": _scheduler("LinearLR(optimizer, 0.5, total_iters=3)", at="afterwards"),
        "OneCycleLR": _scheduler("OneCycleLR(optimizer, 0.05, total_steps=12)", needs="has momentum"),
        "LambdaLR of the step's counter": _scheduler(
            "LambdaLR(optimizer, lambda _: 1 / (1 + run.tokens / 16))", built="run.tokens = 0", before="run.tokens += 4"
        ),
        "MultiplicativeLR of a later counter": _scheduler(
            "MultiplicativeLR(optimizer, lambda _: 1 - run.later / 16)",
            at="before",
            built="run.later = 0",
            after="run.later += 1",
        ),
        "SequentialLR": _scheduler(
            "SequentialLR(optimizer, [lr_scheduler.ConstantLR(optimizer), lr_scheduler.StepLR(optimizer, 1)], [2])"
        ),
        "ChainedScheduler": _scheduler(
            "ChainedScheduler([lr_scheduler.ConstantLR(optimizer, 0.5, 2), lr_scheduler.StepLR(optimizer, 2)])"
        ),
        "ReduceLROnPlateau": _scheduler("ReduceLROnPlateau(optimizer, patience=0)", arguments="x[0, 0].item()"),
        "a rate set by hand": Feature(before="for group in optimizer.param_groups:\n    group['lr'] = scale / 16"),
        "a rate that is read": Feature(after="shown.append(optimizer.param_groups[0]['lr'] * 1)"),
    },
)

HOOKS = Table(
    (0, 0, 0, 1, 2),
    {
        "forward hook": Feature(setup="net.blocks[0].register_forward_hook(lambda module, args, h: h * 0.9)"),
        "forward pre-hook": Feature(setup="net.blocks[0].register_forward_pre_hook(lambda module, args: args[0] + 1)"),
        "hook that records": Feature(
            setup="net.head.register_forward_hook(lambda module, args, out: run.seen.append(out.detach().mean()))"
        ),
        "backward hook": Feature(
            setup="net.head.register_full_backward_hook(lambda module, found, given: (found[0] * 0.5,))",
            never="frozen, tp",
        ),
        "gradient hook": Feature(setup="net.head.bias.register_hook(lambda gradient: gradient * 0.5)", never="fsdp"),
        "gradient hook that records": Feature(
            setup="net.head.bias.register_hook(lambda gradient: run.seen.append(gradient.clone()))", never="fsdp"
        ),
        "hook after accumulation": Feature(
            setup="net.head.bias.register_post_accumulate_grad_hook(lambda each: run.seen.append(each.grad.clone()))",
            never="sharded",
        ),
        "optimizer hook": Feature(setup="optimizer.register_step_post_hook(lambda *_: run.seen.append('stepped'))"),
    },
)

_LARGER = {"between": "scale = 0.75 if call == 2 else 0.5", "never": "Adagrad"}

STEPS = Table(
    (0, 1, 1, 2),
    {
        "clipped norm": Feature(gradients="shown.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))", weight=2),
        "clipped values": Feature(gradients="nn.utils.clip_grad_value_(net.parameters(), 0.05)", never="sharded"),
        "returned gradient": Feature(gradients="shown.append(net.head.bias.grad)", never="no_sync around the step"),
        "state cleared in the step": Feature(after="if scale > 0.6:\n    optimizer.state.clear()", **_LARGER),
        "state replaced in the step": Feature(
            after="if scale > 0.6:\n    optimizer.state = collections.defaultdict(dict)", **_LARGER
        ),
        "state dropped for one parameter": Feature(
            after="optimizer.state.pop(net.head.bias, None)", never="Adagrad, fused SGD"
        ),
        "moving average": Feature(
            setup="run.average = net.head.weight.detach().clone()",
            after="run.average.lerp_(net.head.weight.detach(), 0.25)",
        ),
        "write to a weight after the update": Feature(after="with torch.no_grad():\n    net.head.weight.mul_(0.9)"),
        "write to a weight before the forward pass": Feature(before="net.head.weight.data.mul_(0.9)", parts="fsdp"),
        "write to a weight before the backward pass": Feature(loss="net.head.bias.data.add_(0.125)", parts="fsdp"),
        "write to the batch": Feature(before="x[-1].add_(1).remainder_(8)"),
        "write through an expanded tensor": Feature(
            setup="run.wide = torch.zeros(1).expand(3)", after="run.wide[0].add_(1)"
        ),
        "write to overlapping tensors": Feature(
            setup="run.whole = torch.zeros(4)\nrun.part = run.whole[1:]", after="run.part.add_(1)\nrun.whole.mul_(2)"
        ),
        "evaluation": Feature(
            after="with torch.no_grad():\n    shown.append(net.head(net.embed(x)).sum())", never="fsdp"
        ),
        "input with history": Feature(
            setup="run.source = torch.ones(2, dtype=dtype, requires_grad=True)",
            between="run.derived = run.source.exp()",
            loss="loss = loss * run.derived.mean() / 2",
            never="two passes, no_sync within the step, FSDP2 that accumulates, FSDP2 that keeps weights",
            parts="step",
        ),
        "input that takes a gradient": Feature(
            between="run.used, run.unused = (torch.ones(1, dtype=dtype, requires_grad=True) for _ in range(2))",
            loss="loss = (loss + run.used).sum() + run.unused.detach().sum()",
        ),
        "custom draw under a checkpoint": Feature(
            after="""
                ones = torch.ones(32, requires_grad=True)
                masked = checkpoint(lambda each: each * helpers.mask_like(each.detach()), ones, use_reentrant=False)
                shown.append((torch.autograd.grad(masked.sum(), ones)[0] == masked).all())
            """
        ),
        "reduced metric": Feature(
            after="total = loss.detach().clone()\ndist.all_reduce(total)\nshown.append(total)", needs=ON_RANKS, weight=3
        ),
        "rank in arithmetic": Feature(after="shown.append(x.sum() + dist.get_rank())", needs=ON_RANKS, weight=2),
        "output on one rank": Feature(
            after="if dist.get_rank() == 0:\n    print(f'loss {loss.item():.4f}')", needs=ON_RANKS, weight=2
        ),
        "host draw on one rank": Feature(
            after="if dist.get_rank() == 1:\n    shown.append(random.random())", needs=ON_RANKS, parts="step", weight=2
        ),
    },
)


def _at_the_fourth_call(line, slot="between", **others):
    """By then the fast path is in use."""
    return Feature(**{slot: f"if call == 3:\n    {line}"}, **others)


CHANGES = Table(
    (0, 1, 1, 2),
    {
        "a restart": Feature(weight=3),  # the whole program runs again, from the cache
        "a step compiled anew": _at_the_fourth_call("step = compile(getattr(step, 'fn', step))", needs="step"),
        "another batch size": _at_the_fourth_call("rows = 2", "sizes"),
        "a batch of one": _at_the_fourth_call("rows = 1", "sizes", never="nan", weight=0.5),
        "changing lengths": Feature(sizes="length = 4 + call % 3", weight=0.5),
        "a transposed batch": _at_the_fourth_call("x = x.T.contiguous().T"),
        "a changing float": Feature(between="scale = 1 / (2 + call)"),
        "eval mode": Feature(between="model.train(call != 3)"),
        "a new rate": _at_the_fourth_call("optimizer.param_groups[0]['lr'] *= 0.5"),
        "a new weight decay": _at_the_fourth_call("optimizer.param_groups[0]['weight_decay'] = 0.25"),
        "state cleared": _at_the_fourth_call("optimizer.state.clear()", never="Adagrad"),
        "state loaded": _at_the_fourth_call("optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))"),
        "weights loaded": _at_the_fourth_call("net.load_state_dict({k: v / 2 for k, v in net.state_dict().items()})"),
        "a weight's data replaced": _at_the_fourth_call(
            "net.head.bias.data = net.head.bias.data + 1", never="sharded, ddp"
        ),
        "a layer frozen": _at_the_fourth_call("net.blocks[0].up.requires_grad_(False)", never="ddp, fsdp"),
        "a layer replaced": _at_the_fourth_call(
            # A compiled step's draws leave the generator in another state than eager's do.
            "torch.manual_seed(1); net.blocks[0].up = nn.Linear(4, 6, dtype=dtype)",
            never="ddp, sharded",
        ),
        "a hook added": _at_the_fourth_call("net.embed.register_forward_hook(lambda module, args, h: h * 0.5)"),
        "a hook removed": _at_the_fourth_call(
            "handle.remove()", setup="handle = net.embed.register_forward_hook(lambda module, args, h: h + 1)"
        ),
        "gradients dropped": _at_the_fourth_call("net.zero_grad()"),
        "a global that changes": _at_the_fourth_call("globals()['GAIN'] = 0.5", top="GAIN = 1.5", block="h = h * GAIN"),
        "a patched method": _at_the_fourth_call(
            "Block.bend = lambda self, h: h.cos()",
            built="Block.bend = lambda self, h: h.sin()",
            block="h = self.bend(h)",
        ),
        "a call under no_grad": _at_the_fourth_call(
            "with torch.no_grad():\n        model(x)", never="fsdp, auxiliary loss in a global"
        ),
    },
)

BUDGETS = Table((0, 0, 0, 0, 0, 0, 0, 1), {"the least memory budget": Feature()})

TABLES = [
    JOB,
    COMPILED,
    WRAPPERS,
    PRECISIONS,
    DEPTHS,
    STATES,
    *map(_homes, ("model", "net", "optimizer", "schedulers", "run")),
    LAYERS,
    BLOCKS,
    MODELS,
    RESULTS,
    CRITERIA,
    PARAMETERS,
    OPTIMIZERS,
    BACKWARDS,
    UPDATES,
    CALLS,
    SCHEDULERS,
    HOOKS,
    STEPS,
    CHANGES,
    BUDGETS,
]
