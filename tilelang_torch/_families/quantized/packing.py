"""Where a 4-bit weight lies in its row's words. kernels/gemm_4bit.py has a picture."""

import torch
from torch import Tensor

IN_WORD = 8
RUN = 32  # The weights that share four words, and the fewest that share a scale.
MIDDLE = 8  # The zero point of integers that have none of their own.


def nibbles_of(words: Tensor) -> Tensor:
    """A further dimension holds each word's eight, the lowest first."""
    pairs = words.contiguous().unsqueeze(-1).view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def _places(is_float: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    """Where a word has each of its codes' three low bits, and where the fourth."""
    place, half = torch.arange(4, device=device)[:, None], 16 * torch.arange(2, device=device)
    low, top = (3 * place, 12 + (place ^ 1)) if is_float else (4 * place, 4 * place + 3)
    return (low + half).int()[:, None], (top + half).int()[:, None]


def packed(codes: Tensor, is_float: bool) -> Tensor:
    """The words for rows of whole runs, with a byte for each weight."""
    runs = codes.unflatten(-1, (-1, 4, 4, 2)).int()  # By place, word and half.
    low, top = _places(is_float, codes.device)
    bits: Tensor = (runs & 7) << low | (runs >> 3) << top
    return bits.sum((-3, -1), dtype=torch.int32).flatten(-2).contiguous()


def unpacked(words: Tensor, is_float: bool) -> Tensor:
    runs, (low, top) = words.unflatten(-1, (-1, 1, 4, 1)), _places(is_float, words.device)
    codes: Tensor = runs >> low & 7 | (runs >> top & 1) << 3
    return codes.flatten(-4)


def group_size_of(k: int, groups: int) -> int:
    """The least power of two of which so many groups cover a row."""
    return max(1 << max(-(-k // max(groups, 1)) - 1, 0).bit_length(), RUN)
