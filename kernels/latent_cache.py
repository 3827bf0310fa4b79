"""The cache of multi-head latent attention, and the program that appends to it.

A slot's row has a latent part, which is both a key and a value, and a rotary part, which is only a
key. In an 8-bit cache each SCALED_COLUMNS of the latent part have a scale. Each part comes as a
view of its own.
"""

from typing import Any

from scores import dtype, value_size
from sequences import cache_items, page_size

import tilelang_torch.language as T
from tilelang_torch.language.aborts import abort_unless

SCALED_COLUMNS = 128
MOST_SCALES = 4  # Of a row.

cache_dtype, rotary_size = T.const("cache_dtype", "type"), T.const("rotary_size")
scale_count, new_rows = T.dynamic("scale_count, new_rows")

Latents = T.StridedTensor((cache_items, 1, page_size, value_size), dtype=cache_dtype)
Rotaries = T.StridedTensor((cache_items, 1, page_size, rotary_size), dtype=dtype)
Scales = T.Optional[T.StridedTensor((cache_items, 1, page_size, scale_count), dtype=T.float32)]


def place_of(slot: Any) -> tuple[Any, Any, Any]:
    """A row's indices. Those of a negative slot lie outside the cache."""
    return slot // page_size, 0, slot % page_size


def is_slot(slot: Any) -> Any:
    return (slot >= 0) & (slot // page_size < cache_items)


@T.prim_func
def append_latents(
    new_latents: T.StridedTensor((new_rows, value_size), dtype=dtype),
    new_rotaries: T.StridedTensor((new_rows, rotary_size), dtype=dtype),
    slots: T.StridedTensor((new_rows,), dtype=T.const("slot_dtype", "type")),
    latents: Latents,
    rotaries: Rotaries,
    scales: Scales,
) -> None:
    with T.Kernel(new_rows, threads=128) as row:
        abort_unless(
            slots[row] == -1 or is_slot(slots[row]),
            "slots names a slot that does not exist. Give a slot of the cache, or -1 for none.",
            "slots[{}] is {}, and there are {} pages of {}.",
            *(row, slots[row], cache_items, page_size),
        )
        place = place_of(T.int32(slots[row]) if is_slot(slots[row]) else -1)
        if T.is_given(scales):
            values = T.alloc_fragment((MOST_SCALES, SCALED_COLUMNS), T.float32)
            scale = T.alloc_fragment((MOST_SCALES,), T.float32)
            for i, j in T.Parallel(*values.shape):
                values[i, j] = new_latents[row, i * SCALED_COLUMNS + j]
            T.reduce_absmax(values, scale, dim=1)
            for i in T.Parallel(MOST_SCALES):
                scale[i] = T.max(scale[i] / T.max_value(T.float8_e4m3fn), 2.0**-126)
                scales[(*place, i)] = scale[i]
            for i, j in T.Parallel(*values.shape):
                latents[(*place, i * SCALED_COLUMNS + j)] = values[i, j] / scale[i]
        else:
            for j in T.Parallel(value_size):
                latents[(*place, j)] = new_latents[row, j]
        if rotary_size > 0:
            for j in T.Parallel(rotary_size):
                rotaries[(*place, j)] = new_rotaries[row, j]
