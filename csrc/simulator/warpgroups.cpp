#include "simulator/warpgroups.h"

#include <algorithm>

#include "support/error.h"

namespace tlt::simulator {

constexpr int kWarps = 4;
constexpr int kRegisterFile = 65536;
constexpr int kMaxRegisters = 256;

Warpgroups::Warpgroups(Scheduler& scheduler, std::span<const Thread> threads, int lanes,
                       int occupancy)
    : scheduler_(scheduler),
      first_warp_(threads.front().warp),
      steps_(threads.size() / lanes / kWarps),
      executed_(threads.back().warp + 1 - first_warp_),
      launch_registers_(std::min(
          kMaxRegisters, kRegisterFile / occupancy / static_cast<int>(threads.size()) / 8 * 8)),
      registers_(executed_.size(), launch_registers_) {}

void Warpgroups::note(std::span<const Thread> lanes, uint64_t operands) {
  const Thread& leader = lanes.front();
  const int warp = leader.warp - first_warp_;
  require(warp / kWarps < std::ssize(steps_), "warp ", warp, " is not part of a whole warpgroup");
  std::vector<Step>& steps = steps_[warp / kWarps];
  const size_t position = executed_[warp]++;
  if (position == steps.size()) {
    steps.push_back({leader.instruction, leader.site, operands, leader.warp});
  }
  const Step& step = steps[position];
  require(step.site == leader.site, "divergent warpgroup: at this point warp ", step.warp,
          " executed ", step.instruction, " at ", step.site);
  require(step.operands == operands, "divergent warpgroup: warp ", step.warp,
          " gave this instruction other operands");
}

void Warpgroups::set_registers(int registers, bool grow) {
  require(registers >= 24 && registers <= kMaxRegisters && registers % 8 == 0,
          "a thread has 24 to 256 registers in steps of 8, not ", registers);
  int& held = registers_[scheduler_.current().warp - first_warp_];
  require(grow ? registers >= held : registers <= held, "the thread has ", held,
          " registers, so it cannot ", grow ? "grow" : "shrink", " to ", registers);
  while (registers - held > pool_) {
    waiting_.push_back(&scheduler_.current());
    scheduler_.wait_for(*this);
  }
  pool_ -= registers - held;
  held = registers;
  if (!grow) scheduler_.wake(waiting_);
}

void Warpgroups::finish() const {
  for (size_t warp = 0; warp < steps_.size() * kWarps; ++warp) {
    const std::vector<Step>& steps = steps_[warp / kWarps];
    if (executed_[warp] == steps.size()) continue;
    const Step& step = steps[executed_[warp]];
    fail("divergent warpgroup: warp ", warp, " left out the ", step.instruction, " at ", step.site,
         ", which warp ", step.warp, " executed");
  }
}

std::string Warpgroups::state() const {
  return cat("where the block's pool has too few registers: every thread started with ",
             launch_registers_, ", and the total cannot grow");
}

}  // namespace tlt::simulator
