"""What the tables of features are made of."""

import dataclasses

ALWAYS = "*"  # a tag that every program has


class Feature:
    """Lines of code, by the slot of `program.TEMPLATE` that they go in.

    A program's tags are the names and the `tags` of its features. Each option lists tags, with commas between them.

    Args:
        parts: With any of these, the program may run in parts. Otherwise this feature must compile whole.
        never: With any of these, the program would be invalid in eager, or its result would depend on rounding.
        needs: It is drawn only with one of these, from an earlier table.
        home: An object's name, and where the step finds it.
    """

    def __init__(self, *, tags="", parts="", never="", needs=ALWAYS, weight=1, home=None, **lines):
        self.tags, self.parts, self.never, self.needs = (
            set(filter(None, each.split(", "))) for each in (tags, parts, never, needs)
        )
        self.weight, self.home, self.lines = weight, home, lines


@dataclasses.dataclass(frozen=True)
class Table:
    counts: tuple[int, ...]  # how many of its features a program has, with each item equally likely
    features: dict[str, Feature]

    @property
    def default(self):
        """A program that must have one of them shrinks to the first."""
        return next(iter(self.features)) if self.counts == (1,) else None


def one_of(features):
    return Table((1,), features)
