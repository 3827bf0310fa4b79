"""Collects the statements of the program that is being traced, and prints it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from .errors import Location, TraceError, caller
from .expressions import Expr
from .text import Name, Speller, Symbol, Text, identifier, names_in


@dataclass(eq=False)
class Block:
    """The body of a kernel, a loop or a branch."""

    keyword: str
    names: list[Name] = field(default_factory=list)


@dataclass
class Line:
    depth: int
    text: Text
    location: Location | None = None
    opens_block: bool = False

    def spell(self, speller: Speller) -> str:
        words = [speller.spell(self.text)]
        if self.location:
            file = self.location.file.replace("\\", "\\\\").replace('"', '\\"')
            words.append(f'@"{file}":{self.location.line}')
        if self.opens_block:
            words.append("{")
        return "  " * self.depth + " ".join(words)


@dataclass
class KernelText:
    block: Block
    header: Line
    buffers: list[Line] = field(default_factory=list)
    body: list[Line] = field(default_factory=list)
    band: Text = ()

    def lines(self) -> list[Line]:
        header = Line(1, self.header.text + self.band, self.header.location, opens_block=True)
        return [header, *self.buffers, *self.body, Line(1, ("}",))]


class Builder:
    def __init__(self, name: str) -> None:
        self.name = identifier(name)
        self.parameters: list[Line] = []
        self.kernels: list[KernelText] = []
        self.blocks: list[Block] = []  # The open ones, outermost first.
        self.launch_conditions: list[Expr] = []  # Of the `if`s around the next kernel.
        self.lazy_operands = 0  # How many operands of `and`, `or` or `a if c else b` are open.

    @property
    def in_kernel(self) -> bool:
        return any(block.keyword == "kernel" for block in self.blocks)

    def kernel(self, user: str) -> KernelText:
        if not self.in_kernel:
            raise TraceError(f"{user} is outside any kernel. Put it under `with T.Kernel(...)`.")
        return self.kernels[-1]

    def line(self, depth: int, text: Text) -> Line:
        for name in names_in(text):
            if not name.is_visible:
                raise TraceError(
                    f"`{name.hint}` is used after the end of the block that defines it. "
                    "Keep the value in a T.alloc_var or a buffer."
                )
        if self.lazy_operands:
            raise TraceError(
                "a statement runs inside a symbolic `and`, `or` or conditional expression. "
                "Use an `if` statement."
            )
        return Line(depth, text, caller())

    def emit(self, user: str, text: Text, opens_block: bool = False) -> None:
        """Adds a statement on behalf of `user`, which errors name."""
        kernel = self.kernel(user)
        line = self.line(len(self.blocks) - self.blocks.index(kernel.block) + 1, text)
        line.opens_block = opens_block
        kernel.body.append(line)

    def let(self, value: Expr, hint: str | None = None) -> Expr:
        name = Name(hint, definition=None if value.reads_memory else value.text)
        self.emit("an assignment", ("let ", name, " = ", *value.text))
        self.blocks[-1].names.append(name)
        return Expr((name,))

    @contextmanager
    def scope(self, block: Block) -> Iterator[None]:
        self.blocks.append(block)
        yield
        for name in self.blocks.pop().names:
            name.is_visible = False

    @contextmanager
    def nested(self, user: str, block: Block, header: Text) -> Iterator[None]:
        """A statement with a body. An `else` joins the line that closes its `if`."""
        body = self.kernel(user).body
        if block.keyword == "else":
            body[-1] = Line(body[-1].depth, ("} else",), opens_block=True)
        else:
            self.emit(user, (f"{block.keyword} ", *header), opens_block=True)
        depth = body[-1].depth
        with self.scope(block):
            yield
        body.append(Line(depth, ("}",)))

    def program_text(self) -> str:
        kernels = [kernel.lines() for kernel in self.kernels]
        outer = Speller()
        lines = _declare_symbols([*self.parameters, *(x for k in kernels for x in k)], outer)
        lines += [line.spell(outer) for line in self.parameters]
        for kernel in kernels:
            inner = Speller(outer)
            lines += [line.spell(inner) for line in kernel]
        return "\n".join([f"program {self.name} {{", *lines, "}", ""])


def _declare_symbols(lines: list[Line], speller: Speller) -> list[str]:
    """Declares the symbols that `lines` use. Two of one name are one symbol."""
    used = {name for line in lines for name in names_in(line.text) if isinstance(name, Symbol)}
    declarations: dict[str | None, str] = {}
    for symbol in sorted(used, key=lambda symbol: (symbol.keyword, symbol.order)):
        speller.reserve(symbol)
        declaration = f"{symbol.keyword} {symbol.hint}: {symbol.dtype}"
        if declarations.setdefault(symbol.hint, declaration) != declaration:
            raise TraceError(
                f"the program has both `{declarations[symbol.hint]}` and `{declaration}`. "
                "Rename one."
            )
    return [f"  {declaration}" for declaration in declarations.values()]


_current: ContextVar[Builder] = ContextVar("builder")


def current() -> Builder:
    builder = _current.get(None)
    if builder is None:
        raise TraceError("no program is being traced. Mark the function with @T.prim_func.")
    return builder


@contextmanager
def building(name: str) -> Iterator[Builder]:
    builder = Builder(name)
    token = _current.set(builder)
    try:
        yield builder
    finally:
        _current.reset(token)
