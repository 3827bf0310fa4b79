// A barrier among some of a block's warps, or a cluster's.
#pragma once

#include "simulator/ordering.h"
#include "simulator/scheduler.h"

namespace tlt::simulator {

class Barrier final : public Obstacle {
 public:
  /// Counts a warp towards `threads`. If it `waits`, its last lane stays here and holds the others
  /// back, and they all learn the past of every warp that came.
  void arrive(std::span<const Thread> warp, int threads, bool waits, Scheduler& scheduler,
              Ordering& ordering);
  /// Throws if some warps came and the rest never did.
  void finish() const;
  [[nodiscard]] std::string state() const override;

 private:
  int threads_ = 0;
  int arrived_ = 0;
  Clock past_;
  std::vector<int> warps_;  ///< That have come since it last opened.
  std::vector<std::span<const Thread>> learners_;
  std::vector<Thread*> waiting_;
};

}  // namespace tlt::simulator
