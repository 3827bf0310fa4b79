"""`T.sync_grid`: what follows it is the next launch, which needs no block to be resident.

Buffers on chip that both sides use pass through workspaces, and lets are computed again.
"""

import copy as copying
import functools

from .blocks import Block, KernelBlock, Line
from .buffers import Buffer, Region, Span
from .builder import current
from .copies import copy
from .errors import TraceError, not_built
from .own_names import OwnNames
from .parameters import alloc_buffer
from .text import Name, names_in
from .threads import thread_index

Statements = list[Line | Block]


def sync_grid() -> None:
    """Waits for every thread of every block."""
    builder = current()
    kernel = builder.kernel("T.sync_grid")
    place = Block()
    kernel.add(place)
    if builder.blocks[-1] is not kernel or kernel.body[-1] is not place:
        raise not_built(
            "T.sync_grid in a loop, under a symbolic `if` or after T.thread_return",
            "Launch a T.Kernel for each step, from a `for` outside it.",
        )
    kernel.afterwards.insert(0, functools.partial(_split, kernel, place))


def _names(statements: Statements) -> set[Name]:
    return {name for each in statements for line in each.lines(0) for name in names_in(line.text)}


def _split(kernel: KernelBlock, place: Block) -> None:
    """The last barrier goes first, so that `kernel` always keeps the earliest part."""
    builder = current()
    cut = next(number for number, each in enumerate(kernel.body) if each is place)
    before, after = kernel.body[1:cut], kernel.body[cut + 1 :]
    needed = _names(after)
    lets: Statements = []
    for line in reversed(before):
        if isinstance(line, Line) and line.text[0] == "let " and line.text[1] in needed:
            name = line.text[1]
            if isinstance(name, Name) and name.definition is None:
                raise TraceError(
                    f"`{name.hint}`, which {line.location} loads, is used after T.sync_grid. "
                    "Keep it in a T.alloc_var."
                )
            lets.insert(0, line)
            needed |= _names([line])

    saves, restores, own = Block(), Block(), OwnNames(kernel, before).names
    for buffer in [each for each in kernel.tiles if each.name in needed & _names(before)]:
        if buffer.scope == "fragment" and buffer.name in own:
            raise TraceError(
                f"`{buffer}`, to which single threads store, is used after T.sync_grid. "
                "Make it a T.alloc_local or a T.alloc_shared."
            )
        kept = _workspace_for(buffer, kernel, buffer.name in own)
        with builder.scope(saves):
            copy(Region(buffer), kept)
        with builder.scope(restores):
            copy(kept, Region(buffer))

    later = copying.copy(kernel)
    later.body = [kernel.buffers, *lets, restores, *after]
    kernel.body = [kernel.buffers, *before, saves]
    first, *rest = kernel.operands
    stem = f"{str(first).partition(' ')[0]}_part_{len(kernel.afterwards) + 2}"
    later.operands = (f"{stem} grid [", *rest)
    kernel.later.insert(0, later)


def _workspace_for(buffer: Buffer, kernel: KernelBlock, is_own: bool) -> Region:
    """This block's part of it, or this thread's if each has its own values."""
    owners = [(index.value, index.extent) for index in reversed(kernel.grid)]
    if is_own:
        owners.append((thread_index("T.sync_grid"), kernel.thread_count))
    whole = alloc_buffer([*(extent for _, extent in owners), *buffer.shape], buffer.dtype)
    whole.name.hint = f"{buffer}_kept"
    spans = [*(Span(index) for index, _ in owners), *(Span(0, size) for size in buffer.shape)]
    return Region(whole, spans)
