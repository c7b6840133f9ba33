"""The Python that a step runs beside its tensors: what a trace gives a stand-in for, and what it cannot follow."""

from training_programs.tables import ALWAYS, Feature, Table


def _crossed(sources, uses, whole, weight):
    """Each use of each source, at the step's end. The `whole` uses must compile whole."""
    return {
        f"{source}: {use}": Feature(
            **lines | {"after": f"{lines['after']}\n{line}"},
            parts="" if use in whole else "step",
            weight=weight / len(sources) / len(uses),
        )
        for source, lines in sources.items()
        for use, line in uses.items()
    }


# These values are exact, and their texts differ in length from call to call.
_TEXTS = _crossed(
    {
        "f-string": {"after": "text = f'é {(x[0, 0] ** 3 / 4).item():.2f}'"},
        "str of an item": {"after": "text = str((x[0, 0] ** 3).item())"},
        "percent format": {"after": "text = '%.1f' % (x[0, 0] ** 3 / 2)"},
        "text of a tensor": {"after": "text = f'{x[0, :2] ** 3}'"},
        "text of a float": {"between": "scale = 0.5 ** (1 + call)", "after": "text = f'{scale}'"},
    },
    {
        "printed": "print(text, 'and', text, sep='|')",
        "written": "sys.stdout.write(text + '\\n')",
        "stored": "run.seen.append(text)",
        "returned": "shown.append('at ' + text)",
        "joined": "print(', '.join([text, text]))",
        "escaped": "print(json.dumps({'text': text}))",
        "measured": "shown.append(len(text))",
        "padded": "print(f'{text:>12}|', text.ljust(12, '.'))",
        "sliced": "shown.append(text[-3:])",
        "compared": "shown.append([text == '8', text.endswith('5'), '3' in text, text < '5'])",
        "encoded": "shown.append(text.encode())",
        "in a repr": "print([text], f'{text!r} {text!a}')",
        "as a key": "run.seen.append({text: 1}.get('8'))",
        "replaced": "shown.append(text.replace('.', ',').upper().split('5'))",
        "count of a write": "shown.append(sys.stdout.write(text))",
    },
    whole=("printed", "written", "stored", "returned", "joined"),
    weight=8,
)

_NUMBERS = _crossed(
    {
        "counter": {"setup": "run.steps = 0", "after": "run.steps += 1\nn = run.steps"},
        "float argument": {"between": "scale = 0.5 ** (1 + call)", "after": "n = scale"},
        "size": {"tags": "sizes", "sizes": "length = 4 + call % 3", "after": "n = x.shape[1]"},
        "item": {"after": "n = x[0, 0].item()"},
    },
    {
        "arithmetic": "shown.append(x * (n / 2 + 1))",
        "stored": "run.last = n",
        "isinstance": "shown.append([isinstance(n, int), isinstance(n, float)])",
        "type": "shown.append([type(n) is int, type(n) is float, type(n).__name__, n.__class__.__name__])",
        "NumPy": "shown.append([float(np.sqrt(n)), str(np.array([n]).dtype), np.isscalar(n)])",
        "hashed": "shown.append([hash(n), n in {1, 2, 0.25, 5}])",
        "as a key": "shown.append({2: 'two', 0.25: 'quarter', 5: 'five'}.get(n))",
        "JSON": "print(json.dumps([n]))",
        "matched": "match n:\n    case int():\n        print('int')\n    case float():\n        print('float')",
        "math": "shown.append([math.floor(n), round(n / 3, 2), divmod(n, 2), math.isclose(n, 2)])",
        "copied": "shown.append(copy.deepcopy({'n': n}))",
        "methods": "shown.append([n.real, n.as_integer_ratio()])",
    },
    whole=("arithmetic", "stored", "isinstance"),
    weight=8,
)

