"""An author's own CUDA functions, which compute from their arguments alone."""

import re
from collections.abc import Sequence

from .buffers import Buffer, Element
from .builder import current
from .errors import TraceError, not_built
from .expressions import DType, Expr, text_of
from .layouts import flatten
from .text import TYPES, Text, commas, quoted

_COMMENTS = re.compile(r"//.*|/\*[\s\S]*?\*/")
_BEYOND_ARGUMENTS = re.compile(
    r"threadIdx|block(Idx|Dim)|gridDim|__sync\w+|\w+_sync\b|\.sync\b|__shared__|__activemask"
    r"|%(n?tid|n?ctaid|laneid|warpid|lanemask)|\b(bar|m?barrier)\.|\.shared\b"
)
"""What would see the compiler's own choice of threads, blocks and shared memory."""


def import_source(source: str | None = None) -> None:
    """CUDA C++, whose functions `T.call_extern` may then call."""
    if source:
        current().sources.append(source)


def call_imported(
    name: str, result: object, arguments: Sequence[object], pointers: Sequence[Element | None]
) -> Expr | None:
    """`pointers` has the element to which each argument points, if it does."""
    builder, user = current(), f"T.call_extern of {name!r}"
    sources = [_COMMENTS.sub("", each) for each in builder.sources]
    definition = re.compile(rf"\b{re.escape(re.split('<', name)[0].rpartition('::')[2])}\s*\(")
    place = next((n for n, each in enumerate(sources) if definition.search(each)), None)
    if place is None:
        raise not_built(user, "Define it with T.import_source, or write it as a @T.macro.")
    if found := _BEYOND_ARGUMENTS.search(sources[place]):
        raise not_built(
            f"{user}, whose source uses `{found[0]}`,",
            "Pass what it needs as arguments, or write it as a @T.macro.",
        )
    texts = (
        text_of(argument) if start is None else _address(user, start)
        for argument, start in zip(arguments, pointers, strict=True)
    )
    source = quoted(builder.sources[place], lines=True)
    text: Text = ("$foreign ", f"{quoted(name)} {source} (", *commas(texts), ")")
    if any(each is not None for each in pointers) or str(result) in ("handle", "void", ""):
        builder.emit(user, ("call ", *text))
        return None
    return builder.let(Expr((*text, f": {DType(result)}"), dtype=result), "result")


def _address(user: str, start: Element) -> Text:
    buffer: Buffer = start.buffer
    if buffer.scope != "local" or buffer.alias or buffer.dtype not in TYPES:
        raise TraceError(f"{user} got a pointer into `{buffer}`. Copy that to a T.alloc_local.")
    return ("&", buffer.name, "[", *text_of(flatten(start.indices, buffer.shape)), "]")
