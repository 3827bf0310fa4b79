"""Philox4x32, the counter-based generator of Salmon, Moraes, Dror and Shaw (SC 2011)."""

from typing import Any

import tilelang_torch.language as T
from tilelang_torch.language.streams import KEY_STEPS, MULTIPLIERS

# The fewest rounds with which the authors found it to pass every test of BigCrush.
ROUNDS = 7

Words = tuple[Any, ...]


@T.macro
def philox_round(words: Words, key: Words) -> Words:
    left = T.uint64(words[0]) * MULTIPLIERS[0]
    right = T.uint64(words[2]) * MULTIPLIERS[1]
    first = T.uint32(right >> 32) ^ words[1] ^ key[0]
    third = T.uint32(left >> 32) ^ words[3] ^ key[1]
    return first, T.uint32(right), third, T.uint32(left)


def philox(counter: Words, seed: Any) -> Words:
    """Four random uint32 words for four integers and an int64 seed."""
    words = tuple(T.uint32(word) for word in counter)
    halves = T.uint32(seed), T.uint32(seed >> 32)
    for number in range(ROUNDS):
        key = (half + T.uint32(number * step) for half, step in zip(halves, KEY_STEPS, strict=True))
        words = philox_round(words, tuple(key))
    return words