_CONTAINERS = _crossed(
    {
        "list": {"built": "run.kept = []", "after": "kept = run.kept\nkept.append(x.sum())"},
        "deque": {"built": "run.recent = collections.deque(maxlen=3)", "after": "kept = run.recent\nkept.append(1)"},
        "dict": {"built": "run.table = {}", "after": "kept = run.table\nkept['loss'] = loss.detach()"},
        "set": {"built": "run.names = set()", "after": "kept = run.names\nkept.add('loss')"},
        "global list": {
            "top": "history = []",
            "built": "run.history = history",
            "after": "history.append(loss.item())\nkept = run.history",
        },
    },
    {
        "only written": "",
        "length": "shown.append(len(kept))",
        "truth": "shown.append(bool(kept))",
        "type": "shown.append([type(kept).__name__, isinstance(kept, list | dict)])",
        "identity": "shown.append([kept is each for each in vars(run).values()])",
        "returned": "shown.append(kept)",
        "stored again": "run.again = kept",
        "read": "shown.append(list(kept))",
        "copied": "shown.append(copy.copy(kept))",
        "cleared": "if len(kept) > 2:\n    kept.clear()",
    },
    whole=("only written", "length"),
    weight=6,
)

_LOGGER = """
    logger, handler = logging.getLogger('drawn'), logging.StreamHandler(sys.stdout)
    logger.handlers, logger.filters, logger.propagate = [handler], [], False
    logger.setLevel(logging.INFO)
"""
_LOGS = _crossed(
    {
        "logger": {"built": _LOGGER, "after": ""},
        "filter that reads state": {
            "built": _LOGGER + "    run.phase = 0\n    logger.addFilter(lambda record: run.phase == 1)",
            "after": "run.phase = 1\nlogger.info('within')\nrun.phase = 2",
        },
        "handler that keeps arguments": {
            "built": _LOGGER + "    handler.emit = lambda record: run.seen.append([record.msg, record.args])",
            "after": "",
        },
        "handler that counts gradients": {
            "built": _LOGGER + "    handler.emit = lambda _: print(sum(p.grad is None for p in net.parameters()))",
            "after": "",
        },
        "level that changes": {"built": _LOGGER, "between": "logger.setLevel(30 if call == 3 else 20)", "after": ""},
    },
    {
        "a loss": "logger.info('loss %.4f', loss.item())",
        "a text": "logger.warning(f'loss {loss.item():.4f}')",
        "a list that then changes": "items = [1]\nlogger.info('%s', items)\nitems.append(2)",
        "a tensor that then changes": "count = x.sum()\nlogger.info('%s', count)\ncount += 1",
        "an exception": "logger.info('failed', exc_info=KeyError('key'))",
    },
    whole=(),
    weight=4,
)


def _unusual(**lines):
    """It is within the step's own body, so what is compiled below that must still be whole."""
    return Feature(parts="step", **lines)


