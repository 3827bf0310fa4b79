"""IR text whose names are still open.

A value is made before Python says which variable holds it, and a name can clash with one that
turns up later. So text is a sequence of strings and `Name`s until the whole program is known.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

TYPES = (
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float16", "bfloat16", "float32"),
)

# Words that can start a declaration, a statement or an expression.
KEYWORDS = frozenset(TYPES) | {
    *("program", "const", "dynamic", "scalar", "tensor", "kernel", "shared", "fragment", "local"),
    *("let", "if", "else", "for", "in", "parallel", "copy", "fill", "gemm", "reduce", "barrier"),
    *("call", "type", "inf", "nan", "true", "false", "min", "max", "abs", "ceildiv", "exp"),
    *("exp2", "log", "log2", "sqrt", "rsqrt", "tanh", "floor", "select", "cast", "reinterpret"),
    *("lowest", "highest", "sigmoid", "erf", "sin", "cos", "pow", "ceil", "round", "trunc"),
    *("print", "independent", "abort"),
}

# Words that can end a declaration or a statement, where the next statement's buffer could stand.
MODIFIERS = frozenset(
    {"atomic", "transpose_a", "transpose_b", "clear", "split", "accumulate"}
    | {"layout", "ring", "offset", "multiple", "align", "returning", "until", "tf32"}
)


@dataclass(eq=False)
class Name:
    """Something that the IR declares."""

    hint: str | None = None  # The first Python variable that held it.
    is_visible: bool = True  # False once its block has ended.
    definition: "Text | None" = None  # Of a `let` that reads no memory.


@dataclass(eq=False)
class Symbol(Name):
    """A `const` or a `dynamic`. Callers bind it by name, so it is never renamed."""

    keyword: str = "const"
    dtype: str = "int32"
    choices: Sequence[int] = ()  # Of a knob.
    order: int = field(default_factory=itertools.count().__next__)

    @property
    def declaration(self) -> str:
        return f"{self.keyword} {self.hint}: {self.dtype}"


Text = tuple[str | Name, ...]


def names_in(text: Text) -> Iterator[Name]:
    return (piece for piece in text if isinstance(piece, Name))


def commas(items: Iterable[Text]) -> Text:
    return tuple(piece for item in items for piece in (", ", *item))[1:]


def sketch(text: Text) -> str:
    """The text for an error message, before names are made unique."""
    return "".join(piece if isinstance(piece, str) else piece.hint or "_" for piece in text)


def quoted(text: str, lines: bool = False) -> str:
    """A string of the IR. It keeps its line breaks only with `lines`."""
    text = text if lines else text.replace("\n", " ")
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def identifier(hint: str) -> str:
    """Python allows letters that the IR does not."""
    return re.sub(r"\W", "_", hint, flags=re.ASCII)


class Speller:
    """Gives each name a spelling of its own, as close to its hint as it can."""

    def __init__(self, outer: "Speller | None" = None) -> None:
        self._spellings: dict[Name, str] = dict(outer._spellings) if outer else {}
        self._taken: set[str] = set(outer._taken if outer else KEYWORDS | MODIFIERS)

    def reserve(self, symbol: Symbol) -> None:
        self._spellings[symbol] = str(symbol.hint)
        self._taken.add(str(symbol.hint))

    def spell(self, text: Text) -> str:
        return "".join(piece if isinstance(piece, str) else self._spell(piece) for piece in text)

    def _spell(self, name: Name) -> str:
        if name not in self._spellings:
            stem = identifier(name.hint or "").strip("_")
            stem = stem if stem[:1].isalpha() else f"value{stem}"
            candidates = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(1)))
            self._spellings[name] = next(word for word in candidates if word not in self._taken)
            self._taken.add(self._spellings[name])
        return self._spellings[name]
