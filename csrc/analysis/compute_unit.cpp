#include "analysis/compute_unit.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "support/arithmetic.h"
#include "support/error.h"
#include "target/target.h"

namespace tlt {
namespace {

using Cycle = int64_t;

constexpr int kSimds = 4;
constexpr int kMostWaves = 8 * kSimds;
constexpr Cycle kNever = std::numeric_limits<Cycle>::max();
constexpr int kMostSharedInFlight = 15;  // Of one wave: lgkmcnt has four bits.
constexpr int kStepsToSettle = 2;
constexpr int kStepsMeasured = 4;

/// Accesses that retire in the order in which they were issued.
class Retirements {
 public:
  void add(Cycle done) {
    const Cycle after = std::max(done, cycles_[count_ % kKept]);
    cycles_[++count_ % kKept] = after;
  }

  /// When no more than `left` of them remain.
  [[nodiscard]] Cycle down_to(int left) const {
    return cycles_[(count_ - std::clamp<int>(left, 0, kKept - 1)) % kKept];
  }

 private:
  static constexpr unsigned kKept = 64;  // vmcnt has six bits.
  std::array<Cycle, kKept> cycles_{};
  unsigned count_ = 0;
};

/// Gives `cycles` of a resource to one who arrives at `arrival`, and returns when they end.
Cycle reserve(Cycle& free_at, Cycle arrival, Cycle cycles) {
  return free_at = std::max(free_at, arrival) + cycles;
}

class ComputeUnit {
 public:
  ComputeUnit(std::span<const Instruction> loop, int waves, int blocks, const UnitTimings& timings)
      : loop_(loop),
        timings_(timings),
        turn_(timings.turn),
        block_waves_(waves),
        waves_(size_t{1} * waves * blocks) {
    for (int i = 0; i < std::ssize(waves_); ++i) {
      waves_[i].number = i;
      by_rank_.push_back(&waves_[i]);
    }
  }

  LoopPrice price() {
    // A barrier keeps a lone block's waves in step, so the first one stands for all. Otherwise the
    // older waves run ahead, and only the progress of all tells the pace.
    const bool is_in_step =
        block_waves_ == std::ssize(waves_) &&
        std::ranges::count(loop_, Instruction::Kind::Barrier, &Instruction::kind) > 0;
    const int64_t& progress = is_in_step ? waves_[0].issued : issued_;
    const int64_t step = std::ssize(loop_) * (is_in_step ? 1 : std::ssize(waves_));

    while (progress < kStepsToSettle * step) take_turn();
    const Cycle start = now_;
    const int64_t settled = progress;
    while (progress < settled + kStepsMeasured * step) {
      blame_idle_pipes();
      take_turn();
    }

    const double steps = static_cast<double>(progress - settled) / static_cast<double>(step);
    LoopPrice result;
    for (const Instruction& each : loop_) {
      if (each.kind == Instruction::Kind::Matrix) result.matrix_cycles += each.size;
    }
    result.matrix_cycles *= static_cast<double>(waves_.size()) / kSimds;
    // Waves that are out of step may have run a little less than their share of the MFMAs.
    result.cycles = std::max(static_cast<double>(now_ - start) / steps, result.matrix_cycles);
    for (size_t i = 0; i < kStalls; ++i)
      result.idle[i] = static_cast<double>(idle_[i]) / kSimds / steps;
    return result;
  }

 private:
  struct Wave {
    Cycle wakes = 0;
    int64_t issued = 0;
    size_t position = 0;
    int number = 0;  ///< Older waves have lower ones. The SIMDs take the waves in turn.
    int priority = 0;
    Stall busy_with = Stall::Scalar;
    Retirements shared;
    Retirements memory;
  };

  /// When each part is next free.
  struct Simd {
    Cycle matrix_pipe = 0;
    Cycle vector_port = 0;
    Cycle scalar_port = 0;
    Cycle shared_port = 0;
    Cycle memory_port = 0;
  };

  /// Two SIMDs reach LDS through one bus each way.
  struct Bus {
    Cycle outward = 0;
    Cycle back = 0;
    Retirements queue;
  };

