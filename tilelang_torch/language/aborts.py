"""Failing a launch from inside a kernel, as the shipped programs do on bad lengths and indices."""

from .builder import current
from .expressions import as_expr, text_of, unary
from .text import quoted


def abort_unless(condition: object, cause: str, details: str = "", *values: object) -> None:
    """Emits the IR's `abort`. Each `{}` in `details` takes a value, which only a host shows.

    Unlike `T.device_assert`, this needs no tensor and no launch besides the kernel's own.
    """
    builder = current()
    operands = (piece for value in values for piece in (", ", *text_of(value)))
    with builder.branch(unary("!", as_expr(condition))):
        builder.emit("abort_unless", (f"abort {quoted(cause)} {quoted(details)}", *operands))
