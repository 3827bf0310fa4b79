"""Atomic adds in a fixed order, as the shipped programs use for sums that repeat bit for bit."""

from .buffers import Buffer, Element, Region
from .builder import current
from .copies import region_from
from .expressions import text_of


def add_in_turn(start: Element, fragment: Buffer, ticket: object, counter: Element) -> None:
    """Emits the IR's atomic copy with a ticket. `start` is the tile's corner in its tensor."""
    target = region_from("add_in_turn", start, Region(fragment))
    order = (" atomic ticket ", *text_of(ticket), " at ", *counter.text)
    current().emit("add_in_turn", ("copy ", fragment.name, " -> ", *target.text, *order))