  /// Moves on to the next turn in which a wave is awake, and lets each such wave try to issue.
  void take_turn() {
    now_ = next_;
    Cycle earliest = kNever;
    for (Wave* wave : by_rank_) {
      if (wave->wakes <= now_ && try_to_issue(*wave)) {
        ++issued_;
        ++wave->issued;
        if (++wave->position == loop_.size()) wave->position = 0;
      }
      earliest = std::min(earliest, wave->wakes);
    }
    next_ = std::max(now_ + turn_, (earliest + turn_ - 1) / turn_ * turn_);
    if (ranks_changed_) {
      std::ranges::sort(by_rank_, {},
                        [](const Wave* wave) { return std::pair(-wave->priority, wave->number); });
      ranks_changed_ = false;
    }
  }

  /// Puts the wave to sleep if `cycle` is yet to come.
  bool must_wait(Wave& wave, Stall cause, Cycle cycle) const {
    wave.busy_with = cause;
    wave.wakes = std::max(cycle, now_ + turn_);
    return cycle > now_;
  }

  /// Takes a port for this turn, unless it is in use or `also` is yet to come.
  bool take_port(Wave& wave, Stall cause, Cycle& port, Cycle also = 0) const {
    if (must_wait(wave, cause, std::max(port, also))) return false;
    port = now_ + turn_;
    return true;
  }

  bool try_to_issue(Wave& wave) {
    const Instruction& instruction = loop_[wave.position];
    Simd& simd = simds_[wave.number % kSimds];
    switch (instruction.kind) {
      case Instruction::Kind::Matrix:
        if (!take_port(wave, Stall::Vector, simd.vector_port, simd.matrix_pipe)) return false;
        simd.matrix_pipe = now_ + instruction.size;
        if (!timings_.matrix_overlaps) simd.vector_port = simd.matrix_pipe;
        return true;
      case Instruction::Kind::Vector:
        return take_port(wave, Stall::Vector, simd.vector_port);
      case Instruction::Kind::Packed:
        return take_port(wave, Stall::Vector, simd.vector_port, simd.matrix_pipe);
      case Instruction::Kind::Transcendental:
        if (!take_port(wave, Stall::Vector, simd.vector_port)) return false;
        wave.wakes = simd.vector_port = now_ + timings_.transcendental;
        return true;
      case Instruction::Kind::SharedRead:
      case Instruction::Kind::SharedWrite:
      case Instruction::Kind::Permute:
        return try_shared_access(wave, simd, instruction);
      case Instruction::Kind::Load:
      case Instruction::Kind::Store:
      case Instruction::Kind::Atomic:
        return try_memory_access(wave, simd, instruction);
      case Instruction::Kind::Scalar:
        return take_port(wave, Stall::Scalar, simd.scalar_port);
      case Instruction::Kind::Wait:
        if (must_wait(wave, Stall::MemoryWait, wave.memory.down_to(instruction.memory_left)) ||
            must_wait(wave, Stall::SharedWait, wave.shared.down_to(instruction.shared_left)))
          return false;
        wave.busy_with = Stall::Scalar;
        return true;
      case Instruction::Kind::Nop:
        must_wait(wave, Stall::Scalar, now_ + instruction.size);
        return true;
      case Instruction::Kind::Jump:
        must_wait(wave, Stall::Scalar, now_ + timings_.jump);
        return true;
      case Instruction::Kind::Priority:
        must_wait(wave, Stall::Scalar, now_);
        wave.priority = std::clamp(instruction.size, 0, 3);
        ranks_changed_ = true;
        return true;
      case Instruction::Kind::Barrier:
        arrive(wave);
        return true;
    }
    return true;
  }

  /// The addresses and any data go out on the bus, the banks serve them, and any answer comes back.
  bool try_shared_access(Wave& wave, Simd& simd, const Instruction& access) {
    Bus& bus = buses_[wave.number % kSimds / 2];
    const Cycle has_room = std::max(bus.queue.down_to(timings_.shared_queue - 1),
                                    wave.shared.down_to(kMostSharedInFlight - 1));
    if (!take_port(wave, Stall::SharedIssue, simd.shared_port, has_room)) return false;

    const auto in_banks = static_cast<Cycle>(std::ceil(timings_.bank_cycles * access.size));
    const Cycle on_bus = 2 * in_banks;
    const Cycle sent = reserve(bus.outward, now_,
                               turn_ + (access.kind == Instruction::Kind::SharedRead ? 0 : on_bus));
    Cycle done = reserve(banks_, sent - turn_, in_banks);
    if (access.kind == Instruction::Kind::SharedWrite) {
      wave.wakes = sent;  // Its registers are being read until then.
    } else {
      done = reserve(bus.back, done, on_bus);
    }
    bus.queue.add(done);
    wave.shared.add(done + timings_.shared_latency);
    return true;
  }

