"""A kernel's statements, as a tree that stays open to changes until it is printed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .errors import Location
from .expressions import Expr, Integer, all_of, is_literal, text_of
from .text import Name, Speller, Text, commas, names_in, quoted


class Store(NamedTuple):
    """The elements that a statement sets, whatever they held."""

    buffer: Name
    ranges: Sequence[tuple[Integer, Integer]]  # The start and the extent in each dimension.


@dataclass
class Line:
    text: Text
    location: Location | None = None
    depth: int = 0
    opens_block: bool = False
    store: Store | None = None

    def lines(self, depth: int) -> Iterator["Line"]:
        yield replace(self, depth=depth)

    def spell(self, speller: Speller) -> str:
        words = [speller.spell(self.text)]
        if self.location:
            words.append(f"@{quoted(self.location.file)}:{self.location.line}")
        if self.opens_block:
            words.append("{")
        return "  " * self.depth + " ".join(words)


class Index(NamedTuple):
    """Of a grid or of a parallel loop."""

    name: Name
    extent: Integer

    @property
    def value(self) -> Expr:
        return Expr((self.name,), dtype="int32")


def _domain(indices: Sequence[Index]) -> Text:
    return commas((name, " < ", *text_of(extent)) for name, extent in indices)


class Block:
    """A statement with a body. One with no keyword only holds a place for its statements."""

    def __init__(self, keyword: str = "", operands: Text = ()) -> None:
        self.keyword = keyword
        self.operands = operands
        self.location: Location | None = None
        self.body: list[Line | Block] = []
        self.otherwise: Block | None = None  # Of an `if`.
        self.names: list[Name] = []  # Those that end with it.
        self.guards: list[Expr] = []  # The statements still to come run only while these hold.
        self.afterwards: list[Callable[[], None]] = []  # Run once a kernel or a parallel loop ends.
        self.count = 0  # Of the statements that were added.
        self._tail = self.body

    def header(self) -> Text:
        return (f"{self.keyword} ", *self.operands)

    @property
    def is_guarded(self) -> bool:
        """Whether a jump may skip the next statement."""
        return bool(self.guards) or self._tail is not self.body

    def add(self, statement: "Line | Block") -> None:
        if self.guards:
            guarded = Block("if", text_of(all_of(self.guards)))
            guarded.location = statement.location
            self._tail.append(guarded)
            self._tail, self.guards = guarded.body, []
        self._tail.append(statement)
        self.count += 1

    def lines(self, depth: int) -> Iterator[Line]:
        if not self.keyword:
            yield from self._body_lines(depth)
            return
        yield Line(self.header(), self.location, depth, opens_block=True)
        yield from self._body_lines(depth + 1)
        if self.otherwise:
            yield Line(("} else",), depth=depth, opens_block=True)
            yield from self.otherwise._body_lines(depth + 1)
        yield Line(("}",), depth=depth)

    def _body_lines(self, depth: int) -> Iterator[Line]:
        for statement in self.body:
            yield from statement.lines(depth)


class Branch(Block):
    def __init__(self, condition: Expr) -> None:
        super().__init__("if", condition.text)
        self.condition = condition
        self.bounds = condition.bounds


class SerialLoop(Block):
    def __init__(self, counter: Name, start: Integer, end: Integer, kind: Text = ()) -> None:
        super().__init__("for", (counter, " in ", *text_of(start), " .. ", *text_of(end), *kind))
        self.names.append(counter)
        self.index = Index(counter, end) if is_literal(start, 0) else None
        self.preamble = Block()
        self.conditions: list[Expr] = []  # It ends early unless all hold.

    def header(self) -> Text:
        ending = (" while ", *text_of(all_of(self.conditions))) if self.conditions else ()
        return (*super().header(), *ending)

    def lines(self, depth: int) -> Iterator[Line]:
        yield from self.preamble.lines(depth)
        yield from super().lines(depth)


class ParallelLoop(Block):
    """Inside another it joins that one, if it is its whole body, and otherwise runs serially."""

    def __init__(
        self, indices: Sequence[Index], layout: Text = (), is_serial: bool = False
    ) -> None:
        super().__init__("parallel", (*_domain(indices), *layout))
        self.names += [index.name for index in indices]
        self.indices = list(indices)
        self.is_serial = is_serial
        self.is_cut_short = False  # Whether it stores to a fragment that is narrower than it.

    def lines(self, depth: int) -> Iterator[Line]:
        if self.is_serial:
            body = self.body
            for name, extent in reversed(self.indices):
                body = [self._standing_in(SerialLoop(name, 0, extent), body)]
            return body[0].lines(depth)
        match self.body:
            case [ParallelLoop() as inner]:
                joined = ParallelLoop(self.indices + inner.indices)
                return self._standing_in(joined, inner.body).lines(depth)
        return super().lines(depth)

    def is_private(self, kernel: "KernelBlock") -> bool:
        """Whether each thread runs all of it: it uses no fragment, and stores to local arrays."""
        scopes = {
            each.name: each.scope for each in kernel.tiles if each.name not in kernel.variables
        }
        lines = list(self._body_lines(0))
        effects = [x for x in lines if not (x.opens_block or x.text[0] in ("let ", "}"))]
        return (
            all(scopes.get(name) != "fragment" for line in lines for name in names_in(line.text))
            and all(line.store and scopes.get(line.store.buffer) == "local" for line in effects)
            and not any(" returning " in line.text for line in effects)
        )

    def _standing_in(self, loop: Block, body: list[Line | Block]) -> Block:
        loop.location, loop.body = self.location, body
        return loop


class KernelBlock(Block):
    def __init__(
        self, name: str, grid: Sequence[Index], threads: Sequence[Integer], count: Integer
    ) -> None:
        super().__init__(
            "kernel", (f"{name} grid [", *_domain(grid), "] threads ", *text_of(count))
        )
        self.names += [index.name for index in grid]
        self.grid = list(grid)
        self.threads = list(threads)  # Along each dimension.
        self.thread_count = count
        self.thread: Name | None = None  # Declared once the program asks for it.
        self.conditions: list[Expr] = []
        self.band: Text = ()
        self.buffers = Block()
        self.shapes: dict[Name, Sequence[Integer]] = {}  # Of those buffers.
        self.tiles: list[Any] = []  # The buffers themselves.
        self.variables: set[Name] = set()  # Those that T.alloc_var has made.
        self.later: list[KernelBlock] = []  # The launches that T.sync_grid has split off.
        self.named_barriers: dict[int, Any] = {}  # Their arrivals, for each number of threads.
        self.random_state: list[Any] = []
        self.add(self.buffers)

    def header(self) -> Text:
        thread = (" as ", self.thread) if self.thread else ()
        when = (" when ", *text_of(all_of(self.conditions))) if self.conditions else ()
        return (*super().header(), *thread, *when, *self.band)
