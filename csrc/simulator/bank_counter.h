// Counts a warp's shared-memory instructions and their bank conflicts. Lanes run one at a time, so
// their accesses are noted first, and put side by side when the warp next converges.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "simulator/scheduler.h"
#include "simulator/simulator.h"

namespace tlt::simulator {

class BankCounter {
 public:
  BankCounter(const Target& target, int threads, Statistics& statistics);

  void note(const Thread& thread, uint32_t address, int bytes, bool is_read) {
    noted_[thread.index].push_back({thread.site, address, static_cast<uint8_t>(bytes), is_read});
    any_noted_[thread.warp] = 1;
  }
  /// Adds what the warp's lanes have noted to the statistics.
  void tally(int warp);

 private:
  struct LaneAccess {
    Site site;
    uint32_t address;
    uint8_t bytes;
    bool is_read;
  };

  void count_instruction(const LaneAccess& kind);
  [[nodiscard]] int passes(const std::vector<int>& group);

  int lanes_;
  int banks_;
  std::array<std::array<LaneGroups, 5>, 2> groups_;  // By is_read, then by log2(bytes).
  Statistics& statistics_;
  std::vector<std::vector<LaneAccess>> noted_;  // By thread.
  std::vector<uint8_t> any_noted_;              // By warp.

  // Scratch, by lane and by bank.
  std::vector<size_t> counted_;
  std::vector<int64_t> addresses_;  // Negative for a lane that sits the instruction out.
  std::vector<std::vector<int64_t>> requests_;
};

}  // namespace tlt::simulator
