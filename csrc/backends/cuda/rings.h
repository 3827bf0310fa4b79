// Ring buffers, as transaction barriers.
//
// Each slot has two. "Full" completes when TMA has delivered the slot's bytes, and "free" when each
// consumer warp has released it. Every role counts its own turns: turn n uses slot n % depth, and
// the parity of n / depth tells that turn's phase from the one before.
//
// A multicast slot is free when the warps of every block in the cluster have released it.
#pragma once

#include <map>
#include <string>

#include "lowering/threads.h"

namespace tlt {

class Rings {
 public:
  /// Declares the barriers, after the planned shared memory, and the counters.
  explicit Rings(Threads& threads);

  /// For all threads, before the roles part.
  [[nodiscard]] Block set_up() const;

  /// The producer's side.
  Block fill(const Copy& copy);
  /// Its last step. Other blocks arrive at this one's barriers, so it must outlive their releases.
  Block drain();
  /// The consumers' side.
  [[nodiscard]] Block hand_off(const Handoff& handoff) const;
  /// Points the consumers' lowered accesses at the slot that they acquired last.
  void select_slots(Block& consumers) const;

 private:
  /// How a warp knows that all of its lanes are done with a slot.
  enum class Leaving : uint8_t {
    AfterWgmma,     ///< They have waited for a gemm together, so the first lane speaks for all.
    AfterSyncWarp,  ///< They read the slot themselves, so they meet first.
    LaneByLane,     ///< The gemms may not run at all, so each lane releases for itself.
  };

  struct Ring {
    const Buffer* tile;
    int64_t first_barrier;
    std::string turns;  ///< Fills for the producer, and acquires for a consumer.
    std::string releases;
    Leaving leaving;
  };

  [[nodiscard]] Expr full(const Ring& ring, const Expr& turn) const;
  [[nodiscard]] Expr free(const Ring& ring, const Expr& turn) const;
  [[nodiscard]] Stmt await_free(const Ring& ring) const;
  /// The blocks that fill and release it together.
  [[nodiscard]] int sharers(const Ring& ring) const;

  Threads& threads_;
  std::map<std::string, Ring> rings_;
  std::string barriers_;
};

}  // namespace tlt
