"""The running softmax of attention's forward programs."""

from typing import Any

from scores import SMALL_SHIFT, Rules, block_m, block_n, fuses_shift, in_base_two, late_scale

import tilelang_torch.language as T


def gain_of(row_sum: Any, kept_gain: Any) -> Any:
    """A row that sees no key gives zeros."""
    return T.if_then_else(row_sum == 0, 0.0, kept_gain / row_sum)


def is_fused(shift: Any, rules: Rules) -> Any:
    """Whether a shift goes after the gain."""
    return T.if_then_else(fuses_shift, T.abs(in_base_two(shift, rules)) < SMALL_SHIFT, False)


@T.macro
def start_rows(row_sum: Any, row_max: Any, limit: Any, fused: Any) -> None:
    """As before any key."""
    T.clear(row_sum)
    T.clear(fused)
    T.fill(row_max, T.min_value(T.float32))
    T.fill(limit, -T.infinity(T.float32))


@T.macro
def exponentiate(
    scores: Any, row_max: Any, limit: Any, fused: Any, factor: Any, slack: Any, rules: Rules
) -> None:
    """Turns scores into weights. What was summed under the earlier shift needs `factor`.

    A row's shift follows its largest score only when that passes it by `slack`, so most steps
    change nothing. Under `fuses_shift`, a row whose shift is too large to fuse has no such limit,
    and subtracts it on that same rare path.
    """
    tile_max = T.alloc_fragment((block_m,), T.float32)
    unfused = T.alloc_fragment((block_m,), T.float32)
    T.fill(factor, 1.0)
    T.clear(unfused)
    T.reduce_max(scores, tile_max, dim=1)
    for i in T.Parallel(block_m):
        if tile_max[i] > limit[i]:
            shift = T.max(tile_max[i], row_max[i])
            factor[i] = T.exp2(in_base_two(row_max[i] - shift, rules))
            row_max[i] = shift
            fused[i] = in_base_two(shift, rules) if is_fused(shift, rules) else 0.0
            unfused[i] = 0.0 if is_fused(shift, rules) else shift
    if fuses_shift:
        for i, j in T.Parallel(block_m, block_n):
            if tile_max[i] > limit[i]:
                scores[i, j] -= unfused[i]
    for i in T.Parallel(block_m):
        if tile_max[i] > limit[i]:
            has_limit = not fuses_shift or is_fused(row_max[i], rules)
            limit[i] = row_max[i] + slack if has_limit else -T.infinity(T.float32)

    for i, j in T.Parallel(block_m, block_n):
        if fuses_shift:
            scores[i, j] = T.exp2(in_base_two(scores[i, j], rules) - fused[i])
        else:
            scores[i, j] = T.exp2(in_base_two(scores[i, j] - row_max[i], rules))


@T.macro
def add_sinks(row_max: Any, row_sum: Any, factor: Any, sink_of: Any, rules: Rules) -> None:
    """A sink is one more score, with no value. What was summed before it needs `factor`."""
    for i in T.Parallel(*row_max.shape):
        sink = T.float32(sink_of(i))
        score = sink / rules.scale if late_scale else sink
        shift = T.max(row_max[i], score)
        factor[i] = T.exp2(in_base_two(row_max[i] - shift, rules))
        row_sum[i] = row_sum[i] * factor[i] + T.exp2(in_base_two(score - shift, rules))
        row_max[i] = shift
