"""What Python's statements mean in a tile program. Rewritten functions call these methods.

On plain Python values each does what Python does. On symbolic ones it adds to the program.
"""

import builtins
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from .blocks import Block, Branch
from .buffers import Buffer, Element, Variable
from .builder import Assertion, current
from .debugging import device_assert
from .errors import TraceError, caller, not_built
from .expressions import DType, Expr, TypeConstant, all_of, binary, call, unary
from .jumps import Loop
from .loops import While, serial
from .threads import ThreadBinding

_MOST_UNROLLED = 10_000


@dataclass
class _Binding:
    """A Python variable's value, and the symbolic control flow around its assignment."""

    value: object
    blocks: list[Block]
    is_reference: bool = False
    reads: set[tuple[Block, ...]] = field(default_factory=set)  # The blocks that began after it.

    def is_carried_past(self, blocks: list[Block]) -> bool:
        """Whether a loop among `blocks` has read it, other than in the other side of an `if`."""
        return any(
            any(each.keyword in ("for", "parallel") and each in blocks for each in around)
            and not any(each.otherwise in blocks for each in around)
            for around in self.reads
        )

    @property
    def is_place(self) -> bool:
        """Whether assigning stores: it holds a live T.alloc_var, or a macro's T.Ref."""
        if isinstance(self.value, Variable):
            return self.value.buffer.name.is_visible
        return self.is_reference


