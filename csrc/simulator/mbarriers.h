// A block's transaction barriers. A phase ends when all its arrivals are in and the bytes of its
// TMA loads equal those expected. The loads' data lands later still, when a wait first passes.
//
// A parity tells only two phases apart, so the phase that an operation means must not depend on
// timing. Whoever arrives in a phase, or waits for its end, must know that the one before has
// ended.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "simulator/ordering.h"
#include "simulator/scheduler.h"
#include "simulator/shared_memory.h"

namespace tlt::simulator {

/// Every operation acts for the scheduler's current thread.
class Mbarriers {
 public:
  Mbarriers(Scheduler& scheduler, Ordering& ordering, SharedMemory& shared)
      : scheduler_(scheduler), ordering_(ordering), shared_(shared) {}

  void init(uint32_t address, int arrivals);
  void arrive(uint32_t address, int expected_bytes, bool from_another_block = false);
  void wait(uint32_t address, int parity);

  /// Adds a TMA load to the current phase. Returns the stamp that a wait for the phase will teach.
  Stamp add_load(uint32_t address, int bytes, std::function<void()> land);

  /// Arrives on behalf of the thread's cp.async copies.
  void arrive_with_copies(uint32_t address, Stamp copies, std::function<void()> land);
  /// Lets wgmma and TMA see the copies that the thread has waited for here.
  void fence_copies();

  /// Throws if nobody waited for some load, or for some other block's arrival.
  void finish() const;

 private:
  struct Load {
    Site site;
    std::function<void()> land;
  };
  struct Barrier final : Obstacle {
    uint32_t address = 0;
    Agent agent = 0;
    int arrivals = 0;
    uint32_t ended = 0;  // Phases so far, which is also the number of the current one.

    // The current phase.
    int arrived = 0;
    int64_t expected_bytes = 0;
    int64_t loaded_bytes = 0;
    Clock released;
    std::optional<Clock> copies;  // What a fence after the wait adds.
    std::vector<Load> loads;
    std::optional<Site> visit;  // An arrival from another block.
    std::vector<Thread*> waiting;

    // The phase before.
    SharedClock past;
    SharedClock past_copies;
    std::vector<Load> landing;
    std::optional<Site> unseen_visit;

    [[nodiscard]] std::string state() const override;
  };

  Barrier& use(uint32_t address, Access::Kind kind);
  void require_phase_is_certain(const Barrier& barrier, uint32_t phase) const;
  void end_phase_if_complete(Barrier& barrier);

  Scheduler& scheduler_;
  Ordering& ordering_;
  SharedMemory& shared_;
  std::map<uint32_t, Barrier> barriers_;
  std::multimap<int, SharedClock> unfenced_;  // By thread.
};

}  // namespace tlt::simulator
