"""Products whose first operand keeps half of each small group of elements along k."""

from typing import Any

from .buffers import Region, Tile, allocate, as_region
from .builder import current
from .errors import TraceError
from .expressions import DType, Expr, Integer
from .loops import parallel_nest
from .operations import GemmWarpPolicy, gemm
from .scalars import if_then_else

_GROUP_BITS = 4


def group_of(dtype: object) -> tuple[int, int]:
    """How many elements are kept, out of how many."""
    return (1, 2) if DType(dtype).bits == 32 else (2, 4)


def get_e_factor(a_dtype: object, meta_dtype: object) -> int:
    """The dense elements that one element of the positions stands for."""
    return DType(meta_dtype).bits // _GROUP_BITS * group_of(a_dtype)[1]


def gemm_sp(
    A_sparse: Tile,
    E: Tile,
    B: Tile,
    C: Tile,
    transpose_A: bool = False,
    transpose_E: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: bool | Expr = False,
    k_pack: int = 1,
    wg_wait: int = 0,
    annotations: object = None,
) -> None:
    """C += A @ B. Each four bits of `E` place a group's kept elements, with two bits for each.

    A is expanded, and multiplied as a dense tile.
    """
    kept, places = as_region("T.gemm_sp", A_sparse), as_region("T.gemm_sp", E)
    dtype, meta = kept.buffer.dtype, places.buffer.dtype
    (count, group), factor = group_of(dtype), get_e_factor(dtype, meta)
    shape: Any = kept.shape[:: -1 if transpose_A else 1]
    wanted = (shape[0], 2 * shape[-1] // factor)[:: -1 if transpose_E else 1]
    if len(shape) != 2 or 2 * shape[-1] % factor or places.shape != wanted:
        raise TraceError(
            f"T.gemm_sp: `{kept}` has shape {kept.shape}, but `{places}` has {places.shape}. "
            f"Give two dimensions, and one {meta} for each {factor // 2} elements of a row."
        )
    dense = allocate("T.gemm_sp", "fragment", (shape[0], 2 * shape[1]), dtype, f"{kept}_dense")
    with parallel_nest(dense.shape) as (row, k):
        word = _at(places, row, k // factor, transpose_E)
        bits = current().let(word >> k % factor // group * _GROUP_BITS, "bits")
        value: Any = 0
        for number in range(count):
            place = (bits >> 2 * number & 3) * group // 4
            element = _at(kept, row, k // group * count + number, transpose_A)
            value = if_then_else(place == k % group, element, value)
        dense[row, k] = value
    gemm(dense, B, C, False, transpose_B, policy, clear_accum)


def _at(tile: Region, row: Integer, column: Integer, is_transposed: bool) -> Expr:
    return tile.element([column, row] if is_transposed else [row, column])
