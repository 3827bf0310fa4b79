"""From a tile's products and dP to its weights and dS, for each of the backward's kernels."""

from collections.abc import Callable
from typing import Any

from scores import (
    Rules,
    Tile,
    apply_masks,
    change_scores,
    corner_distance,
    dtype,
    fuses_shift,
    has_dropout,
    in_base_two,
    is_kept,
    score_arguments,
)
from sequences import batch, heads

import tilelang_torch.language as T

has_d_sums = T.const("has_d_sums", "bool")
# A caller's own function may have a slope of NaN at a hidden score, or beyond the tensors' ends.
guards_slopes = T.const("guards_slopes", "bool")
workspace_length = T.dynamic("workspace_length")  # The queries, and blank rows if they are packed.

# The backward's first kernel keeps four numbers for each query. From the first two, a weight is
#
#     exp2((score - SHIFT) * gain - LOG_SUM)
#
# The forward's shift is usually small, and is then added into LOG_SUM, which saves a subtraction
# for each score. A large one would round LOG_SUM's digits away, so it stays in SHIFT. ANY_SHIFT is
# zero if all of ROWS neighbouring queries have a SHIFT of zero, so that a tile can skip that step.
# DELTA is rowsum(dO * O).
SHIFT, LOG_SUM, DELTA, ANY_SHIFT, STATISTICS = range(5)

# The rows that one block of the element-wise kernels takes.
ROWS = 32
MOST_QUERIES = 128  # Of a tile whose ANY_SHIFT is read.

# Where one key has all of a row's weight, dP equals rowsum(dO * O), and dS is zero. Dropout's gain
# makes O round, which would leave a false dS. So a kept weight above this gets a dS of zero.
SOLE_WEIGHT = 1 - 2**-14

Statistics = T.StridedTensor((batch, heads, STATISTICS, workspace_length), dtype=T.float32)
Statistic = Callable[[int, Any], Any]


@T.macro
def any_shift(tile: Tile, statistic: Statistic) -> Any:
    """Whether any of a tile's queries may have a SHIFT."""
    queries, _ = tile.query_and_key(*tile.shape)
    flags = (statistic(ANY_SHIFT, T.min(row, queries - 1)) for row in range(0, MOST_QUERIES, ROWS))
    is_covered = queries <= MOST_QUERIES and (queries % ROWS == 0 or ROWS % queries == 0)
    return not (fuses_shift and is_covered) or sum(flags) != 0


@T.macro
def mask_and_shift(
    scores: Any, tile: Tile, is_masked: Any, has_shifts: Any, statistic: Statistic, rules: Rules
) -> None:
    apply_masks(scores, tile, is_masked, rules)
    if has_shifts:
        for i, j in T.Parallel(*tile.shape):
            query, _ = tile.query_and_key(i, j)
            scores[i, j] -= statistic(SHIFT, query)


def weight_of(score: Any, query: Any, statistic: Statistic, rules: Rules) -> Any:
    return T.exp2(in_base_two(score, rules) - statistic(LOG_SUM, query))


def dropout_gain(tile: Tile, i: Any, j: Any, key: Any, rules: Rules) -> Any:
    return T.if_then_else(is_kept(tile, i, j, key, rules), rules.kept_gain, 0.0)


@T.macro
def weigh(scores: Any, tile: Tile, is_masked: Any, statistic: Statistic, rules: Rules) -> None:
    """Turns products into the weights that met V."""
    has_shifts = any_shift(tile, statistic)
    key = rules.seed[0]
    change_scores(scores, tile, rules)
    mask_and_shift(scores, tile, is_masked, has_shifts, statistic, rules)
    for i, j in T.Parallel(*tile.shape):
        query, _ = tile.query_and_key(i, j)
        scores[i, j] = weight_of(scores[i, j], query, statistic, rules)
        if has_dropout:
            scores[i, j] *= dropout_gain(tile, i, j, key, rules)


@T.macro
def differentiate(
    scores: Any,
    slopes: Any,
    tile: Tile,
    is_masked: Any,
    statistic: Statistic,
    rules: Rules,
    is_for_mask: bool = False,
    is_summed: Any = False,
) -> None:
    """Does what `weigh` does, and turns `slopes` from dP into dS.

    A mask is added after the score options, so its gradient does not go through them. Where a row
    `is_summed`, its weights are left as they were before dropout.
    """
    # This comes first, so that its loads overlap the gemms that are still running.
    has_shifts = any_shift(tile, statistic)
    key = rules.seed[0]

    # The options' slope depends on the products, which the next step overwrites. So it goes onto
    # dP - DELTA here, and the weight later.
    is_chained = not is_for_mask and T.is_given(rules.change_score)
    if is_chained:
        corner = corner_distance(tile)
        changed = T.alloc_fragment(tile.shape, T.float32)
        for i, j in T.Parallel(*tile.shape):  # Apart, so that it overlaps the gemm for dP.
            changed[i, j] = rules.change_score(*score_arguments(scores, tile, corner, i, j, rules))
        for i, j in T.Parallel(*tile.shape):
            query, _ = tile.query_and_key(i, j)
            if has_dropout:
                slopes[i, j] *= dropout_gain(tile, i, j, key, rules)
            slope = T.derivative(rules.change_score)(
                *score_arguments(scores, tile, corner, i, j, rules)
            )
            slopes[i, j] = (slopes[i, j] - statistic(DELTA, query)) * slope
            scores[i, j] = changed[i, j]
    else:
        change_scores(scores, tile, rules)
    mask_and_shift(scores, tile, is_masked, has_shifts, statistic, rules)
    for i, j in T.Parallel(*tile.shape):
        query, _ = tile.query_and_key(i, j)
        scores[i, j] = weight_of(scores[i, j], query, statistic, rules)
        if has_dropout:
            gain = dropout_gain(tile, i, j, key, rules)
            excess = slopes[i, j] if is_chained else slopes[i, j] * gain - statistic(DELTA, query)
            is_sole = dtype != T.float32 and not has_d_sums and scores[i, j] > SOLE_WEIGHT
            slopes[i, j] = 0.0 if is_sole and gain != 0 and not is_summed else scores[i, j] * excess
            scores[i, j] *= 1.0 if is_summed else gain
        else:
            excess = slopes[i, j] if is_chained else slopes[i, j] - statistic(DELTA, query)
            slopes[i, j] = 0.0 if guards_slopes and scores[i, j] == 0 else scores[i, j] * excess
