// Threads, collectives, arithmetic and the reports of their faults.
#include <algorithm>
#include <cmath>
#include <thread>

#include "check.h"
#include "simulated_kernel.h"
#include "simulator/elements.h"

namespace tlt::test {

TEST(lanes_exchange_values_and_votes) {
  for (const auto& [target, lanes] : {std::pair{"gfx942", 64}, std::pair{"sm_90a", 32}}) {
    SimulatedKernel kernel(target, 128, 0, R"(
      KERNEL(128) tilelang_kernel(i32* out, i32 lanes) {
        const i32 thread = warp_index() * lanes + lane_index();
        const i32 value = shuffle_xor(thread, 17) + 1000 * warp_any(thread == 70);
        write_global(out + block_index() * 128 + thread, value, true);
      })");
    std::vector<int> out(256);
    kernel.pointer(out, DType::Int32, true);
    kernel.run(lanes, 2);
    for (int i = 0; i < 256; ++i) {
      CHECK_EQUAL(out[i], (i % 128 ^ 17) + (i % 128 / lanes == 70 / lanes ? 1000 : 0));
    }
  }
}

TEST(host_threads_simulate_at_the_same_time) {
  SimulatedKernel kernel("sm_90a", 64, 0, R"(
    KERNEL(64) tilelang_kernel(f32* total, i32) {
      sync_block();
      atomic_add_global(total, static_cast<f32>(block_count()), lane_index() < 5);
    })");
  std::vector<float> total(1);
  kernel.pointer(total, DType::Float32, true);
  kernel.run(0, 0);  // Compiles, and launches nothing.
  {
    const auto work = [kernel]() mutable { kernel.run(0, 200); };
    const std::jthread first(work);
    const std::jthread second(work);
  }
  CHECK_EQUAL(total[0], 2.F * 200 * 10 * 200);
}

TEST(threads_that_part_ways_are_reported) {
  SimulatedKernel kernel("sm_90a", 256, 0, R"(
    KERNEL(256) tilelang_kernel(i32 variant) {
      if (variant == 1 && lane_index() == 3) sync_warp();
      if (variant == 2 && lane_index() == 3) return;
      shuffle_xor(1, variant == 3 ? 32 : 1);
      if (variant == 4 && warp_index() == 7) return;
      sync_block();
      if (warp_index() < 4) sync_threads<128>(variant == 5 ? 16 : 1);
      if (variant != 6 || warp_index() != 2) wgmma_fence();
      if (variant != 7 || warp_index() != 2) wgmma_commit();
      shuffle_xor(1, 8 / (variant - 8) & 1);
      if (variant == 9) sync_threads<256>(1);
    })");
  CHECK_THROWS(kernel.run(1), "divergent warp: thread 3 is in sync_warp");
  CHECK_THROWS(kernel.run(2), "thread 3: exited");
  CHECK_THROWS(kernel.run(2), "only 31 of a divergent warp's 32 lanes");
  CHECK_THROWS(kernel.run(3), "the warp has no lane 32");
  CHECK_THROWS(kernel.run(4), "deadlock:\n  threads 0-223: in sync_block");
  CHECK_THROWS(kernel.run(4), "only 224 of 256 threads reached\n  threads 224-255: exited");
  CHECK_THROWS(kernel.run(5), "there is no barrier 16");
  CHECK_THROWS(kernel.run(6), "divergent warpgroup");
  CHECK_THROWS(kernel.run(7), "warp 2 left out the wgmma_commit");
  CHECK_THROWS(kernel.run(8), "the integer divisor is zero");
  CHECK_THROWS(kernel.run(9), "while others wait in one among");
  kernel.run(0);  // A fault leaves nothing behind.
}

TEST(a_warp_that_only_arrives_gives_its_past_and_learns_none) {
  SimulatedKernel kernel("sm_90a", 64, 16, R"(
    KERNEL(64) tilelang_kernel(i32 variant) {
      const Shared<f32> cell{0};
      f32 value = 1;
      const i32 writer = variant == 1 ? 1 : 0;
      if (warp_index() == writer && lane_index() == 0) store_shared<1>(cell, &value);
      if (warp_index() == 0) arrive_threads<64>(2);
      if (warp_index() == 0 && variant == 2) arrive_threads<64>(2);
      if (warp_index() == 1 && variant != 3) sync_threads<64>(2);
      if (warp_index() != writer && variant != 3) load_shared<1>(&value, cell);
    })");
  kernel.run(0);
  CHECK_THROWS(kernel.run(1), "shared");
  CHECK_THROWS(kernel.run(2), "comes to this barrier again");
  CHECK_THROWS(kernel.run(3), "the block ends at a barrier which only 32 of 64");
}

TEST(registers_come_from_the_pool) {
  SimulatedKernel kernel("sm_90a", 384, 0, R"(
    KERNEL(384) tilelang_kernel(i32 variant) {
      if (warp_index() < 8) return variant == 2 ? shrink_registers<240>() : grow_registers<240>();
      if (variant == 1) shrink_registers<40>(); else shrink_registers<24>();
    })");
  kernel.run(0);
  CHECK_THROWS(kernel.run(1), "pool has too few registers");
  CHECK_THROWS(kernel.run(2), "has 168 registers, so it cannot shrink to 240");
}

TEST(a_report_names_the_block_the_thread_and_the_line) {
  SimulatedKernel kernel("gfx942", 128, 64, R"(
    KERNEL(128) tilelang_kernel(i32 variant) {
      const f32 one = 1;
      if (block_index() != 2 || warp_index() != 1 || lane_index() != 5) return;
      if (variant == 0) store_shared<1>(Shared<f32>{64}, &one);
    #line 41 "author.py"
      store_shared<1>(Shared<f32>{2}, &one);
    })");
  kernel.plan.source.instructions = "// Replaced,\n// but counted.\n";
  const std::string source = kernel.plan.source.text();
  const auto line = 1 + std::ranges::count(source.substr(0, source.find("Shared<f32>{64}")), '\n');
  CHECK_THROWS(kernel.run(0, 3), cat("kernel, block 2: thread 69 (warp 1, lane 5), ",
                                     "store_shared at kernel.hip:", line, ": out of bounds"));
  CHECK_THROWS(kernel.run(0, 3), cat(line, " | if (variant == 0) store_shared<1>("));
  CHECK_THROWS(kernel.run(1, 3), "at author.py:41: misaligned");
  kernel.plan.shared_bytes = 65540;
  CHECK_THROWS(kernel.run(), "at most 65536 bytes of shared memory, not 65540");
}

TEST(arithmetic_treats_special_values_as_gpus_do) {
  SimulatedKernel kernel("gfx942", 1, 0, R"(
    KERNEL(1) tilelang_kernel(f32* out, i32) {
      f16 pair[2];
      convert_pair(pair, 2049, 2051);
      const f32 results[] = {minimum(NAN_F32, 1.F), minimum(2.F, NAN_F32), maximum(NAN_F32, 3.F),
                             maximum(4.F, NAN_F32), exp2_f32(-INFINITY_F32), exp2_f32(-127),
                             exp2_f32(-126), log2_f32(8), sqrt_f32(9), floor_f32(-0.5F),
                             absolute(-2.F), to_f32(to_bf16(257)), to_f32(pair[0]), to_f32(pair[1])};
      for (int i = 0; i < 14; ++i) write_global(out + i, results[i], true);
    })");
  std::vector<float> out(14);
  kernel.pointer(out, DType::Float32, true);
  kernel.run();
  CHECK_EQUAL(out, std::vector<float>{1, 2, 3, 4, 0, 0, 0x1p-126F, 3, 3, -1, 2, 256, 2048, 2052});
}

TEST(every_float16_widens_exactly_and_narrows_to_even) {
  const auto narrow = [](float x) { return simulator::narrow(simulator::Element::Float16, x); };
  const auto value_of = [](int bits) {
    const int exponent = bits >> 10;
    return std::ldexp(static_cast<float>(bits % 1024 + (exponent > 0 ? 1024 : 0)),
                      std::max(exponent, 1) - 25);
  };
  for (int bits = 0; bits < 0x7c00; ++bits) {
    const float middle = (value_of(bits) + value_of(bits + 1)) / 2;
    CHECK_EQUAL(simulator::widen_float16(bits | 0x8000), -value_of(bits));
    CHECK_EQUAL(narrow(-value_of(bits)), bits | 0x8000);
    CHECK_EQUAL(narrow(std::nextafter(middle, 0.F)), bits);
    CHECK_EQUAL(narrow(middle), bits + bits % 2);
    CHECK_EQUAL(narrow(std::nextafter(middle, INFINITY)), bits + 1);
  }
  CHECK_EQUAL(simulator::widen_float16(narrow(1e30F)), INFINITY);
  CHECK(std::isnan(simulator::widen_float16(narrow(NAN))));
}

}  // namespace tlt::test
