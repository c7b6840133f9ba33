"""How large a call may be. Each limit is far above real use."""

from collections.abc import Sized

from onerank.errors import Refusal

MOST_ITEMS = 100_000  # in one container
MOST_VALUES = 1_000_000  # in a call
DEEPEST = 100


def check_length(container: Sized, path: str) -> None:
    if len(container) > MOST_ITEMS:
        raise Refusal(
            f"`{path}` has {len(container):,} items, and the limit is {MOST_ITEMS:,}. "
            "Pass them as one tensor, or keep them out of the step's reach."
        )


def check_extent(values: int, depth: int, path: str) -> None:
    if values > MOST_VALUES:
        raise Refusal(f"the call reaches over {MOST_VALUES:,} values, such as `{path}`. Pass them as tensors.")
    if depth > DEEPEST:
        raise Refusal(f"`{path[:80]}...` is nested over {DEEPEST} deep, or contains itself. Pass something flatter.")
