// Shared tiles with several slots that the body's own threads fill: those that alternate, and those
// that are copied ahead. Each has a counter of the slot to write, and one of the slot to read.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "lowering/threads.h"

namespace tlt {

/// Moves the addresses in `tile` by a number of slots.
void shift_slots(Block& block, const Buffer& tile, const Expr& slots);

class Slots {
 public:
  explicit Slots(Threads& threads);

  /// For the tile level: starts the counters, and has each write take the next slot.
  void count_writes(Block& block) const;
  /// A handoff of such a tile or an asynchronous copy to it, or nothing for any other statement.
  [[nodiscard]] std::optional<Block> lower(const Stmt& stmt) const;
  /// For the thread level: moves each address to the slot that is being read.
  void select(Block& block) const;

 private:
  struct Counters {
    Expr written;
    Expr read;  ///< The same, where the tile alternates.
  };

  [[nodiscard]] Stmt advance(const Expr& counter, const std::string& tile) const;

  Threads& threads_;
  std::map<std::string, Counters> counters_;
};

}  // namespace tlt
