"""A tile drawn as a table, with each element's place in its cell."""

from .. import _compiler

_BANKS, _BANK_BYTES = 32, 4
_CELL_HEIGHT, _LETTER_WIDTH = 16, 6


class LayoutPicture:
    """A fragment's cell has its warp, lane and register. A shared tile's has its offset and bank.

    Printing it gives its top left corner, and a notebook shows all of it in colour.
    """

    def __init__(self, name: str, placement: _compiler.Placement) -> None:
        self._title = f"{name} {tuple(placement.shape)}: {placement.layout}"
        places = placement.places
        has_warps = any(warp for warp, *_ in places)
        cells = []
        for warp, lane, register, offset in places:
            bank = offset * placement.element_bytes // _BANK_BYTES % _BANKS
            held = f"w{warp}." * has_warps + f"L{lane}.r{register}"
            cells.append((f"{offset}.b{bank}", bank) if placement.is_shared else (held, lane))
        width = placement.shape[-1]
        self._rows = [cells[start : start + width] for start in range(0, len(cells), width)]

    def text(self, rows: int | None = None, columns: int | None = None) -> str:
        """Leading dimensions count as rows."""
        corner = [[label for label, _ in row[:columns]] for row in self._rows[:rows]]
        table = [["", *map(str, range(len(corner[0])))]]
        table += [[str(number), *row] for number, row in enumerate(corner)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join([self._title, *("  ".join(map(str.rjust, row, widths)) for row in table)])

    def svg(self) -> str:
        """Cells of one lane, or of one bank, have one colour."""
        width = _LETTER_WIDTH * (1 + max(len(label) for row in self._rows for label, _ in row))
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width * len(self._rows[0])}" '
            f'height="{_CELL_HEIGHT * len(self._rows)}" font-family="monospace" font-size="10">',
            f"<title>{self._title}</title>",
        ]
        for number, row in enumerate(self._rows):
            for column, (label, group) in enumerate(row):
                x, y = column * width, number * _CELL_HEIGHT
                parts.append(
                    f'<rect x="{x}" y="{y}" width="{width}" height="{_CELL_HEIGHT}" stroke="white" '
                    f'fill="hsl({group * 137 % 360},70%,82%)"/>'
                    f'<text x="{x + 3}" y="{y + 12}">{label}</text>'
                )
        return "\n".join([*parts, "</svg>\n"])

    _repr_svg_ = svg

    def __str__(self) -> str:
        return self.text(16, 10)
