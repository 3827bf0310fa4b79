"""Arithmetic for tile sizes."""

from .language.scalars import ceildiv as cdiv

__all__ = ["cdiv", "next_power_of_2"]


def next_power_of_2(x: int) -> int:
    """The least power of two that is at least `x`."""
    return 1 << max(x - 1, 0).bit_length()
