"""Printing and asserting from inside a kernel."""

from .buffers import Buffer, Region, Variable, as_region
from .builder import current
from .errors import caller
from .expressions import as_expr, text_of, unary
from .loops import parallel_nest
from .parameters import Tensor
from .text import quoted


def print(obj: object = None, msg: str = "") -> None:
    """Writes a scalar, or each element of a tile, on a line that starts with `msg` or its name."""
    if isinstance(obj, str):
        msg = obj
        obj = None
    label = msg or str(obj.buffer if isinstance(obj, Region | Variable) else obj)
    label = label.replace("{}", "{ }")  # Or it would take a value.
    if obj is None:
        _print(label)
    elif isinstance(obj, Buffer | Region):
        region = as_region("T.print", obj)
        with parallel_nest(region.shape) as indices:
            element = region.element(indices)
            slots = ", ".join("{}" for _ in element.indices)
            _print(f"{label}[{slots}] = {{}}", *element.indices, element)
    else:
        _print(f"{label} = {{}}", obj)


def device_assert(condition: object, msg: str = "", no_stack_info: bool = False) -> None:
    """Makes the call raise unless the condition holds. The kernel itself runs on."""
    builder = current()
    builder.kernel("T.device_assert")
    status = Tensor(1, "int32").declare("status", "status")
    builder.failures.append(f"{caller()}: {msg or f'`{condition}` is false'}")
    with builder.branch(unary("!", as_expr(condition))):
        status[0] = 0


def _print(text: str, *values: object) -> None:
    operands = (piece for value in values for piece in (", ", *text_of(value)))
    current().emit("T.print", (f"print {quoted(text)}", *operands))
