// Ring buffers, synchronised by mbarriers.
//
// Each slot has two. "Full" completes when TMA has delivered the slot's bytes, and "free" when each
// consumer warp has released it. Each role counts its own slots, and waits on the parity of its lap
// of the ring.
//
// Tiles that are always acquired together and released together, as a product's operands are, share
// one ring of barriers. A multicast slot is free when every block of the cluster has released it.
// A gathered one is full only when the copies of each of the producer's threads have arrived too.
#pragma once

#include <deque>
#include <map>
#include <string>

#include "ir/visit.h"
#include "lowering/threads.h"

namespace tlt {

class Rings {
 public:
  /// Declares the barriers, after the planned shared memory, and the counters.
  explicit Rings(Threads& threads);

  /// Initialises the barriers. All threads run it, before the branch on the role.
  [[nodiscard]] Block set_up() const;

  /// Whether all threads of the producer's warpgroup must run its side, and not only the first.
  [[nodiscard]] bool has_gathers() const { return !gathered_.empty(); }
  /// The producer's side.
  Block fill(const Copy& copy);
  /// The producer's last wait: a block may not exit while others can still arrive at its barriers.
  Block drain();
  /// The consumers' side.
  [[nodiscard]] Block hand_off(const Handoff& handoff) const;
  /// Points the consumers' lowered accesses at the slot that they acquired last.
  void select_slots(Block& consumers) const;
  /// Before that: has a block's addresses in a tile end up one slot earlier.
  void step_back(Block& block, const std::string& tile) const;

 private:
  /// How a warp knows that all of its lanes are done with a slot.
  enum class Leaving : uint8_t {
    AfterWgmma,     ///< wgmma's wait has synchronised them, so one lane arrives for all.
    AfterSyncWarp,  ///< They read the slot themselves, so they need a `sync_warp` first.
    LaneByLane,     ///< The gemms may not run at all, so each lane releases for itself.
  };

  struct Ring {
    std::string leader;  ///< The tile that is acquired first. It acts for them all.
    int depth;
    Leaving leaving;
    int64_t first_barrier;
    int sharers = 1;         ///< The blocks that fill and release it together.
    int64_t slot_bytes = 0;  ///< Over all the tiles that TMA brings.
    int gathers = 0;         ///< The other tiles.
    std::string taken{};     ///< Counts the slots filled or acquired,
    std::string released{};  ///< and those released.
  };

  Ring& add_ring(const Buffer& leader, Leaving leaving);
  [[nodiscard]] Expr full(const Ring& ring, const Expr& slot) const;
  [[nodiscard]] Expr free(const Ring& ring, const Expr& slot) const;
  [[nodiscard]] Block in_first_thread(Block block) const;
  Block load_boxes(const Copy& copy, const Ring& ring);
  /// TMA clips only at the tensor's end, so the consumers zero the rows past a copy's `until`.
  [[nodiscard]] Block clear_past_end(const Buffer& tile, const Range& rows) const;
  /// Moves on to the next slot, and waits until it is full or free.
  [[nodiscard]] Block take_next(const Ring& ring, bool when_full) const;

  Threads& threads_;
  Names gathered_;
  std::deque<Ring> rings_;
  std::map<std::string, const Ring*> ring_of_;  ///< By tile.
  int64_t barrier_count_ = 0;
  std::string barriers_;
};

}  // namespace tlt
