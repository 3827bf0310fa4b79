"""Refuses the lengths, items and pages of a cache that would give a wrong result or lose a token.

Only what a call uses must be valid. So a table may hold anything after a sequence's last page and
before its window, and a sequence with no keys needs no item.
"""

from typing import Any

from sequences import Cache, cache_items, is_paged, page_size

import tilelang_torch.language as T
from tilelang_torch.language.aborts import abort_unless

LANES = 128  # The threads that read a table.
LOADS = 4  # That each has in flight.


def checkers_for(entries: Any) -> Any:
    """Enough blocks to check so many with one wait for memory."""
    return T.max(T.ceildiv(entries, LANES * LOADS), 1)


@T.macro
def check_pages(
    pages: Any, number: Any, first: Any, end: Any, pool: Any, part: Any = 0, parts: Any = 1
) -> None:
    """Entries `first` up to `end` of a sequence's table, which `parts` blocks share."""
    for step in T.serial(T.ceildiv(end - first, parts * LANES * LOADS)):
        for i in T.Parallel(LANES):
            place = first + (step * LOADS * parts + part) * LANES + i
            places = tuple(place + load * parts * LANES for load in range(LOADS))
            found = tuple(pages[number, each] for each in places)
            for each, page in zip(places, found, strict=True):
                abort_unless(
                    each >= end or 0 <= page < pool,
                    "block_table names a page that does not exist, for keys that are in use. "
                    "Give each of them a page of the cache.",
                    "block_table[{}, {}] is {}, and there are {} pages.",
                    *(number, each, page, pool),
                )


@T.macro
def check_cache(
    cache: Cache, number: Any, appended: Any, pads: Any, used: Any, part: Any, parts: Any
) -> None:
    """A sequence of which the call reads or writes the last `used` keys."""
    length, pad, item = cache.lengths[number], pads[number], cache.item_of(number)
    abort_unless(
        length >= 0,
        "cache_seqlens is negative. Pass the number of slots in use.",
        "cache_seqlens[{}] is {}.",
        *(number, length),
    )
    abort_unless(
        length <= cache.capacity - appended,
        "cache_seqlens and the new tokens exceed the cache's capacity. Give it more room.",
        "cache_seqlens[{}] is {}, {} tokens are new, and the capacity is {}.",
        *(number, length, appended, cache.capacity),
    )
    end = T.min(cache.length_of(number) + appended, cache.capacity)
    if is_paged:
        first = T.max(end - used, 0) // page_size
        check_pages(cache.pages, number, first, T.ceildiv(end, page_size), cache_items, part, parts)
    else:
        abort_unless(
            0 <= pad <= end,
            "cache_leftpad is negative or beyond the length. Count the padding in cache_seqlens.",
            "cache_leftpad[{}] is {}, and the length is {}.",
            *(number, pad, end),
        )
        abort_unless(
            0 <= item < cache_items or (pad == end and appended == 0),
            "cache_batch_idx names an item that does not exist. Give an index into the caches.",
            "cache_batch_idx[{}] is {}, and there are {} items.",
            *(number, item, cache_items),
        )
