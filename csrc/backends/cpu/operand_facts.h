// What is learnt about a gemm's operand as it is packed, and kept until it is used.
#pragma once

#include <array>
#include <map>

#include "ir/program.h"

namespace tlt::cpu {

/// A copy whose `staging` names a local leaves the two `ends` in it, and here the `lowest_bit`.
inline constexpr int kLowestBitNote = 2;

struct OperandFacts {
  /// Past these, in each of its two dimensions, the operand has only the zeros of a clipped copy.
  std::array<Expr, 2> ends;
  /// Of bfloat16 pairs: see `LowestBit` in the prelude.
  Expr lowest_bit{};
};

/// The facts of the operands that one copy fills.
class PackedOperands {
 public:
  explicit PackedOperands(Kernel& kernel);

  /// Gives the locals their first values, which promise nothing.
  [[nodiscard]] const Block& start() const { return start_; }
  /// The statement, with its local if it packs an operand.
  [[nodiscard]] Stmt noted(Stmt stmt) const;
  [[nodiscard]] OperandFacts facts_of(const Region& operand) const;

 private:
  struct Packed {
    std::string local;
    OperandFacts facts;
  };

  Block start_;
  std::map<std::string, Packed> tiles_;
};

}  // namespace tlt::cpu
