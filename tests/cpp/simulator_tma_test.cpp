// Tensor maps, TMA copies and mbarriers.
#include <numeric>
#include <utility>

#include "check.h"
#include "simulated_kernel.h"

namespace tlt::test {
namespace {

/// Loads an 8-row box at (x, y), and copies shared memory out as it lies.
SimulatedKernel box_dumper(int row_bytes) {
  return {"sm_90a", 1, 1032, cat("constexpr int kBytes = ", 8 * row_bytes, R"(;
    KERNEL(1) tilelang_kernel(GRID_CONSTANT TensorMap in, u16* out, i32 x) {
      const Shared<u16> tile{0};
      const Shared<u64> full{1024};
      mbarrier_init(full, 1);
      fence_async();
      mbarrier_expect(full, kBytes);
      tma_load(tile, in, full, x, -1, 0, 0);
      mbarrier_wait(full, 0);
      for (int i = 0; i < kBytes / 2; ++i) write_global(out + i, read_shared(tile + i), true);
    })")};
}

}  // namespace

TEST(a_load_swizzles_and_fills_with_zeros) {
  for (const int swizzle : {0, 32, 64, 128}) {
    const int columns = swizzle == 0 ? 24 : swizzle / 2;
    SimulatedKernel kernel = box_dumper(2 * columns);
    std::vector<uint16_t> in(size_t{6} * 64);
    std::vector<uint16_t> out(size_t{8} * columns);
    std::iota(in.begin(), in.end(), 1);
    kernel.pointer(in, DType::UInt16, false, 64).sizes[1] = 61;
    kernel.as_map(8, columns, swizzle);
    kernel.pointer(out, DType::UInt16, true);
    CHECK_EQUAL(kernel.run(64 - columns).tensor_copies, 1);
    for (int i = 0; i < 8 * columns; ++i) {
      const int row = i / columns - 1;
      const int column = 64 - columns + i % columns;
      const int line = i / 64;  // Of 128 bytes. Its low bits move chunks of 8 elements.
      const int place = swizzle == 0 ? i : i ^ line % (swizzle / 16) * 8;
      CHECK_EQUAL(out[place], row >= 0 && row < 6 && column < 61 ? in[row * 64 + column] : 0);
    }
  }
}

TEST(a_tensor_map_obeys_the_drivers_limits) {
  SimulatedKernel kernel = box_dumper(32);
  std::vector<uint16_t> in(128, 1);
  std::vector<uint16_t> out(128, 1);
  kernel.pointer(in, DType::UInt16, false, 16);
  TensorMapPlan map = kernel.as_map(8, 16, 32);
  const TensorMapPlan legal = map;
  kernel.pointer(out, DType::UInt16, true);
  const auto run = [&] {
    kernel.plan.parameters[0].map = std::exchange(map, legal);
    kernel.run();
  };
  CHECK_THROWS((map.box[1] = 257, run()), "extents are 1 to 256, not 257");
  CHECK_THROWS((map.box[0] = 12, run()), "a multiple of 16 bytes, not 24");
  CHECK_THROWS((map.box[0] = 32, run()), "as wide as its swizzle, 32 bytes, not 64");
  CHECK_THROWS((map.swizzle_bytes = 16, run()), "32, 64 or 128 bytes wide, not 16");
  CHECK_THROWS((map.sizes[2] = constant_formula(int64_t{1} << 33), run()), "sizes are 1 to 2^32");
  for (const int64_t stride : {int64_t{40}, int64_t{-32}, int64_t{1} << 40}) {
    CHECK_THROWS((map.byte_strides[0] = constant_formula(stride), run()),
                 cat("2^40, not ", stride));
  }
  CHECK_THROWS((map.byte_strides[0] = constant_formula(64), run()), "out of bounds: a load");
  map.sizes[1] = constant_formula(0);
  run();
  CHECK_EQUAL(out, std::vector<uint16_t>(128, 0));
  CHECK_THROWS(kernel.run(4), "a box starts 8 bytes into a row");

  SimulatedKernel shifted = box_dumper(32);
  shifted.pointer(in, DType::UInt16, false, 16).data = &in[1];
  shifted.as_map(8, 16, 32);
  shifted.pointer(out, DType::UInt16, true);
  CHECK_THROWS(shifted.run(), "not a multiple of 16");
}

TEST(a_ring_needs_every_one_of_its_waits) {
  // A producer feeds rows through two stages. Each consumer warp reverses them, and adds them to
  // the output from its own panel.
  SimulatedKernel kernel("sm_90a", 96, 544, R"(
    KERNEL(96) tilelang_kernel(GRID_CONSTANT TensorMap in, GRID_CONSTANT TensorMap out, i32 without) {
      const i32 warp = warp_index(), lane = lane_index();
      const Shared<f32> ring{0}, panel = Shared<f32>{256} + warp * 32;
      const Shared<u64> full{512}, free{528};
      if (warp == 0 && lane == 0) {
        for (int i = 0; i < 2; ++i) mbarrier_init(full + i, 1), mbarrier_init(free + i, 2);
        if (without != 1) fence_async();
      }
      if (without != 2) sync_block();
      if (warp == 2) {
        for (int row = 0; row < 6 && lane == 0; ++row) {
          if (without != 3) mbarrier_wait(free + row % 2, row / 2 % 2 ^ 1);
          mbarrier_expect(full + row % 2, without == 11 ? 256 : without == 12 ? 64 : 128);
          tma_load(ring + row % 2 * 32, in, full + row % 2, 0, row, 0, 0);
        }
        return;
      }
      for (int row = 0; row < (without == 13 ? 5 : 6); ++row) {
        if (without != 4) mbarrier_wait(full + row % 2, row / 2 % 2);
        const f32 value = read_shared(ring + row % 2 * 32 + lane);
        if (without != 14) fence_async();
        if (without != 5) sync_warp();
        if (lane == 0) mbarrier_arrive(free + row % 2);
        if (lane == 0 && without != 6) tma_wait_read<0>();
        if (without != 7) sync_warp();
        write_shared(panel + (31 - lane), value);
        if (without != 8) fence_async();
        if (without != 9) sync_warp();
        if (lane == 0) tma_add(out, panel, 0, row, 0, 0), tma_commit();
      }
      if (lane == 0 && without != 10) tma_wait_read<0>();
    })");
  std::vector<float> in = small_integers(6 * 32, 1);
  std::vector<float> out(in.size(), 1);
  kernel.pointer(in, DType::Float32, false, 32);
  kernel.as_map(1, 32, 0);
  kernel.pointer(out, DType::Float32, true, 32).sizes[1] = 30;
  kernel.as_map(1, 32, 0);
  kernel.run(0);
  for (int i = 0; i < 6 * 32; ++i) CHECK_EQUAL(out[i], i % 32 < 30 ? 1 + 2 * in[i ^ 31] : 1);

  CHECK_THROWS(kernel.run(1), "the writer needs a fence_async");
  CHECK_THROWS(kernel.run(2), "is not ordered after the mbarrier_init");
  CHECK_THROWS(kernel.run(3), "race on the mbarrier at shared byte 512");
  CHECK_THROWS(kernel.run(4), "an mbarrier_wait for that load is missing");
  CHECK_THROWS(kernel.run(5), "is not ordered after the load by thread");
  CHECK_THROWS(kernel.run(6), "is not ordered after the TMA store");
  CHECK_THROWS(kernel.run(7), "is not ordered after the TMA store");
  CHECK_THROWS(kernel.run(8), "the writer needs a fence_async");
  CHECK_THROWS(kernel.run(9), "tma_add at");
  CHECK_THROWS(kernel.run(10), "the block ends before the TMA store");
  CHECK_THROWS(kernel.run(11), "has 1 of 1 arrivals and 128 of 256 bytes");
  CHECK_THROWS(kernel.run(12), "too many bytes");
  CHECK_THROWS(kernel.run(13), "the block ends with the TMA load");
  CHECK_THROWS(kernel.run(14), "may overtake the load by thread");
  kernel.plan.parameters[1].written = false;
  CHECK_THROWS(kernel.run(0), "not marked as written");
}

TEST(a_wait_for_stores_covers_only_older_groups) {
  SimulatedKernel kernel("sm_90a", 1, 256, R"(
    KERNEL(1) tilelang_kernel(GRID_CONSTANT TensorMap out, i32 panels) {
      for (int row = 0; row < 4; ++row) {
        const Shared<f32> panel = Shared<f32>{0} + row % panels * 32;
        const f32 values[4] = {1.F * row, 10, 20, 30};
        tma_wait_read<1>();
        store_shared<4>(panel, values);
        fence_async();
        tma_store(out, panel, 0, row, 0, 0);
        tma_commit();
      }
      tma_wait_read<0>();
    })");
  std::vector<float> out(12);
  kernel.pointer(out, DType::Float32, true, 4);
  kernel.as_map(1, 4, 0);
  kernel.run(2);
  CHECK_EQUAL(out, std::vector<float>{0, 10, 20, 30, 1, 10, 20, 30, 2, 10, 20, 30});
  CHECK_THROWS(kernel.run(1), "is not ordered after the TMA store");
}

TEST(an_mbarrier_is_initialised_and_left_alone) {
  SimulatedKernel kernel("sm_90a", 1, 16, R"(
    KERNEL(1) tilelang_kernel(i32 variant) {
      const Shared<u64> barrier{8};
      if (variant != 1) mbarrier_init(barrier, 1);
      mbarrier_wait(barrier, 1);
      if (variant == 2) write_shared<u64>(barrier, 0);
      if (variant == 3) mbarrier_expect(barrier, 16);
      if (variant != 4) mbarrier_arrive(barrier);
      mbarrier_wait(barrier, 0);
    })");
  kernel.run(0);
  CHECK_THROWS(kernel.run(1), "reads unwritten shared byte 8");
  CHECK_THROWS(kernel.run(2), "serves both as an mbarrier and as data");
  CHECK_THROWS(kernel.run(3), "one arrival too many");
  CHECK_THROWS(kernel.run(4), "deadlock:\n  thread 0: in mbarrier_wait");
}

}  // namespace tlt::test