_OTHERS = {
    "logged loss": Feature(built=_LOGGER, after="logger.info('loss %.4f', loss.item())", weight=2),
    "printed loss": Feature(after="print(f'loss {loss.item():.4f}')", weight=2),
    "warning": Feature(after="warnings.warn(f'first token {x[0, 0].item()}', ResourceWarning)"),
    "metrics": Feature(
        setup="run.sums = collections.defaultdict(float)",
        after="run.sums['loss'] += loss.item()\nrun.sums['tokens'] += y.numel()",
        weight=2,
    ),
    "best so far": Feature(setup="run.best = 0", after="if x[0, 0] > run.best:\n    run.best = x[0, 0].item()"),
    "global counter": Feature(top="calls = 0", before="global calls\ncalls += 1", afterwards="run.calls = calls"),
    "write to a file": Feature(
        setup="run.file = tempfile.TemporaryFile('w+')", after="run.file.write(f'{x[0, 0].item()}\\n')"
    ),
    "print to a buffer": Feature(setup="run.buffer = io.StringIO()", after="print(x[0, 0].item(), file=run.buffer)"),
    "read of a file": _unusual(
        setup="run.lines = io.StringIO('1\\n2\\n3\\n4\\n5\\n')", after="shown.append(run.lines.readline())"
    ),
    "file opened in the step": _unusual(
        setup="run.named = tempfile.NamedTemporaryFile('w+')",
        after="with open(run.named.name, 'a') as file:\n    file.write('step\\n')",
    ),
    "clock": _unusual(
        between="started = time.perf_counter()",
        after="shown.append(time.perf_counter() > started)",
    ),
    "try around an index": _unusual(
        after="try:\n    shown.append(torch.arange(4)[x[0, :1]])\nexcept IndexError:\n    shown.append('outside')"
    ),
    "try around a factorization": _unusual(
        after="""
            try:
                shown.append(torch.linalg.cholesky(torch.eye(2) * (5 - x[0, 0])))
            except torch.linalg.LinAlgError:
                shown.append('not positive')
        """
    ),
    "suppressed error": _unusual(
        after="with contextlib.suppress(RuntimeError):\n    shown.append(F.one_hot(x[0, 0], 4))"
    ),
    "finally": Feature(after="try:\n    shown.append(x + 1)\nfinally:\n    run.seen.append('finally')"),
    "an argument returned": Feature(after="shown += [x, x.contiguous(), x.long(), x.view_as(x), run]"),
    "one tensor stored twice": Feature(after="run.first = run.second = x + 1\nshown.append(run.first)"),
    "one list stored twice": Feature(after="run.left = run.right = [x.sum()]\nshown.append(run.left)"),
    "equal tensors": Feature(after="shown += [x * 1, x * 1, x.clone(), x + 0]"),
    "a sentinel": _unusual(top="MISSING = object()", setup="run.missing = MISSING", after="shown.append(MISSING)"),
    "compared with the last batch": _unusual(
        setup="run.batch = None",
        between="x = run.batch if call == 3 else x",
        after="shown.append(x is run.batch)\nrun.batch = x",
        never="another batch size, a batch of one, changing lengths, sizes",
    ),
    "ids": _unusual(after="shown.append([id(x) == id(x.long()), id(x) == id(y), len({id(x), id(y), id(x)})])"),
    "draw from random": _unusual(before="scale = random.uniform(0.2, 0.4)", after="shown.append(scale)"),
    "draw from NumPy": _unusual(after="shown.append(x * np.random.rand())"),
    "own generator of NumPy": _unusual(
        setup="generator = np.random.default_rng(0)", after="shown.append(int(generator.integers(100)))"
    ),
    "own Random": _unusual(setup="chooser = random.Random(0)", after="shown.append(chooser.choice('abcdef'))"),
    "host draw in a block": Feature(block="h = h * random.uniform(0.9, 1.1)", never="recomputed", parts=ALWAYS),
    "host draw after a branch": _unusual(
        setup="run.ticks = torch.zeros(())",
        before="run.seen.append('before')\nrun.ticks += 1",
        after="if x[0, 0] == 7:\n    shown.append(random.random())",
    ),
    "iterator": _unusual(setup="numbers = itertools.count()", before="shown.append(next(numbers))"),
    "generator": _unusual(setup="squares = (n * n for n in range(99))", after="shown.append(next(squares))"),
    "iterator of a list": _unusual(setup="letters = iter(list('abcdefg'))", after="shown.append(next(letters))"),
    "NumPy of a tensor": _unusual(after="shown.append(float(np.median(x.cpu().numpy())))"),
    "write to a NumPy array": _unusual(setup="run.array = np.zeros(2)", after="run.array[0] += 1"),
    "disabled function": _unusual(
        top="@torch.compiler.disable\ndef asks():\n    return torch.compiler.is_compiling()",
        after="shown.append(asks())",
    ),
    "disabled function in a block": Feature(
        top="@torch.compiler.disable\ndef bent(h):\n    return h.cos() if torch.compiler.is_compiling() else h.sin()",
        block="h = bent(h)",
        parts=ALWAYS,
    ),
}

TABLES = [Table((0, 1, 1, 2, 3), _TEXTS | _NUMBERS | _CONTAINERS | _LOGS | _OTHERS)]
