"""Threefry-2x32 with 20 rounds, from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3".

It needs only additions, rotations and xors of 32-bit words, so it vectorises well on every device.
"""

from collections.abc import Callable
from typing import Any

Word = Any  # anything whose +, ^, |, &, << and >> act as they do on an int32

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def threefry(
    key: tuple[Word, Word], counter: tuple[Word, Word], word: Callable[[int], Word] = int
) -> tuple[Word, Word]:
    """Encrypt one counter. `word` makes a constant of the words' own type."""
    keys = (key[0], key[1], key[0] ^ key[1] ^ word(_PARITY))
    left, right = counter[0] + keys[0], counter[1] + keys[1]
    for turn in range(20):
        bits = _ROTATIONS[turn % 8]
        left = left + right
        # An int32 shifts its sign in from the left, which the mask takes out again.
        right = ((right << word(bits)) | ((right >> word(32 - bits)) & word((1 << bits) - 1))) ^ left
        if turn % 4 == 3:
            injection = turn // 4 + 1
            left = left + keys[injection % 3]
            right = right + (keys[(injection + 1) % 3] + word(injection))
    return left, right
