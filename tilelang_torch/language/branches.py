"""Control flow in TVM's spelling, and leaving a kernel early."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from .blocks import Block, Branch, SerialLoop
from .buffers import Element, Region, allocate
from .builder import current
from .errors import TraceError
from .expressions import Expr, as_expr, unary


@dataclass
class _Choice:
    branch: Branch
    has_then: bool = False


_choice: ContextVar[_Choice | None] = ContextVar("choice", default=None)


@contextmanager
def If(condition: object) -> Iterator[None]:
    """Holds a `with T.Then()`, and perhaps a `with T.Else()`."""
    current().kernel("T.If")
    block = current().blocks[-1]
    statements = block.count
    token = _choice.set(_Choice(Branch(as_expr(condition))))
    try:
        yield
    finally:
        _choice.reset(token)
    if block.count != statements + 1:
        raise TraceError("T.If has statements of its own, or no T.Then. Put them under T.Then.")


@contextmanager
def Then() -> Iterator[None]:
    choice = _choice.get()
    if choice is None or choice.has_then:
        raise TraceError("this T.Then has no T.If of its own. Put it directly under one.")
    choice.has_then = True
    with current().nested("T.Then", choice.branch):
        yield


@contextmanager
def Else() -> Iterator[None]:
    choice = _choice.get()
    if choice is None or not choice.has_then or choice.branch.otherwise:
        raise TraceError("this T.Else follows no T.Then. Put both under one T.If.")
    with current().scope(Block("else")) as choice.branch.otherwise:
        yield


def thread_return() -> None:
    """This thread skips the rest of the kernel."""
    builder = current()
    kernel = builder.kernel("T.thread_return")
    if builder.parallel_loops:
        raise TraceError("T.thread_return is in a T.Parallel loop, which has no order. Use `if`.")
    match builder.blocks[builder.blocks.index(kernel) + 1 :]:
        case [Branch(condition=condition)] if not condition.reads_memory:
            alive: Expr = unary("!", condition)  # Without a flag, the other threads can be a role.
        case _:
            alive = flag = Element(allocate("T.thread_return", "local", 1, "bool", "alive"), [0])
            kernel.body.insert(1, builder.line((*flag.text, " = true"), Region(flag.buffer).store))
            flag.store(False)
    for block in builder.blocks[builder.blocks.index(kernel) :]:
        block.guards.append(alive)
        if isinstance(block, SerialLoop):
            block.conditions.insert(0, alive)
