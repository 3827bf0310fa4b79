// The small programs that come before attention on a packed batch.
#pragma once

#include "families/attention/calls.h"

namespace tlt::jit {

/// A packed batch's offsets, made safe.
Operand bound_sequences(const AttentionOperands& operands, Executor& executor);

enum class Side : uint8_t { Queries, Keys };

/// The plan by which blocks find their `tile_rows` rows of a packed batch. Their tiles also cover
/// `overhang` rows after each sequence.
Operand plan_tiles(const AttentionOperands& operands, const Operand& bounds, Side side,
                   int64_t tile_rows, int64_t overhang, Executor& executor);

}  // namespace tlt::jit
