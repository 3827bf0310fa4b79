"""Sorts the tokens' choices by expert, so that each expert has a run of rows.

It is a counting sort without atomics: within a run, the rows keep their tokens' order. A choice of
an expert that lives on another rank gets no row.
"""

from typing import Any

from runs import Offsets, groups

import tilelang_torch.language as T
from tilelang_torch.language.aborts import abort_unless

CHUNK = 256  # The choices of a block.
UNROLLED = 32

index_dtype, weight_dtype = T.const("index_dtype, weight_dtype", "type")
tokens, chosen, rows = T.dynamic("tokens, chosen, rows")
chunks = T.ceildiv(rows, CHUNK)

Index = T.StridedTensor((tokens, chosen), dtype=index_dtype)
ChoiceWeights = T.StridedTensor((tokens, chosen), dtype=weight_dtype)
Places = T.Tensor((tokens, chosen), T.int32)


def token_and_choice(number: Any) -> tuple[Any, Any]:
    return number // T.max(chosen, 1), number % T.max(chosen, 1)


@T.macro
def load_experts(index: Any, chunk: Any, experts: Any) -> None:
    """Those of other ranks count as `groups`, and so does what lies past the last choice."""
    for i in T.Parallel(CHUNK):
        expert = index[token_and_choice(chunk * CHUNK + i)]
        experts[i] = expert if 0 <= expert < groups and chunk * CHUNK + i < rows else groups


@T.macro
def count(counts: Any, chunk: Any, holds: Any) -> None:
    """For each i, the chunk's choices for which `holds(i, choice)`."""
    T.clear(counts)
    for step in T.serial(T.ceildiv(T.min(rows - chunk * CHUNK, CHUNK), UNROLLED)):
        for part in T.unroll(UNROLLED):
            for i in T.Parallel(CHUNK):
                counts[i] += 1 if holds(i, step * UNROLLED + part) else 0


@T.prim_func
def sort_choices(
    index: Index,
    weights: ChoiceWeights,
    offs: Offsets,
    sources: T.Tensor((rows,), T.int32),
    row_weights: T.Tensor((rows,), T.float32),
    places: Places,
    below: T.Workspace[T.Tensor((groups + 1, chunks), T.int32)],
    starts: T.Workspace[T.Tensor((groups, chunks), T.int32)],
) -> None:
    """`sources` gets each row's token, and `places` each choice's row, or -1."""
    # For each expert, a chunk's choices of lower ones.
    with T.Kernel(chunks, T.ceildiv(groups + 1, CHUNK), threads=CHUNK, name="count") as (chunk, y):
        experts = T.alloc_shared((CHUNK,), T.int32)
        counts = T.alloc_fragment((CHUNK,), T.int32)
        for i in T.Parallel(CHUNK):
            at = token_and_choice(chunk * CHUNK + i)
            abort_unless(
                index[at] >= 0,
                "index has a negative expert. Mark another rank's by the number of experts.",
                "index[{}, {}] is {}.",
                *(*at, index[at]),
            )
        load_experts(index, chunk, experts)
        count(counts, chunk, lambda i, other: experts[other] < y * CHUNK + i)
        for i in T.Parallel(CHUNK):
            below[y * CHUNK + i, chunk] = counts[i]

    # Where an expert's rows from each chunk start.
    with T.Kernel(groups, threads=CHUNK, name="scan") as expert:
        counts = T.alloc_fragment((CHUNK,), T.int32)
        sums = T.alloc_fragment((CHUNK,), T.int32)
        end = T.alloc_fragment((1,), T.int32)
        T.clear(counts)
        for step in T.serial(T.ceildiv(chunks, CHUNK)):
            for i in T.Parallel(CHUNK):
                counts[i] += below[expert, step * CHUNK + i]
        T.reduce_sum(counts, end, dim=0)
        for step in T.serial(T.ceildiv(chunks, CHUNK)):
            for i in T.Parallel(CHUNK):
                counts[i] = below[expert + 1, step * CHUNK + i] - below[expert, step * CHUNK + i]
            T.cumsum(counts, sums)
            for i in T.Parallel(CHUNK):
                starts[expert, step * CHUNK + i] = end[0] + sums[i] - counts[i]
            T.reduce_sum(counts, end, dim=0, clear=False)
        T.copy(end, offs[expert])

    with T.Kernel(chunks, threads=CHUNK, name="place") as chunk:
        experts = T.alloc_shared((CHUNK,), T.int32)
        earlier = T.alloc_fragment((CHUNK,), T.int32)
        load_experts(index, chunk, experts)
        count(earlier, chunk, lambda i, other: (other < i) & (experts[other] == experts[i]))
        for i in T.Parallel(CHUNK):
            token, choice = token_and_choice(chunk * CHUNK + i)
            row = starts[experts[i], chunk] + earlier[i] if experts[i] < groups else -1
            places[token, choice] = row
            sources[row] = token
            row_weights[row] = weights[token, choice]
