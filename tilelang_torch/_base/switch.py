"""What `enable()`, `disable()` and the open blocks ask for. `enable` changes it, under a lock."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Options:
    strict: bool = False
    verify: bool = False


@dataclass(eq=False)
class Block:
    """A `with enabled()`, or a checkpoint's region."""

    options: Options | None
    """None where attention is PyTorch's."""
    is_region: bool = False
    """A region holds its own thread to what it began with, and asks nothing of the others."""
    thread: int = field(default_factory=threading.get_ident)


outside_blocks: Options | None = None
"""What the last `enable()` or `disable()` outside any block set."""
blocks: tuple[Block, ...] = ()
"""Those that are open, in the order of their opening."""

is_routed = False
"""Whether PyTorch's calls reach us."""
is_unanimous = False
"""Whether every thread wants our kernels, so that a call need not ask for its own."""


def options_of(thread: int) -> Options | None:
    """Its innermost block's. Another thread's block can turn it on, but cannot make it strict."""
    own = innermost(blocks).get(thread)
    return without_a_block() if own is None else own.options


def without_a_block() -> Options | None:
    """The options of a thread that has none open."""
    if outside_blocks is None and any(block.options for block in users_blocks().values()):
        return Options()
    return outside_blocks


def users_blocks() -> dict[int, Block]:
    return innermost(block for block in blocks if not block.is_region)


def innermost(among: Iterable[Block]) -> dict[int, Block]:
    """By thread."""
    return {block.thread: block for block in among}
