"""Sorts the tokens' choices by expert, so that each expert has a run of rows.

It is a counting sort without atomics: within a run, the rows keep their tokens' order. A choice of
an expert that lives on another rank gets no row.
"""

from typing import Any

from runs import Offsets, groups

import tilelang_torch.language as T
from tilelang_torch.language.aborts import abort_unless

CHUNK = 256  # The choices of a block.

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
    """All those of other ranks count as `groups`."""
    for i in T.Parallel(CHUNK):
        expert = index[token_and_choice(chunk * CHUNK + i)]
        experts[i] = expert if 0 <= expert < groups else groups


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
        T.clear(counts)
        for other in T.serial(T.min(rows - chunk * CHUNK, CHUNK)):
            for i in T.Parallel(CHUNK):
                counts[i] += 1 if experts[other] < y * CHUNK + i else 0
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
        T.clear(earlier)
        for other in T.serial(T.min(rows - chunk * CHUNK, CHUNK)):
            for i in T.Parallel(CHUNK):
                earlier[i] += 1 if other < i and experts[other] == experts[i] else 0
        for i in T.Parallel(CHUNK):
            token, choice = token_and_choice(chunk * CHUNK + i)
            has_row = token < tokens and experts[i] < groups
            row = starts[experts[i], chunk] + earlier[i] if has_row else -1
            places[token, choice] = row
            sources[row] = token
            row_weights[row] = weights[token, choice]
