"""Tensors of a type that the IR lacks. It sees their bytes."""

from dataclasses import dataclass

from .blocks import ParallelLoop
from .buffers import Buffer, Indices, allocate
from .builder import current
from .codes import CODES, filled
from .errors import not_built
from .expressions import DType, Expr, Integer, as_expr, terms_of
from .loops import parallel_nest
from .text import Name


@dataclass
class Coded:
    """A byte holds one code, or two neighbours in the last dimension, the low one first."""

    dtype: DType
    base: Buffer
    collector: ParallelLoop | None = None
    """The last loop that stored halves of bytes. They reach the tensor when it ends."""

    def load(self, indices: Indices) -> Expr:
        if self.collector in current().blocks:
            raise not_built(
                f"a use of `{self.base}`, a tensor of {self.dtype}, after this loop's store to it",
                "Keep the value in a variable, and store it once.",
            )
        if self.dtype.bits == 8:
            code = self.base.load(indices)
        else:
            *outer, last = indices
            code = self.base.load([*outer, last // 2]) >> last % 2 * 4 & 15
        return Expr(filled(CODES[self.dtype].decoding, code.text), dtype=self.dtype)

    def store(self, indices: Indices, value: object, operator: str) -> None:
        if operator != "=":
            raise not_built(f"T.atomic_{operator} on a tensor of {self.dtype}", "Use float32.")
        builder = current()
        rounded = builder.let(self.dtype(builder.let(as_expr(value))))
        code = Expr(filled(CODES[self.dtype].encoding, rounded.text))
        if self.dtype.bits == 8:
            self.base.store(indices, code)
        else:
            self._store_in_pairs(indices, code)

    def _store_in_pairs(self, indices: Indices, code: Expr) -> None:
        """The loop collects its codes in a tile, and a second one stores whole bytes."""
        builder = current()
        loop = builder.blocks[-1]
        places = [as_expr(index).without_lets() for index in indices]
        if not (isinstance(loop, ParallelLoop) and _covers_pairs(loop, places)):
            raise not_built(
                f"a store to half a byte of `{self.base}`, a tensor of {self.dtype},",
                "Fill a tile of an even width, and T.copy it to an even column.",
            )
        shape = [index.extent for index in loop.indices]
        codes = allocate("a store", "fragment", shape, "uint8", f"{self.base}_codes")
        codes.store([index.value for index in loop.indices], code)

        def store_bytes() -> None:
            with parallel_nest([*shape[:-1], shape[-1] // 2]) as (*outer, pair):
                low, high = (codes.load([*outer, 2 * pair + half]) for half in (0, 1))
                values = zip(loop.indices, [*outer, 2 * pair], strict=True)
                names = {index.name: value for index, value in values}
                *rows, column = (_replaced(place, names) for place in places)
                self.base.store([*rows, column // 2], low | high << 4)

        loop.afterwards.append(store_bytes)
        self.collector = loop


def _covers_pairs(loop: ParallelLoop, places: list[Expr]) -> bool:
    """Whether the loop's last index runs through whole bytes, and nothing else depends on it."""
    name, extent = loop.indices[-1]
    terms = terms_of(places[-1])
    others = {term: weight for term, weight in terms.items() if term != (name,)}
    inner = set(loop.names) - {index.name for index in loop.indices}
    return (
        not (loop.is_serial or loop.is_guarded)
        and isinstance(extent, int)
        and extent % 2 == 0
        and terms.get((name,)) == 1
        and all(weight % 2 == 0 and name not in term for term, weight in others.items())
        and not any(name in place.text for place in places[:-1])
        and not any(inner.intersection(place.text) or place.reads_memory for place in places)
    )


def _replaced(value: Expr, names: dict[Name, Expr]) -> Integer:
    parts = (("(", *names[x].text, ")") if x in names else (x,) for x in value.text)
    return Expr(("(", *(piece for part in parts for piece in part), ")"))
