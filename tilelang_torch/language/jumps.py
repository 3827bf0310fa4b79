"""`break` and `continue`, in loops that Python runs and in those that the kernel runs.

The IR has neither. A jump clears a flag, and the rest of the body runs only while it is set:

    for i in range(n):          running[0] = true
        if x[i] < 0:            for i in 0 .. n while running[0] {
            break        ->       if x[i] < 0 { running[0] = false }
        y[i] = 1                  if running[0] { y[i] = 1 } }
"""

from collections.abc import Iterable, Iterator

from .blocks import Block, SerialLoop
from .buffers import Element, Region, allocate
from .builder import current
from .errors import TraceError, not_built


class Loop:
    """One run of a `for` or `while` statement. Rewritten code iterates over it."""

    def __init__(self, values: Iterable[object]) -> None:
        self._values = values
        self._blocks = current().blocks
        self._outside = self._innermost()
        self._body: Block | None = None
        self._jumped_in: list[Block | None] = []
        self._is_broken = False

    def _innermost(self) -> Block | None:
        return self._blocks[-1] if self._blocks else None

    def __iter__(self) -> Iterator[object]:
        for value in self._values:
            self._body, self._jumped_in = self._innermost(), []
            yield value
            if self._is_broken:
                return

    @property
    def goes_on(self) -> bool:
        """Whether Python should run the next statement of the body."""
        return self._innermost() not in self._jumped_in

    def jump(self, keyword: str) -> None:
        self._jumped_in.append(self._innermost())
        if self._body is not None and self._body is not self._outside:
            _jump(keyword, self._body)
        elif self._innermost() is self._body:
            self._is_broken = keyword == "break"
        else:
            raise not_built(
                f"`{keyword}` under a symbolic condition, in a loop that Python runs,",
                "Loop over a `range`, or guard the rest of the body with `if`.",
            )


def loop_break() -> None:
    """`break`, for where Python does not allow the word: in `with T.While(...)` or in a macro."""
    loops = [block for block in current().blocks if block.keyword in ("for", "parallel")]
    if not loops:
        raise TraceError("T.loop_break is outside any loop. Remove it.")
    _jump("break", loops[-1])


def _jump(keyword: str, body: Block) -> None:
    builder = current()
    hint = "running" if keyword == "break" else "continuing"
    flag = Element(allocate(f"`{keyword}`", "local", 1, "bool", hint), [0])
    raised = builder.line((*flag.text, " = true"), Region(flag.buffer).store)
    if keyword == "continue":
        body.body.insert(0, raised)
    elif isinstance(body, SerialLoop):
        body.preamble.add(raised)
        body.conditions.insert(0, flag)
    else:
        raise TraceError("`break` is in a T.Parallel loop, which has no order. Use `if`.")
    flag.store(False)
    for block in builder.blocks[builder.blocks.index(body) :]:
        block.guards.append(flag)
