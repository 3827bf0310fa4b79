#include "simulator/barrier.h"

#include <algorithm>
#include <utility>

#include "support/error.h"

namespace tlt::simulator {

void Barrier::arrive(std::span<const Thread> warp, int threads, bool waits, Scheduler& scheduler,
                     Ordering& ordering) {
  require(arrived_ == 0 || threads_ == threads, "this barrier is among ", threads,
          " threads, while others wait in one among ", threads_);
  require(std::ranges::count(warps_, warp.front().warp) == 0,
          "the warp comes to this barrier again before it has opened");
  threads_ = threads;
  arrived_ += static_cast<int>(warp.size());
  warps_.push_back(warp.front().warp);
  ordering.release(warp.front().index, static_cast<int>(warp.size()), past_);
  if (waits) learners_.push_back(warp);
  if (arrived_ < threads) {
    if (!waits) return;
    waiting_.push_back(&scheduler.current());
    return scheduler.wait_for(*this);
  }
  const auto past = std::make_shared<const Clock>(std::exchange(past_, {}));
  for (const auto lanes : std::exchange(learners_, {}))
    ordering.replace(lanes.front().index, static_cast<int>(lanes.size()), past);
  arrived_ = 0;
  warps_.clear();
  scheduler.wake(waiting_);
}

void Barrier::finish() const { require(arrived_ == 0, "the block ends at a barrier ", state()); }

std::string Barrier::state() const {
  return cat("which only ", arrived_, " of ", threads_, " threads reached");
}

}  // namespace tlt::simulator
