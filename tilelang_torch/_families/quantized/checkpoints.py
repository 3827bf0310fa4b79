"""From the weights that checkpoints store to those that the kernels read. It runs once."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..gemm.formulas import ALIGNED
from .packing import MIDDLE, RUN, nibbles_of, packed

Layout = Literal["gptq", "gptq_v2", "awq", "compressed-tensors", "mxfp4"]

AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # The nibble that holds each of a word's eight columns.
MOST_EXPONENT, NAN_EXPONENT = 176, 255  # kernels/gemm_4bit.py has room for scales up to 2^49.
FNUZ_NAN, OCP_NAN = 0x80, 0x7F


class Weight4Bit(NamedTuple):
    """The arguments of `gemm_4bit` that follow `x`."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    order: Tensor | None

    def to(self, device: torch.device | str) -> "Weight4Bit":
        zeros, order = (each if each is None else each.to(device) for each in self[2:])
        return Weight4Bit(self.codes.to(device), self.scales.to(device), zeros, order)


class _Plain(NamedTuple):
    """One matrix: a byte for each of (N, K), and (groups, N) scales and zero points."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None


def _require(holds: bool, name: str, tensor: Tensor, remedy: str) -> None:
    if not holds:
        dtype = str(tensor.dtype).removeprefix("torch.")
        raise ValueError(f"repack_4bit: {name} is {dtype} {tuple(tensor.shape)}. {remedy}")


def _unpacked(name: str, words: Tensor, dimension: int, places: Sequence[int] = range(8)) -> Tensor:
    """Each word of the matrix becomes eight values along that dimension."""
    _require(words.dtype == torch.int32 and words.dim() == 2, name, words, "Give int32 matrices.")
    return (
        nibbles_of(words)[..., list(places)]
        .movedim(-1, dimension + 1)
        .flatten(dimension, dimension + 1)
    )


def _gptq_v2(weight: Tensor, scales: Tensor, zeros: Tensor | None) -> _Plain:
    points = None if zeros is None else _unpacked("zeros", zeros, 1)
    return _Plain(_unpacked("weight", weight, 0).T, scales, points)


def _gptq(weight: Tensor, scales: Tensor, zeros: Tensor | None) -> _Plain:
    """It stores each zero point less one."""
    plain = _gptq_v2(weight, scales, zeros)
    return plain if plain.zeros is None else plain._replace(zeros=(plain.zeros + 1) % 16)


def _awq(weight: Tensor, scales: Tensor, zeros: Tensor | None) -> _Plain:
    points = None if zeros is None else _unpacked("zeros", zeros, 1, AWQ_PLACES)
    return _Plain(_unpacked("weight", weight, 1, AWQ_PLACES).T, scales, points)


def _compressed_tensors(weight: Tensor, scales: Tensor, zeros: Tensor | None) -> _Plain:
    """Its numbers are signed, and are stored plus eight wherever they are packed."""
    if zeros is not None:
        is_signed = zeros.dtype == torch.int8
        zeros = (zeros + MIDDLE if is_signed else _unpacked("zeros", zeros, 0)[: len(scales)]).T
    return _Plain(_unpacked("weight", weight, 1), scales.T, zeros)


def _mxfp4(weight: Tensor, scales: Tensor, zeros: Tensor | None) -> _Plain:
    _require(weight.itemsize == 1, "weight", weight, "Give MXFP4's blocks as uint8.")
    _require(scales.itemsize == 1, "scales", scales, "Give MXFP4's exponents as uint8.")
    if zeros is not None:
        raise ValueError("repack_4bit: zeros is given, but MXFP4 has none.")
    pairs, exponents = weight.view(torch.uint8).flatten(1), scales.view(torch.uint8)
    too_large = (exponents > MOST_EXPONENT) & (exponents != NAN_EXPONENT)
    _require(not too_large.any(), "scales", scales, f"Give exponents of at most {MOST_EXPONENT}.")
    return _Plain(torch.stack([pairs & 15, pairs >> 4], -1).flatten(1), exponents.T, None)


_READERS: dict[str, Callable[[Tensor, Tensor, Tensor | None], _Plain]] = {
    "gptq": _gptq,
    "gptq_v2": _gptq_v2,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": _mxfp4,
}


def _group_size(k: int, groups: int, given: int | None) -> int:
    """A weight with one scale in a row may have any."""
    if groups == 1:
        return max(k, 1)
    size = given or (k // groups if groups and k % groups == 0 else 0)
    if size <= 0 or size % RUN != 0 or math.ceil(k / size) != groups:
        raise ValueError(
            f"repack_4bit: a row has {k} weights and {groups} scales, and group_size is {given}. "
            f"Groups must be multiples of {RUN}. Pass group_size if the last one is shorter."
        )
    return size


def _order_of(g_idx: Tensor | None, k: int, size: int) -> Tensor | None:
    """The columns, sorted by their groups. Nothing if they are sorted already."""
    if g_idx is None:
        return None
    usual = torch.arange(k, device=g_idx.device) // size
    _require(g_idx.shape == usual.shape, "g_idx", g_idx, f"Give the group of each of {k} columns.")
    groups, order = g_idx.long().sort(stable=True)
    _require(torch.equal(groups, usual), "g_idx", g_idx, f"Give each group {size} columns.")
    return None if torch.equal(groups, g_idx.long()) else order.int()


def _repacked(
    plain: _Plain, is_float: bool, g_idx: Tensor | None, group_size: int | None
) -> Weight4Bit:
    codes, scales, zeros = plain
    n, k = codes.shape
    if scales.is_floating_point() == is_float or scales.shape[1] != n:
        raise ValueError(
            f"repack_4bit: the weight has {n} outputs, and scales has {scales.dtype} for "
            f"{scales.shape[1]}. Give floats for each output, and check the layout."
        )
    if zeros is not None and zeros.shape != scales.shape:
        raise ValueError(
            f"repack_4bit: zeros holds {zeros.numel()} points for {scales.numel()} scales, or lies "
            "another way. Give one for each scale, and check the layout."
        )
    size = _group_size(k, len(scales), group_size)
    order = _order_of(g_idx, k, size)
    # A kernel's groups are powers of two, so any other is cut into several with one scale.
    step = size if len(scales) == 1 else size & -size
    rows = torch.arange(0, max(k, 1), step, device=scales.device) // size
    words = packed(F.pad(codes if order is None else codes[:, order], (0, -k % RUN)), is_float)
    points = None if zeros is None else zeros[rows].short().contiguous()
    return Weight4Bit(words, scales[rows].contiguous(), points, order)


@torch.no_grad()
def repack_4bit(
    layout: Layout,
    weight: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    g_idx: Tensor | None = None,
    *,
    group_size: int | None = None,
) -> Weight4Bit:
    """A checkpoint's tensors as `torch.ops.tilelang.gemm_4bit` takes them, on any device.

    With one more dimension in front, they are those of a layer's experts.
    docs/quantized.md gives each layout's shapes.
    """
    if layout not in _READERS:
        raise ValueError(f"repack_4bit: layout is {layout!r}. Give one of {', '.join(_READERS)}.")
    _require(scales.dim() in (2, 3), "scales", scales, "Give a matrix, or one for each expert.")
    is_float = layout == "mxfp4"
    size = RUN if is_float else group_size

    def one(*tensors: Tensor | None) -> Weight4Bit:
        stored, multipliers, points, groups = tensors
        assert stored is not None and multipliers is not None
        return _repacked(_READERS[layout](stored, multipliers, points), is_float, groups, size)

    if scales.dim() == 2:
        whole = one(weight, scales, zeros, g_idx)
    else:
        given = {"weight": weight, "scales": scales, "zeros": zeros, "g_idx": g_idx}
        for name, each in given.items():
            if each is not None:
                has_each = each.dim() > 1 and len(each) == len(scales) > 0
                _require(has_each, name, each, "Give one for each expert of scales.")
        whole = _stacked(
            [one(*(x if x is None else x[i] for x in given.values())) for i in range(len(scales))]
        )
    is_symmetric = whole.zeros is None or bool((whole.zeros == MIDDLE).all())
    return whole._replace(zeros=None) if is_symmetric else whole


def _stacked(experts: list[Weight4Bit]) -> Weight4Bit:
    codes, scales, zeros, orders = zip(*experts, strict=True)
    if any(order is not None for order in orders):
        raise ValueError(
            "repack_4bit: g_idx reorders an expert's columns. Repack and multiply each by itself."
        )
    points = None if zeros[0] is None else torch.stack(zeros)
    return Weight4Bit(torch.stack(codes), torch.stack(scales), points, None)


def _multiplies_fnuz(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip is None:
        return False
    return bool(torch.cuda.get_device_properties(device).gcnArchName.startswith("gfx942"))


def _in_aligned_rows(scales: Tensor) -> Tensor:
    """Block scales that a call need not copy first."""
    length = scales.shape[-1] if scales.dim() > 1 else 1
    return (
        F.pad(scales.contiguous(), (0, -length % ALIGNED))[..., :length] if length > 1 else scales
    )


@torch.no_grad()
def repack_float8(
    weight: Tensor, scales: Tensor, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """An E4M3 weight and its scales with the same products, in the format of the weight's device.

    `dtype` names a format instead. The scales become float32.
    """
    ocp, fnuz = torch.float8_e4m3fn, torch.float8_e4m3fnuz
    dtype = dtype or (fnuz if _multiplies_fnuz(weight.device) else weight.dtype)
    if (weight.dtype, dtype) not in ((ocp, ocp), (ocp, fnuz), (fnuz, fnuz)):
        raise ValueError(
            f"repack_float8: weight has dtype {weight.dtype}, and {dtype} is wanted. "
            f"Give a weight of {ocp}, and ask for that or for {fnuz}."
        )
    if weight.dtype == dtype:
        return weight, _in_aligned_rows(scales.float())
    # A byte has half its value in FNUZ, whose one NaN is E4M3's negative zero.
    bits = weight.view(torch.uint8)
    sizes = bits & OCP_NAN
    halved = bits.masked_fill(sizes == 0, 0).masked_fill_(sizes == OCP_NAN, FNUZ_NAN)
    return halved.view(fnuz), _in_aligned_rows(scales.float() * 2)
