"""Copies that move elements about."""

from typing import Any

from .buffers import Buffer, Tile, as_region
from .errors import TraceError
from .expressions import Integer
from .loops import parallel_nest, unflatten


def transpose(src: Tile, dst: Tile, annotations: object = None) -> None:
    """`dst[j, i] = src[i, j]`, in the last two dimensions."""
    source, target = as_region("T.transpose", src), as_region("T.transpose", dst)
    turned = (*source.shape[:-2], *source.shape[:-3:-1])
    is_in_place = source.buffer.memory is target.buffer.memory
    if len(turned) < 2 or repr(turned) != repr(target.shape) or is_in_place:
        raise TraceError(
            f"T.transpose got `{source}`, of shape {source.shape}, and `{target}`, of shape "
            f"{target.shape}. Give it another buffer, whose last two sizes are exchanged."
        )
    with parallel_nest(target.shape) as (*outer, row, column):
        target.element([*outer, row, column]).store(source.element([*outer, column, row]))


def im2col(
    img: Buffer,
    col: Tile,
    nhw_step: Integer,
    c_step: Integer,
    kernel: int,
    stride: int,
    dilation: int,
    pad: int,
    eviction_policy: object = None,
    annotations: object = None,
) -> None:
    """Loads a tile of the matrix whose rows are the windows of an NHWC image."""
    target = as_region("T.im2col", col)
    is_image = isinstance(img, Buffer) and img.is_global and len(img.shape) == 4
    if not is_image or len(target.shape) != 2:
        raise TraceError("T.im2col takes a tensor of four dimensions, and a tile of two.")
    batch, height, width, channels = img.shape
    outputs = [
        (size + 2 * pad - (kernel - 1) * dilation - 1) // stride + 1 for size in (height, width)
    ]
    with parallel_nest(target.shape) as (i, j):
        image, y, x = unflatten(nhw_step * target.shape[0] + i, [batch, *outputs])
        down, across, channel = unflatten(c_step * target.shape[1] + j, [kernel, kernel, channels])
        row, column = y * stride + down * dilation - pad, x * stride + across * dilation - pad
        target.element([i, j]).store(img[image, row, column, channel])


def index_to_coordinates(index: Integer, shape: Any) -> list[Integer]:
    """The row-major indices of an element's number."""
    first, *others = unflatten(index, shape)
    return [first % shape[0], *others]
