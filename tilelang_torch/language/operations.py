"""Filling and multiplying tiles.

Each has TileLang's signature. An argument that only steers TileLang's code generation is accepted
and has no effect; one that would change the result is honoured, or raises.
"""

import enum

from .buffers import Element, Tile, as_region
from .builder import current
from .copies import declared, needs_a_loop
from .element_copies import fill_elements
from .errors import TraceError, not_built
from .expressions import Expr, Scalar, text_of
from .text import Text


class GemmWarpPolicy(enum.IntEnum):
    """How a gemm's result is divided among the warps. `Square` leaves it to the compiler."""

    Square = 0
    FullRow = 1
    FullCol = 2


_SPLITS = {0: "", 1: " split rows", 2: " split columns"}


def flag(user: str, argument: str, value: object, word: str) -> str:
    if isinstance(value, Expr):
        raise not_built(f"{user} with the symbolic {argument}=`{value}`", "Branch with `if`.")
    return f" {word}" if value else ""


def fill(buffer: Tile | Element, value: Scalar, annotations: object = None) -> None:
    _fill("T.fill", buffer, value)


def clear(buffer: Tile | Element, annotations: object = None) -> None:
    _fill("T.clear", buffer, 0)


def _fill(user: str, tile: object, value: Scalar) -> None:
    if isinstance(tile, Element):
        tile.store(value)
        return
    region = as_region(user, tile)
    if needs_a_loop(region):
        fill_elements(user, region, value)
    else:
        current().emit(user, ("fill ", *region.text, ", ", *text_of(value)), region.store)
    region.buffer.note_fill()


class Product:
    """C += A @ B, or C = A @ B with `clear_accum`."""

    def __init__(self, allows_tf32: bool) -> None:
        self._allows_tf32 = allows_tf32

    def __call__(
        self,
        A: Tile,
        B: Tile,
        C: Tile,
        transpose_A: bool = False,
        transpose_B: bool = False,
        policy: GemmWarpPolicy = GemmWarpPolicy.Square,
        clear_accum: bool | Expr = False,
        k_pack: int = 1,
        mbar: object = None,
        annotations: object = None,
        wg_wait: int = 0,
    ) -> None:
        if mbar is not None:
            raise not_built("T.gemm with `mbar`", "Leave it out: the compiler derives the waits.")
        if policy not in _SPLITS:
            raise TraceError(f"T.gemm got policy={policy!r}. Use a member of T.GemmWarpPolicy.")
        if isinstance(clear_accum, Expr):
            with current().branch(clear_accum):
                clear(C)
            clear_accum = False
        flags: Text = (
            flag("T.gemm", "transpose_A", transpose_A, "transpose_a"),
            flag("T.gemm", "transpose_B", transpose_B, "transpose_b"),
            flag("T.gemm", "clear_accum", clear_accum, "clear"),
        )
        with (
            declared("T.gemm", A, "shared") as a,
            declared("T.gemm", B, "shared") as b,
            declared("T.gemm", C, "fragment", is_written=True) as c,
        ):
            tf32 = " tf32" * (self._allows_tf32 and str(a.buffer.dtype) == "float32")
            text = ("gemm ", *a.text, ", ", *b.text, " -> ", *c.text, *flags, tf32, _SPLITS[policy])
            current().emit("T.gemm", text, c.store if clear_accum else None)


gemm = Product(allows_tf32=False)
gemm_of_tilelang = Product(allows_tf32=True)
