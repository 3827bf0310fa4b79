// The cycle model, on loops whose price can be worked out by hand.
#include "analysis/compute_unit.h"

#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "check.h"
#include "target/target.h"

namespace tlt::machine_code {  // Other tests know `Load` and `Store` as parts of the IR.
namespace {

using enum Instruction::Kind;
using Loop = std::vector<Instruction>;

constexpr Instruction kMfma{Matrix, 16};
constexpr Instruction kWaitForAll{Wait, 0, 0, 0};

Loop mfma_and(size_t count, Instruction other) {
  Loop loop(count + 1, other);
  loop[0] = kMfma;
  return loop;
}

bool is_near(double actual, double expected) { return std::abs(actual / expected - 1) < 0.03; }

TEST(an_mfma_hides_three_instructions_of_a_lone_wave) {
  for (const Instruction other : {Instruction{Vector}, {Scalar}, {Wait}, {Nop, 4}}) {
    CHECK_EQUAL(price_loop(mfma_and(3, other), 4).matrix_share(), 1.0);
    CHECK_EQUAL(price_loop(mfma_and(5, other), 4).cycles, 24.0);
  }
  CHECK_EQUAL(price_loop(mfma_and(5, {Vector}), 4).idle_for(Stall::Vector), 8.0);
  CHECK_EQUAL(price_loop(mfma_and(5, {Scalar}), 4).idle_for(Stall::Scalar), 8.0);
}

TEST(a_second_wave_hides_waits_but_shares_the_ports) {
  CHECK(is_near(price_loop(mfma_and(7, {Wait}), 8).cycles, 32));
  CHECK(is_near(price_loop(mfma_and(7, {Scalar}), 8).cycles, 56));
  CHECK(is_near(price_loop(mfma_and(7, {Vector}), 8).cycles, 64));
}

TEST(an_mfma_hides_no_packed_instruction_and_only_part_of_an_exponential) {
  CHECK_EQUAL(price_loop(mfma_and(1, {Packed}), 4).cycles, 16.0 + 4);
  CHECK_EQUAL(price_loop(mfma_and(1, {Transcendental}), 4).cycles, 4.0 + 16);
}

TEST(a_wait_exposes_the_latency_of_only_the_loads_that_it_needs) {
  const Loop at_once{{Load, 1}, kWaitForAll, kMfma};
  const LoopPrice price = price_loop(at_once, 1);
  CHECK_EQUAL(price.cycles, 4.0 + 600 + 4 + 4);
  CHECK_EQUAL(price.idle_for(Stall::NoWave), 0.75 * price.cycles);
  CHECK(is_near(price.idle_for(Stall::MemoryWait), 600.0 / 4));
  CHECK_EQUAL(price_loop(at_once, 1, {.load_latency = 1200}).cycles, price.cycles + 600);

  Loop a_step_later(40, kMfma);
  a_step_later.insert(a_step_later.end(), {{Load, 1}, {.kind = Wait, .memory_left = 1}});
  CHECK_EQUAL(price_loop(a_step_later, 4).cycles, 40.0 * 16);
}

TEST(a_load_retires_after_an_earlier_atomic) {
  const Loop loop{{Atomic, 1}, {Load, 1}, {.kind = Wait, .memory_left = 0}};
  CHECK_EQUAL(price_loop(loop, 1).cycles, 16.0 + 1200 + 4);
}

TEST(reads_run_at_the_width_of_lds) {
  const Loop reads(64, {SharedRead, 4});
  const double bytes = 64 * 4 * 64 * 16;
  CHECK(is_near(price_loop(reads, 4).cycles, bytes / 128));
  CHECK(is_near(price_loop(reads, 4, unit_timings(target_named("gfx950"))).cycles, bytes / 256));
}

TEST(a_write_holds_its_wave_until_the_data_has_left) {
  CHECK_EQUAL(price_loop(mfma_and(1, {SharedWrite, 4}), 1).cycles, 4.0 + 4 + 16);
}

TEST(a_barrier_stops_only_its_own_block) {
  const Loop loop{{Matrix, 64}, {Nop, 60}, {Barrier}, {Nop, 48}};
  CHECK_EQUAL(price_loop(loop, 4).cycles, 128.0);
  // In one block, a SIMD's second wave starts 64 cycles late, and the first then waits for it.
  CHECK_EQUAL(price_loop(loop, 8).cycles, 192.0);
  CHECK(is_near(price_loop(loop, 4, {}, 2).cycles, 128));
}

TEST(the_wave_with_priority_gets_the_port) {
  // Without it, the older wave's vector work keeps the younger one's MFMAs from starting.
  const auto cycles = [](int level) {
    Loop loop{{Priority, level}};
    loop.insert(loop.end(), 16, kMfma);
    loop.push_back({Priority, 0});
    loop.insert(loop.end(), 48, {Vector});
    loop.push_back({Barrier});
    return price_loop(loop, 8).cycles;
  };
  CHECK(cycles(1) < cycles(0));
}

TEST(an_mfma_lasts_as_long_as_the_manuals_say) {
  const auto durations = [](const char* name) {
    const Target& target = target_named(name);
    return std::vector{target.instruction_for(DType::Float16, 16)->cycles,
                       target.instruction_for(DType::Float16, 32)->cycles,
                       target.instruction_for(DType::Float32, 16)->cycles};
  };
  CHECK_EQUAL(durations("gfx90a"), std::vector{32, 64, 32});
  CHECK_EQUAL(durations("gfx942"), std::vector{16, 32, 32});
  CHECK_EQUAL(durations("gfx950"), std::vector{16, 32, 32});
  CHECK_EQUAL(unit_timings(target_named("gfx942")).bank_cycles, UnitTimings{}.bank_cycles);
}

TEST(a_wmma_hides_no_vector_work) {
  const auto cycles = [](const char* target, int vectors) {
    Loop loop{{Instruction::Kind::Matrix, 32}};
    loop.insert(loop.end(), vectors, {Instruction::Kind::Vector});
    return price_loop(loop, 8, unit_timings(target_named(target))).cycles;
  };
  CHECK(std::abs(cycles("gfx942", 6) - cycles("gfx942", 0)) < 1);
  CHECK(std::abs(cycles("gfx1100", 6) - 2 * (32 + 6)) < 4);
}

TEST(any_loop_has_a_price) {
  std::mt19937 random(1);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int i = 0; i < 500; ++i) {
    Loop loop(1 + below(40));
    for (Instruction& each : loop)
      each = {static_cast<Instruction::Kind>(below(16)), below(17), below(64), below(16)};
    const LoopPrice price = price_loop(loop, 1 + below(16), {}, 1 + below(2));
    CHECK(std::isfinite(price.cycles) && price.cycles > 0);
    CHECK(price.matrix_share() <= 1);
    CHECK(std::reduce(price.idle.begin(), price.idle.end()) <= price.cycles * 1.000001);
  }
  CHECK_EQUAL(price_loop({}, 4).cycles, 0.0);
  CHECK_THROWS(price_loop(Loop{kMfma}, 0), "1 to 32 waves");
  CHECK_THROWS(price_loop(Loop{kMfma}, 16, {}, 3), "not 3 blocks of 16");
}

}  // namespace
}  // namespace tlt::machine_code
