"""TileLang's `TensorCoreIntrinEmitter`, as operations on tiles.

Its users pass each thread's share of a tile as a local array. Which elements those are is every
target's own choice, so each array stands for a whole fragment, and its elements cannot be used.
"""

import weakref
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ..language.blocks import Block, KernelBlock, Line
from ..language.buffers import Buffer, Region, Span, Tile, allocate, as_region
from ..language.builder import current
from ..language.copies import copy
from ..language.errors import TraceError, not_built
from ..language.expressions import DType, Integer
from ..language.loops import parallel_nest
from ..language.operations import gemm_of_tilelang

_USER = "TensorCoreIntrinEmitter"
_FRAGMENTS: "weakref.WeakKeyDictionary[Buffer, Buffer]" = weakref.WeakKeyDictionary()


@dataclass
class TensorCoreIntrinEmitter:
    a_dtype: object = "float16"
    b_dtype: object = "float16"
    accum_dtype: object = "float16"
    a_transposed: bool = False
    b_transposed: bool = False
    block_row_warps: int = 2
    block_col_warps: int = 2
    warp_row_tiles: int = 8
    warp_col_tiles: int = 8
    chunk: int = 16
    reduce_k: int = 1
    _: KW_ONLY
    is_m_first: object = False

    def __post_init__(self) -> None:
        if self.reduce_k != 1:
            raise not_built(f"{_USER} with reduce_k={self.reduce_k}", "Use T.gemm.")
        self.micro_size_x, self.micro_size_y = 16, 8 if self.warp_col_tiles % 16 else 16
        self.micro_size_k = min(256 // DType(self.a_dtype).bits, self.chunk)
        self.warp_rows = self.warp_row_tiles // self.micro_size_x
        self.warp_cols = self.warp_col_tiles // self.micro_size_y
        self.local_size_a = self.micro_size_x * self.micro_size_k // 32
        self.local_size_b = self.micro_size_y * self.micro_size_k // 32
        self.local_size_out = self.micro_size_x * self.micro_size_y // 32
        self.threads = 32 * self.block_row_warps * self.block_col_warps
        self._rows = self.block_row_warps * self.warp_row_tiles
        self._columns = self.block_col_warps * self.warp_col_tiles

    def ldmatrix_a(self, A_local_buf: Buffer, A_shared_buf: Tile, ki: Any, rk: Any = 0) -> None:
        self._load(A_local_buf, A_shared_buf, ki, rk, self._rows, self.a_transposed)

    def ldmatrix_b(self, B_local_buf: Buffer, B_shared_buf: Tile, ki: Any, rk: Any = 0) -> None:
        self._load(B_local_buf, B_shared_buf, ki, rk, self._columns, not self.b_transposed)

    def mma(self, A_local_buf: Buffer, B_local_buf: Buffer, C_local_buf: Buffer) -> None:
        a = _fragment_for(A_local_buf, self._shape(self._rows, self.a_transposed))
        b = _fragment_for(B_local_buf, self._shape(self._columns, not self.b_transposed))
        c = _fragment_for(C_local_buf, (self._rows, self._columns))
        gemm_of_tilelang(a, b, c, self.a_transposed, self.b_transposed)

    def stmatrix(
        self, C_local_buf: Buffer, C_buf: Buffer, pid_m: Any = None, pid_n: Any = None
    ) -> None:
        """To a matrix, or with four dimensions to a matrix of the instruction's tiles."""
        c = _fragment_for(C_local_buf, (self._rows, self._columns))
        if len(C_buf.shape) != 4:
            is_placed = pid_m is not None and pid_n is not None
            copy(c, C_buf[(pid_m * self._rows, pid_n * self._columns) if is_placed else (0, 0)])
            return
        height, width = self.micro_size_x, self.micro_size_y
        with parallel_nest(c.shape) as (i, j):
            C_buf[i // height, j // width, i % height, j % width] = c[i, j]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise not_built(f"{_USER}.{name}", "Use T.gemm.")

    def _shape(self, width: int, is_k_first: bool) -> tuple[int, int]:
        return (self.micro_size_k, width) if is_k_first else (width, self.micro_size_k)

    def _load(
        self, local: Buffer, tile: Tile, ki: Any, rk: Any, width: int, is_k_first: bool
    ) -> None:
        source, shape = as_region(_USER, tile), self._shape(width, is_k_first)
        starts: list[Any] = [span.start for span in source.spans]
        starts[-2 if is_k_first else -1] += rk * self.chunk + ki * self.micro_size_k
        extents = [*[None] * (len(starts) - 2), *shape]
        copy(Region(source.buffer, list(map(Span, starts, extents))), _fragment_for(local, shape))


def _fragment_for(local: Buffer, shape: tuple[int, int]) -> Buffer:
    kernel = current().kernel(_USER)
    if not isinstance(local, Buffer) or local.scope != "local" or local.alias:
        raise not_built(f"{_USER} on `{local}`, which is no T.alloc_local array,", "Use T.gemm.")
    if local not in _FRAGMENTS:
        tile = _FRAGMENTS[local] = allocate(_USER, "fragment", shape, local.dtype, f"{local}_tile")
        kernel.afterwards.append(lambda: _redirect(kernel, local, tile))
    if _FRAGMENTS[local].shape != shape:
        raise TraceError(f"`{local}` holds tiles of two shapes. Allocate an array for each.")
    return _FRAGMENTS[local]


def _redirect(block: Block, local: Buffer, tile: Buffer) -> None:
    """Sends each fill of the array to its fragment, and refuses every other use."""
    if isinstance(block, KernelBlock) and block.later:
        raise not_built(f"{_USER} in a kernel with T.sync_grid", "Use T.gemm.")
    for each in block.body + (block.otherwise.body if block.otherwise else []):
        text = each.text if isinstance(each, Line) else each.header()
        if isinstance(each, Line) and text[:3] == ("fill ", local.name, ", "):
            each.text, each.store = ("fill ", tile.name, *text[2:]), Region(tile).store
        elif local.name in text and each is not local.declared:
            raise TraceError(
                f"{each.location} uses the elements of `{local}`, whose order only the {_USER} "
                "knows. Store them with `stmatrix` first, or use a fragment and T.gemm."
            )
        if isinstance(each, Block):
            _redirect(each, local, tile)


def get_swizzle_layout(
    row_idx: Integer, col_idx: Any, row_size: int, dtype: object, swizzle_bytes: int | None = None
) -> tuple[Integer, Integer, Integer]:
    """An element's strip of columns, its row, and its place there once vectors are exchanged."""
    vector = 128 // DType(dtype).bits
    strip = min(8 * vector, row_size) if swizzle_bytes is None else swizzle_bytes // 16 * vector
    phase = row_idx % 8 // (8 * vector // strip)
    return col_idx // strip, row_idx, col_idx % strip ^ phase * vector