  /// The unit's one address path takes a turn for a narrow load, and otherwise four.
  bool try_memory_access(Wave& wave, Simd& simd, const Instruction& access) {
    const Cycle has_room = address_path_ - timings_.address_backlog;
    if (!take_port(wave, Stall::MemoryIssue, simd.memory_port, has_room)) return false;
    const bool is_load = access.kind == Instruction::Kind::Load;
    const Cycle sent = reserve(address_path_, now_, (is_load && access.size == 1 ? 1 : 4) * turn_);
    if (is_load || timings_.counts_stores)
      wave.memory.add(sent + (is_load ? timings_.load_latency : timings_.store_latency));
    return true;
  }

  void arrive(Wave& wave) {
    must_wait(wave, Stall::Barrier, kNever);
    const int block = wave.number / block_waves_;
    if (++arrived_[block] < block_waves_) return;
    arrived_[block] = 0;
    for (int i = 0; i < block_waves_; ++i)
      waves_[block * block_waves_ + i].wakes = now_ + std::max<Cycle>(timings_.barrier, turn_);
  }

  /// For the cycles until the next turn. Vector work is blamed first, since it has the MFMAs' port,
  /// and a barrier last, since it only waits for the other waves.
  void blame_idle_pipes() {
    for (size_t simd = 0; simd < kSimds; ++simd) {
      const Cycle idle = next_ - std::max(now_, simds_[simd].matrix_pipe);
      if (idle <= 0) continue;
      Stall cause = Stall::NoWave;
      for (size_t i = simd; i < waves_.size(); i += kSimds) {
        const Stall each = waves_[i].busy_with;
        if (cause >= Stall::Barrier || each == Stall::Vector) cause = each;
      }
      idle_[static_cast<size_t>(cause)] += idle;
    }
  }

  std::span<const Instruction> loop_;
  UnitTimings timings_;
  Cycle turn_;
  int block_waves_;
  std::vector<Wave> waves_;
  std::vector<Wave*> by_rank_;  ///< Who gets a port first: by priority, and then by age.
  bool ranks_changed_ = false;
  std::array<Simd, kSimds> simds_{};
  std::array<Bus, kSimds / 2> buses_{};
  Cycle banks_ = 0;
  Cycle address_path_ = 0;
  std::array<int, kMostWaves> arrived_{};  ///< At each block's barrier.
  Cycle now_ = 0;
  Cycle next_ = 0;
  int64_t issued_ = 0;
  std::array<Cycle, kStalls> idle_{};
};

}  // namespace

UnitTimings unit_timings(const Target& target) {
  const auto for_a_wave = [&](double lanes_a_cycle) {
    return static_cast<int>(kSimds * target.lanes / lanes_a_cycle);
  };
  return {.turn = for_a_wave(target.rates.instructions),
          .matrix_overlaps = target.matrix_overlaps,
          .counts_stores = target.counts_stores,
          .transcendental = for_a_wave(target.rates.exponentials),
          .bank_cycles = 4 * target.lanes / target.rates.shared_bytes};
}

int resident_blocks(const Target& target, int threads, int registers, int64_t shared_bytes) {
  constexpr int kGranule = 8;  // Of registers.
  const int64_t for_a_wave = round_up(std::max(registers, 1), kGranule) * target.lanes;
  const int64_t waves =
      std::min<int64_t>(target.registers / kSimds / for_a_wave * kSimds, kMostWaves);
  return static_cast<int>(
      std::min(waves / ceil_div(std::max(threads, 1), target.lanes),
               target.processor_shared_bytes / std::max<int64_t>(shared_bytes, 1)));
}

LoopPrice price_loop(std::span<const Instruction> loop, int waves, const UnitTimings& timings,
                     int blocks) {
  require(waves >= 1 && blocks >= 1 && waves <= kMostWaves / blocks, "a compute unit holds 1 to ",
          kMostWaves, " waves, not ", blocks, " blocks of ", waves);
  return loop.empty() ? LoopPrice{} : ComputeUnit(loop, waves, blocks, timings).price();
}

}  // namespace tlt
