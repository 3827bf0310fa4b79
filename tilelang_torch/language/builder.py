"""Collects the statements of the program that is being traced, and prints it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from .blocks import Block, Branch, KernelBlock, Line, ParallelLoop, Store
from .errors import Location, TraceError, caller
from .expressions import DType, ElementType, Expr, Integer, text_of
from .text import Name, Speller, Symbol, Text, commas, identifier, names_in

AnyBlock = TypeVar("AnyBlock", bound=Block)


Role = Literal["argument", "result", "workspace", "status"]
"""A status is a single integer that starts as 1, and that a failed assertion clears."""


@dataclass(frozen=True, eq=False)
class Parameter:
    """A tensor, or with no shape a scalar."""

    handle: Name
    dtype: ElementType
    shape: tuple[Integer, ...] = ()
    strides: tuple[Integer, ...] = ()
    role: Role = "argument"
    presence: Expr | bool = True
    coded: DType | None = None
    """The type that the program declares, if the IR sees only its bytes."""
    origin: int | None = None
    """The address at which a tensor starts, if no call passes it."""

    @property
    def name(self) -> str:
        return self.handle.hint or self.role

    @property
    def declaration(self) -> Text:
        typed: Text = (self.handle, ": ", *text_of(self.dtype))
        if not self.shape:
            return ("scalar ", *typed)
        sizes, strides = (commas(map(text_of, each)) for each in (self.shape, self.strides))
        origin = "" if self.origin is None else f" offset {self.origin}"
        return ("tensor ", *typed, "[", *sizes, "] strides [", *strides, "]", origin)

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape) if self.shape else ''}"


class Assertion(NamedTuple):
    """A condition on sizes and scalars, which each call checks before it launches."""

    condition: Expr
    message: str
    location: Location


class Builder:
    def __init__(self, name: str) -> None:
        self.name = identifier(name)
        self.parameters: list[Parameter] = []
        self.addressed: dict[object, Parameter] = {}  # What T.make_tensor's tensors lie in.
        self.functions: list[Name] = []  # The parameters that take one.
        self.symbols: dict[str | None, Symbol] = {}  # Known once the text is.
        self.knobs: dict[str, Sequence[int]] = {}
        self.assertions: list[Assertion] = []  # Those outside the kernels.
        self.failures: list[str] = []  # The message of each assertion inside them.
        self.layouts: dict[Name, int] = {}  # The fingerprint of each that a tensor was given.
        self.sources: list[str] = []  # Of the author's own CUDA functions.
        self.kernels: list[KernelBlock] = []
        self.blocks: list[Block] = []  # The open ones, outermost first.
        self.launch_conditions: list[Expr] = []  # Of the `if`s around the next kernel.
        self.lazy_operands = 0  # How many operands of `and`, `or` or `a if c else b` are open.
        self.constants: Mapping[str, object] | None = None  # For T.const, in the eager style.

    @property
    def in_kernel(self) -> bool:
        return any(block.keyword == "kernel" for block in self.blocks)

    @property
    def parallel_loops(self) -> list[ParallelLoop]:
        return [block for block in self.blocks if isinstance(block, ParallelLoop)]

    def kernel(self, user: str) -> KernelBlock:
        if not self.in_kernel:
            raise TraceError(f"{user} is outside any kernel. Put it under `with T.Kernel(...)`.")
        return self.kernels[-1]

    def line(self, text: Text, store: Store | None = None) -> Line:
        for name in names_in(text):
            if not name.is_visible:
                raise TraceError(
                    f"`{name.hint}` is used after the end of the block that defines it. "
                    "Keep the value in a T.alloc_var or a buffer."
                )
        if self.lazy_operands:
            raise TraceError(
                "a statement runs inside a symbolic `and`, `or` or conditional expression, or in "
                "the test of a `while`. Use an `if` statement."
            )
        return Line(text, caller(), store=store)

    def emit(self, user: str, text: Text, store: Store | None = None) -> None:
        """Adds a statement on behalf of `user`, which errors name."""
        self.kernel(user)
        self.blocks[-1].add(self.line(text, store))

    def let(self, value: Expr, hint: str | None = None) -> Expr:
        name = Name(hint, definition=None if value.reads_memory else value.text)
        self.emit("an assignment", ("let ", name, " = ", *value.text))
        self.blocks[-1].names.append(name)
        return value.named(name)

    @contextmanager
    def scope(self, block: AnyBlock) -> Iterator[AnyBlock]:
        """Sends statements to `block`, wherever it lies."""
        self.blocks.append(block)
        yield block
        for name in self.blocks.pop().names:
            name.is_visible = False

    @contextmanager
    def nested(self, user: str, block: AnyBlock) -> Iterator[AnyBlock]:
        """Adds a statement with a body."""
        self.kernel(user)
        block.location = self.line(block.header()).location
        self.blocks[-1].add(block)
        with self.scope(block):
            yield block

    @contextmanager
    def branch(self, condition: Expr | bool) -> Iterator[None]:
        """Adds an `if`, unless the condition is `True`."""
        if isinstance(condition, Expr):
            with self.nested("`if`", Branch(condition)):
                yield
        else:
            yield

    def program_text(self) -> str:
        kernels = [list(kernel.lines(1)) for kernel in self.kernels]
        outer = Speller()
        lines = self._declarations([line.text for kernel in kernels for line in kernel], outer)
        lines += [outer.spell(("  function ", name)) for name in self.functions]
        for kernel in kernels:
            inner = Speller(outer)
            lines += [line.spell(inner) for line in kernel]
        return "\n".join([f"program {self.name} {{", *lines, "}", ""])

    def definition_text(self, formula: Text) -> str:
        speller = Speller()
        return "\n".join([*self._declarations([formula], speller), speller.spell(formula)])

    def _declarations(self, texts: list[Text], speller: Speller) -> list[str]:
        """The parameters, and the symbols that they and `texts` use. Two of one name are one."""
        parameters = [parameter.declaration for parameter in self.parameters]
        if self.constants is not None:  # There a tensor's shape may use a scalar.
            parameters.sort(key=lambda text: text[0] != "scalar ")
        parameters += [each.declaration for each in self.addressed.values()]
        used = {x for text in parameters + texts for x in names_in(text) if isinstance(x, Symbol)}
        for symbol in sorted(used, key=lambda symbol: (symbol.keyword, symbol.order)):
            speller.reserve(symbol)
            first = self.symbols.setdefault(symbol.hint, symbol)
            first.choices = first.choices or symbol.choices
            if first.declaration != symbol.declaration:
                raise TraceError(
                    f"the program has both `{first.declaration}` and `{symbol.declaration}`. "
                    "Rename one."
                )
        symbols = [(symbol.declaration,) for symbol in self.symbols.values()]
        return [speller.spell(("  ", *text)) for text in symbols + parameters]


_current: ContextVar[Builder | None] = ContextVar("builder", default=None)


def tracing() -> Builder | None:
    return _current.get()


def current() -> Builder:
    builder = tracing()
    if builder is None:
        raise TraceError("no program is being traced. Mark the function with @T.prim_func or @jit.")
    return builder


@contextmanager
def building(name: str) -> Iterator[Builder]:
    builder = Builder(name)
    token = _current.set(builder)
    try:
        yield builder
    finally:
        _current.reset(token)
