"""What happens in a job, drawn from its seed."""

import dataclasses
import random

from drawn_jobs.kinds import KINDS

SHORT_TIMEOUT, LONG_TIMEOUT = 5, 40  # seconds, of the groups


@dataclasses.dataclass(frozen=True)
class Turn:
    """One rank's part in one training step."""

    rows: int = 3
    dtype: str = "float32"
    lag: float = 0.0  # seconds
    bad_batch: str = ""  # "long" or "wide". It comes first, and the rank catches its error.
    aside: str = ""  # before that, the rank alone calls another compiled function, which "runs" or "raises"
    skips: bool = False
    compiles_slowly: bool = False  # for longer than the groups' timeout
    is_lost: str = ""  # the signal that it sends itself


@dataclasses.dataclass(frozen=True)
class Life:
    """From `init_process_group` to `destroy_process_group`."""

    turns: tuple[tuple[Turn, ...], ...]  # by step, and then by rank
    timeout: int = LONG_TIMEOUT
    cold: tuple[int, ...] = ()  # the ranks that start with an empty cache of their own

    @property
    def loss(self) -> tuple[int, int] | None:
        """Its step, and the rank."""
        lost = ((at, rank) for at, each in enumerate(self.turns) for rank, turn in enumerate(each) if turn.is_lost)
        return next(lost, None)


@dataclasses.dataclass(frozen=True)
class Plan:
    seed: int
    kind: str
    size: int
    fullgraph: bool
    keeps_store: bool  # as a torchrun agent does. Otherwise rank 0 makes one for each life, on the same port.
    lives: tuple[Life, ...]

    @property
    def freezes_store(self) -> bool:
        return not self.keeps_store and any(each[0].is_lost == "SIGSTOP" for each in self.lives[-1].turns)

    @property
    def events(self) -> list[str]:
        turns = (turn for life in self.lives for each in life.turns for turn in each)
        changed = {name for turn in turns for name, value in vars(turn).items() if value != getattr(Turn, name)}
        return sorted(changed | ({"restart"} if len(self.lives) > 1 else set()))

    def __str__(self) -> str:
        return f"{self.kind} on {self.size} ranks{', fullgraph' * self.fullgraph}: {', '.join(self.events)}"


def drawn(seed: int) -> Plan:
    draw = random.Random(seed)
    name = draw.choice(sorted(KINDS))
    kind = KINDS[name]
    size = draw.choice(kind.sizes)
    lives = [_life(draw, kind, size) for _ in range(draw.choice((1, 1, 2)))]
    if (fate := draw.random()) < 0.08:
        lives[-1] = _with(draw, lives[-1], is_lost=draw.choice(("SIGKILL", "SIGSTOP")))
    elif fate < 0.16:
        lives[0] = _with(draw, lives[0], compiles_slowly=True, dtype="float16", skips=False)
    return Plan(seed, name, size, kind.is_whole and draw.random() < 0.3, draw.random() < 0.5, tuple(lives))


def _life(draw: random.Random, kind, size: int) -> Life:
    def sometimes(chance, *choices, usual):
        return draw.choice(choices) if draw.random() < chance else usual

    def turn(rows: int, all_skip: bool) -> Turn:
        return Turn(
            rows=sometimes(0.12, 1, 2, 5, usual=rows),
            dtype=sometimes(0.04, "float64", usual="float32"),
            lag=sometimes(0.08, 0.1, 0.5, 1.5, usual=0.0),
            bad_batch=sometimes(0.08, "long", "wide", usual=""),
            aside=sometimes(0.06, "runs", "raises", usual=""),
            skips=all_skip or (not kind.communicates and draw.random() < 0.2),
        )

    steps = [(sometimes(0.15, 4, usual=3), draw.random() < 0.05) for _ in range(draw.randint(3, 5))]
    cold = tuple(rank for rank in range(size) if draw.random() < 0.2)
    return Life(tuple(tuple(turn(*each) for _ in range(size)) for each in steps), cold=cold)


def _with(draw: random.Random, life: Life, **changes) -> Life:
    """For one rank in one step. The groups' timeout is then short, so that the job waits it out."""
    turns = list(map(list, life.turns))
    step = draw.choice([each for each in turns if not all(turn.skips for turn in each)] or turns)
    rank = draw.randrange(len(step))
    step[rank] = dataclasses.replace(step[rank], **changes) if not all(each.skips for each in step) else step[rank]
    return dataclasses.replace(life, turns=tuple(map(tuple, turns)), timeout=SHORT_TIMEOUT)
