// What the four warps of a warpgroup owe each other, and the registers that they trade.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "simulator/scheduler.h"

namespace tlt::simulator {

class Warpgroups final : Obstacle {
 public:
  /// `occupancy` blocks divide a processor's registers.
  Warpgroups(Scheduler& scheduler, std::span<const Thread> threads, int lanes, int occupancy);

  /// Notes that a warp executes a warpgroup's instruction. Throws unless its three partners execute
  /// the same ones in the same order, with the same `operands`. It does not wait for them.
  void note(std::span<const Thread> lanes, uint64_t operands);

  /// setmaxnreg for the current thread's warp, which waits while the pool cannot pay.
  void set_registers(int registers, bool grow);

  /// Throws if a warp left out some of its warpgroup's instructions.
  void finish() const;

 private:
  struct Step {
    const char* instruction;
    Site site;
    uint64_t operands;
    int warp;  // The first to get there.
  };

  [[nodiscard]] std::string state() const override;

  Scheduler& scheduler_;
  int first_warp_;
  std::vector<std::vector<Step>> steps_;  // By warpgroup.
  std::vector<size_t> executed_;          // By warp.
  int launch_registers_;                  // Register counts are for one lane.
  std::vector<int> registers_;            // By warp.
  int pool_ = 0;
  std::vector<Thread*> waiting_;
};

}  // namespace tlt::simulator
