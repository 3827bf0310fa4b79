// What each statement reads and writes. The dataflow graph, barriers, waits and the reuse of
// shared memory all derive from this.
#pragma once

#include "ir/program.h"
#include "ir/visit.h"

namespace tlt {

/// Buffers by name. A partial or conditional write also counts as a write. So does an atomic
/// add, which is not counted as a read, so a buffer that is only written may keep old values.
struct Effects {
  Names reads;
  Names writes;

  [[nodiscard]] bool touches(const std::string& buffer) const {
    return reads.contains(buffer) || writes.contains(buffer);
  }
  /// Whether the order of the two matters.
  [[nodiscard]] bool conflicts_with(const Effects& other) const;
  void include(Effects other);
};

/// `effects_of` includes the statements inside a loop or a branch, and `own_effects` does not.
Effects effects_of(const Stmt& stmt);
Effects effects_of(const Block& block);
Effects own_effects(const Stmt& stmt);

/// A caller may pass overlapping tensors under several names. This counts a write to one of them
/// as a write to all, which every question about a tensor's order of accesses needs.
Effects with_aliases(Effects effects, const Kernel& kernel);
/// The buffers whose contents may change while the kernel runs.
Names changing_buffers(const Kernel& kernel);

/// Whether a value is the same whenever and in whichever thread it is computed, given its
/// variables: it loads only from tensors that never change.
bool is_stable(const Expr& value, const Kernel& kernel);

}  // namespace tlt
