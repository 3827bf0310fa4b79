"""Lists the tiles of a packed batch, so that each block of attention finds its own in one load.

Sequences go in order of their tiles' work, the most first, so that blocks finish together. The
last one, which stands for the tensor's unused end, also takes the slots that are left over.
"""

from typing import Any

from sequences import FIELDS

import tilelang_torch.language as T

CHUNK = 128  # The sequences, or the slots, that a block takes in a step.

owns_keys = T.const("owns_keys", "bool")
entries, slots = T.dynamic("entries, slots")

QUERIES, KEYS = 0, 1  # The rows of `bounds`.


@T.prim_func
def plan_tiles(
    bounds: T.Tensor((2, entries), T.int32),
    plan: T.Tensor((slots, FIELDS), T.int32),
    tile_rows: T.int32,
    overhang: T.int32,
) -> None:
    """A sequence's tiles cover its queries, or its keys, and then `overhang` more rows."""
    count = entries - 1
    owned, walked = (KEYS if owns_keys else QUERIES), (QUERIES if owns_keys else KEYS)

    def length(number: Any, side: Any) -> Any:
        """The tensors' unused ends have rows to be cleared, but none to meet them."""
        counts = (side == owned) | ((number > 0) & (number < count - 1))
        return T.if_then_else(counts, bounds[side, number + 1] - bounds[side, number], 0)

    def tiles(number: Any) -> Any:
        return T.ceildiv(length(number, owned) + overhang, tile_rows)

    with T.Kernel(count, threads=CHUNK) as number:
        earlier = T.alloc_fragment((CHUNK,), T.int32)
        total = T.alloc_fragment((1,), T.int32)
        work = length(number, walked)
        T.clear(earlier)
        for chunk in T.serial(T.ceildiv(count, CHUNK)):
            for i in T.Parallel(CHUNK):
                other = chunk * CHUNK + i
                other_work = length(other, walked)
                if other < count and (other_work > work or (other_work == work and other < number)):
                    earlier[i] += tiles(other)
        T.reduce_sum(earlier, total, dim=0)

        first = total[0]
        taken = slots - first if number == count - 1 else tiles(number)
        queries = bounds[QUERIES, number], length(number, QUERIES)
        keys = bounds[KEYS, number], length(number, KEYS)
        for chunk in T.serial(T.ceildiv(taken, CHUNK)):
            for i in T.Parallel(CHUNK):
                if chunk * CHUNK + i < taken:
                    for field, value in enumerate((number, first, taken, *queries, *keys)):
                        plan[first + chunk * CHUNK + i, field] = value
