// Planning the tiles that attention's blocks visit under a mask. See kernels/routes.py.
#pragma once

#include "families/attention/calls.h"

namespace tlt::jit {

/// Stretches the dimensions of size 1, with a stride of zero.
TensorArgument broadcast(TensorArgument tensor, std::span<const int64_t> sizes);

/// Whether a `mask_mod` is worth computing once for all heads, and its bits take little memory.
bool suits_bits(const AttentionOperands& operands, const Target& target);

/// Blocks that own `owned` rows of the scores (columns, if `transposed`) and take `walked` of the
/// others a step.
struct Walk {
  int owned = 0;
  int walked = 0;
  bool transposed = false;
  bool is_ordered = false;  ///< Whether to list a BlockMask's longest routes too.
};

/// Both are absent without a mask.
struct Route {
  Operand stops;
  Operand order;
};

class Planner {
 public:
  /// Launches what all of a call's routes share. A tile's rows may be one query's heads.
  Planner(const AttentionOperands& operands, bool heads_as_rows, Executor& executor);

  [[nodiscard]] Route route(const Walk& walk) const;
  /// What a costly `mask_mod` keeps, if it pays to compute that once for all heads.
  [[nodiscard]] Operand bits(const Walk& walk) const;
  /// Of a BlockMask's blocks, for each item and head.
  [[nodiscard]] Operand kinds() const;

  /// Tells a call whether a tile of one of its `walks` can meet several of a BlockMask's blocks.
  void add_kinds(auto& call, std::initializer_list<Walk> walks) const {
    const bool looks_up =
        !std::ranges::all_of(walks, [&](const Walk& each) { return nests(each); });
    call.kinds = looks_up ? kinds() : Operand{};
    call.kind_rows = looks_up ? operands_.lists()->rows : 0;
    call.kind_columns = looks_up ? operands_.lists()->columns : 0;
  }

 private:
  [[nodiscard]] bool nests(const Walk& walk) const;
  [[nodiscard]] Operand dense_route(TensorArgument mask, const Walk& walk, int64_t stops) const;

  const AttentionOperands& operands_;
  bool heads_as_rows_;
  Executor& executor_;
  Operand kinds_;
};

}  // namespace tlt::jit