class Frame:
    """One call of a traced function.

    Python runs a symbolic loop's body once and both sides of a symbolic `if`, so its own variables
    cannot carry a value out of either. The frame watches them, and raises where they would have to.
    """

    def __init__(self) -> None:
        self._builder = current()
        self._entry = self._control_flow()
        self._bindings: dict[str, _Binding] = {}

    def _control_flow(self) -> list[Block]:
        return [block for block in self._builder.blocks if block.keyword != "kernel"]

    def read(self, name: str, value: object) -> object:
        binding = self._bindings.get(name)
        if binding is None:
            return value
        blocks = self._control_flow()
        if blocks[: len(binding.blocks)] != binding.blocks:
            raise TraceError(
                f"`{name}` was assigned inside a loop or a symbolic `if` that has ended. "
                f"Declare `{name} = T.alloc_var(dtype)` before it."
            )
        binding.reads.add(tuple(blocks[len(binding.blocks) :]))
        return value

    def assign(self, name: str, value: object) -> object:
        """Returns what the Python variable holds after `name = value`."""
        old = self._bindings.get(name)
        declared = value.buffer if isinstance(value, Variable) else value
        if isinstance(declared, Buffer) and declared.name.hint is None:
            declared.name.hint = name
            # A buffer belongs to the whole kernel, wherever it is allocated.
            self._bindings[name] = _Binding(value, [])
            return value
        for each in value if isinstance(value, list) else ():
            if isinstance(each, Buffer):
                each.name.hint = each.name.hint or name
        if old and old.is_place and isinstance(old.value, Element):
            old.value.store(value)
            return old.value
        hides_buffer = old and isinstance(old.value, Buffer) and isinstance(value, Expr)
        if old and not hides_buffer and old.is_carried_past(self._builder.blocks):
            raise TraceError(
                f"`{name}` carries a value from one iteration to the next. "
                f"Declare `{name} = T.alloc_var(dtype)` before the loop."
            )
        return self.bind(name, self._by_value(name, value))

    def bind(self, name: str, value: object, is_reference: bool = False) -> object:
        """Gives `name` this very value."""
        self._bindings[name] = _Binding(value, self._control_flow(), is_reference)
        return value

    def argument(self, name: str, value: object) -> object:
        """Binds a macro's parameter. Only a load needs a `let`, to pass by value."""
        value = self.freeze(value)
        if isinstance(value, Expr) and value.name is not None:
            value.name.hint = value.name.hint or name
        return self.bind(name, value)

    def _by_value(self, name: str, value: object) -> object:
        if not isinstance(value, Expr):
            return self.freeze(value)
        if value.name is not None:
            value.name.hint = value.name.hint or name
            return value
        # A constant stays an expression, since it may size a buffer at the kernel's top.
        if value.is_constant or not self._builder.in_kernel:
            return value
        return self._builder.let(value, name)

    def freeze(self, value: object) -> object:
        """Performs the loads in a value now, so that later stores do not change it."""
        if type(value) is tuple:
            return tuple(map(self.freeze, value))
        if isinstance(value, list) and any(isinstance(item, Expr) for item in value):
            value[:] = map(self.freeze, value)
        if isinstance(value, Variable) and value.buffer.name.hint is None:
            return value
        if isinstance(value, Expr) and value.reads_memory and self._builder.in_kernel:
            return self._builder.let(value)
        return value

    def unpack(self, value: Any) -> object:
        """A grid of one dimension unpacks too: `with T.Kernel(n) as (i,)`."""
        return self.freeze((value,) if isinstance(value, Expr) else tuple(value))

    def annotated(self, annotation: object, value: Any) -> object:
        return annotation(value) if isinstance(annotation, DType | TypeConstant) else value

    def declare(self, name: str, annotation: object, value: object) -> object:
        """`name: annotation`, with no value. Only the eager style gives it a meaning."""
        return value

    def range(self, *arguments: Any) -> Iterable[object]:
        """Outside the kernels Python runs the loop, and may launch a kernel each time."""
        return serial(*arguments) if self._builder.in_kernel else builtins.range(*arguments)

    def loop(self, values: Iterable[object]) -> Loop:
        if isinstance(values, Expr) and not isinstance(values, ThreadBinding):
            raise TraceError(f"`{values}` is not a loop. Write `range({values})`.")
        return Loop(values)

    def repeat(self, test: Callable[[], object], is_endless: bool) -> Iterator[None]:
        """Yields for each time that Python must run the body of a `while`."""
        for _ in builtins.range(_MOST_UNROLLED):
            condition = self._lazily(test)
            if isinstance(condition, Expr) or (is_endless and self._builder.in_kernel):
                with While(condition):
                    self._lazily(test)  # Its variables are read in every iteration.
                    yield
                return
            if not condition:
                return
            yield
        raise TraceError(
            f"the test of this `while` is a Python value, and is still true after {_MOST_UNROLLED} "
            "iterations. Keep what it depends on in a T.alloc_var."
        )

    def branches(self, condition: object, has_else: bool) -> Iterator[bool]:
        """Yields the sides of an `if` that Python must run."""
        builder = self._builder
        if not isinstance(condition, Expr):
            yield bool(condition)
        elif builder.in_kernel:
            with builder.nested("`if`", Branch(condition)) as block:
                yield True
            if has_else:
                with builder.scope(Block("else")) as block.otherwise:
                    yield False
        else:
            for side in (True, False) if has_else else (True,):
                builder.launch_conditions.append(condition if side else unary("!", condition))
                with builder.scope(Block("if")):
                    yield side
                builder.launch_conditions.pop()

    def _lazily(self, operand: Callable[[], object]) -> object:
        self._builder.lazy_operands += 1
        value = operand()
        self._builder.lazy_operands -= 1
        return value

    def choose(self, test: object, yes: Callable[[], object], no: Callable[[], object]) -> object:
        if isinstance(test, Expr):
            return call("select", test, self._lazily(yes), self._lazily(no))
        return yes() if test else no()

    def both(self, left: object, right: Callable[[], object]) -> object:
        if isinstance(left, Expr):
            return binary(left, "&&", self._lazily(right))
        return left and right()

    def either(self, left: object, right: Callable[[], object]) -> object:
        if isinstance(left, Expr):
            return binary(left, "||", self._lazily(right))
        return left or right()

    def negate(self, value: object) -> object:
        return unary("!", value) if isinstance(value, Expr) else not value

    def compare(
        self, left: object, *links: tuple[Callable[[object, object], object], Callable[[], object]]
    ) -> object:
        """`a < b <= c`, as its first operand and a (comparison, operand) pair for each other."""
        (comparison, operand), *rest = links
        right = operand()
        result = comparison(left, right)
        return self.both(result, lambda: self.compare(right, *rest)) if rest else result

    def asserted(self, condition: Callable[[], object], message: Callable[[], object]) -> None:
        builder, holds = self._builder, condition()
        if not isinstance(holds, Expr):
            if not holds:
                raise AssertionError(f"{caller()}: {message()}")
        elif builder.in_kernel:
            device_assert(holds, str(message()))
        elif holds.is_constant:
            raise not_built(f"`assert` on the constant `{holds}`", "Check before the call.")
        else:
            if builder.launch_conditions:
                holds = binary(unary("!", all_of(builder.launch_conditions)), "||", holds)
            builder.assertions.append(Assertion(holds, str(message()), caller()))

    def returned(self, value: object = None) -> object:
        if self._control_flow() != self._entry:
            raise not_built("`return` in a loop or a symbolic `if`", "Guard the rest with `if`.")
        return value

    def refuse(self, feature: str, remedy: str) -> NoReturn:
        raise not_built(feature, remedy)
