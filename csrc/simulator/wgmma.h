// One warp's part in its warpgroup's wgmma instructions: 16 of the 64 rows. Waiting for them says
// nothing about the other three warps.
//
// An instruction is checked when it is issued, and computed in the wgmma_wait that retires it. In
// between, its accumulator's values are kept here and the registers hold a signalling NaN. A read
// of them spreads that NaN, and a write shows when the instruction retires.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <list>
#include <span>
#include <vector>

#include "simulator/ordering.h"
#include "simulator/scheduler.h"
#include "simulator/shared_memory.h"

namespace tlt::simulator {

/// Whether `value` was computed from an accumulator in flight.
bool is_poisoned(float value);

class WgmmaQueue {
 public:
  static constexpr int kLanes = 32;

  WgmmaQueue(Ordering& ordering, SharedMemory& shared)
      : ordering_(ordering), shared_(shared), agent_(ordering.new_agent()) {}

  void fence();
  /// Each lane has brought its WgmmaOperands.
  void issue(std::span<const Thread> lanes);
  void commit() { ++committed_; }
  void wait(std::span<const Thread> lanes, int pending);

  /// Throws if an instruction is in flight.
  void require_idle() const;

 private:
  struct Accumulator {
    std::array<float*, kLanes> registers{};
    int n = 0;
    std::vector<float> values;  // 16 x n, column by column.
    int instructions = 0;       // In flight.
  };
  using Fragment = std::array<uint16_t, 8>;
  struct Instruction {
    WgmmaOperands operands{};
    Site site{};
    uint32_t group = 0;
    Accumulator* accumulator = nullptr;
    std::vector<uint32_t> a_chunks;
    std::vector<uint32_t> b_chunks;
    std::array<const void*, kLanes> a_registers{};
    std::array<Fragment, kLanes> a_at_issue{};
  };

  Accumulator& take_accumulator(std::span<const Thread> lanes);
  void give_back(Accumulator& accumulator, Site issued_at);
  void read_a(const Instruction& instruction, int depth, float* a) const;
  void read_chunks(Element element, const std::vector<uint32_t>& chunks, float* values) const;
  void retire(const Instruction& instruction);

  Ordering& ordering_;
  SharedMemory& shared_;
  Agent agent_;
  uint32_t committed_ = 0;
  std::deque<Instruction> in_flight_;
  std::list<Accumulator> accumulators_;
  bool ever_fenced_ = false;
  std::vector<const float*> retired_since_fence_;  // Lane 0's accumulators.
};

}  // namespace tlt::simulator
