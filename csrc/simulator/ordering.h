// Happens-before, by vector clocks. It makes a race visible in whatever order the fibers ran.
//
// An agent is anything that does things in order, and a stamp is a time on one agent's line:
//
//   agent                    its time counts            others learn of it through
//   a thread                 its releases and fences    a barrier, or its arrival at an mbarrier
//   a thread's fenced past   the same                   the same, up to its last fence_async
//   an mbarrier              phases, with their loads   mbarrier_wait
//   a warp's wgmmas          committed groups           wgmma_wait
//   a thread's TMA stores    committed groups           tma_wait_read
//
// Each thread has a clock: the latest stamp of every agent that it knows to be in its past. Say
// a wgmma reads a tile with the stamp (warp 0's wgmmas, 3). Lane 0 learns that stamp in wgmma_wait
// and releases it into the "free" mbarrier. The producer acquires it in mbarrier_wait, and only
// then may its TMA load overwrite the tile. Without any one of the three steps, the load is a race.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

namespace tlt::simulator {

using Agent = uint32_t;

/// Times start at 1, so every clock covers time 0.
struct Stamp {
  Agent agent = 0;
  uint32_t time = 0;
};

class Clock {
 public:
  [[nodiscard]] bool covers(Stamp stamp) const {
    return stamp.time <= (stamp.agent < times_.size() ? times_[stamp.agent] : 0);
  }
  void include(Stamp stamp);
  void include(const Clock& other);
  void intersect(const Clock& other);

 private:
  std::vector<uint32_t> times_;
};

/// Threads that synchronised together share one clock, which keeps a barrier's cost linear.
using SharedClock = std::shared_ptr<const Clock>;

/// What is known to be in the past of a thread, or of several. Valid until they next synchronise.
struct Past {
  const Clock* clock = nullptr;
  Stamp own;     ///< A thread knows its own history,
  Stamp fenced;  ///< and how much of that it has fenced.

  [[nodiscard]] bool covers(Stamp stamp) const {
    const auto within = [&](Stamp end) {
      return stamp.agent == end.agent && stamp.time <= end.time;
    };
    return clock->covers(stamp) || within(own) || within(fenced);
  }
};

/// The clocks of one block's threads.
class Ordering {
 public:
  explicit Ordering(int threads);

  Agent new_agent() { return agents_++; }

  [[nodiscard]] Stamp now(int thread) const { return threads_[thread].own; }
  /// The stamp that says a thread's access has also passed that thread's fence_async.
  static Stamp fenced(Stamp access) { return {access.agent + 1, access.time}; }

  [[nodiscard]] Past past(int thread) const {
    const State& state = threads_[thread];
    return {state.clock.get(), state.own, state.fenced};
  }
  /// What every one of these threads knows. Valid until the next call.
  [[nodiscard]] Past common_past(int first, int count);

  /// Adds the thread's past to `clock`.
  void release(int thread, Clock& clock);
  /// The same for each of these threads.
  void release(int first, int count, Clock& clock);
  /// Gives these threads a past that includes their own.
  void replace(int first, int count, const SharedClock& clock);
  /// Adds `clock` to the thread's past.
  void acquire(int thread, const SharedClock& clock);
  /// Adds `stamp` to the past of each of these threads.
  void learn(int first, int count, Stamp stamp);
  /// A barrier: gives each of these threads the past of them all.
  void synchronize(int first, int count);
  void fence_async(int thread);

 private:
  struct State {
    SharedClock clock;
    Stamp own;
    Stamp fenced;
  };
  struct Join {
    SharedClock before, added, after;
  };

  static void release_own(State& state, Clock& clock);

  std::vector<State> threads_;
  Agent agents_ = 0;
  // Lanes go through the same few waits one after another, and should end up sharing a clock.
  std::array<Join, 8> recent_joins_;
  size_t joins_ = 0;
  Clock common_;
};

}  // namespace tlt::simulator
