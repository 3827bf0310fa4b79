// Global and shared memory: bounds, races and bank conflicts.
#include "check.h"
#include "simulated_kernel.h"

namespace tlt::test {

TEST(global_accesses_stay_inside_their_tensors) {
  SimulatedKernel kernel("gfx942", 1, 0, R"(
    KERNEL(1) tilelang_kernel(f32* in, f32* out, i32 variant) {
      f32 values[4];
      load_global<4>(values, in + (variant == 1 ? 8 : variant == 2 ? 2 : 4), true);
      load_global<1>(values + 1, in - 1000, false);
      store_global<1>(out + 1000, values, false);
      store_global<2>(variant == 3 ? in : out + (variant == 4 ? 2 : 4), values, true);
    })");
  std::vector<float> in{0, 1, 2, 3, 4, 5, 6, 7, 8, 9};
  std::vector<float> out(8, -1);
  kernel.pointer(in, DType::Float32, false);
  kernel.pointer(out, DType::Float32, true, 4).sizes[1] = 3;
  kernel.run(0);
  CHECK_EQUAL(out, std::vector<float>{-1, -1, -1, -1, 4, 0, -1, -1});
  CHECK_THROWS(kernel.run(1), "out of bounds: a load of 16 bytes at byte 32 of tensor 0");
  CHECK_THROWS(kernel.run(2), "misaligned: 16 bytes at byte 8 of tensor 0");
  CHECK_THROWS(kernel.run(3), "tensor 0, which is not marked as written");
  CHECK_THROWS(kernel.run(4), "at byte 8 of tensor 1, which spans 28 bytes in rows of 12");
}

TEST(a_buffer_load_gives_zeros_beyond_its_window) {
  SimulatedKernel kernel("gfx942", 4, 0, R"(
    KERNEL(4) tilelang_kernel(const f32* in, f32* out, i32 window) {
      f32 values[2];
      load_buffer<2>(values, in, window, lane_index() == 3 ? 0xfffffff8U : 8 * lane_index());
      store_global<2>(out + 2 * lane_index(), values, true);
    })");
  std::vector<float> in{1, 2, 3, 4};
  std::vector<float> out(8, -1);
  kernel.pointer(in, DType::Float32, false);
  kernel.pointer(out, DType::Float32, true);
  kernel.run(16);
  CHECK_EQUAL(out, std::vector<float>{1, 2, 3, 4, 0, 0, 0, 0});
  CHECK_THROWS(kernel.run(12), "8 bytes at offset 8 straddle the end of a window of 12");
  CHECK_THROWS(kernel.run(24), "out of bounds");
}

TEST(a_race_is_found_whichever_thread_runs_first) {
  // The variant's digits are the writer, the reader, and the barrier to leave out.
  SimulatedKernel kernel("sm_90a", 64, 16, R"(
    KERNEL(64) tilelang_kernel(i32* out, i32 variant) {
      const i32 thread = warp_index() * 32 + lane_index();
      const i32 writer = variant / 10000, reader = variant / 100 % 100, missing = variant % 100;
      const auto sync = [&](i32 number) {
        if (number == missing) shuffle_xor(0, 1);
        else if (writer / 32 == reader / 32 || missing == 3) sync_warp();
        else sync_block();
      };
      const Shared<i32> cell{4};
      if (thread == writer) write_shared(cell, 7);
      sync(1);
      if (thread == reader || thread == writer) atomic_add_global(out, read_shared(cell), true);
      sync(2);
      if (thread == writer) write_shared(cell, 8);
    })");
  std::vector<int> out(1);
  kernel.pointer(out, DType::Int32, true);
  for (const int pair : {1, 100, 40, 4000, 3163, 6331}) {
    out[0] = 0;
    kernel.run(pair * 100);
    CHECK_EQUAL(out[0], 14);
    CHECK_THROWS(kernel.run(pair * 100 + 1), "shared byte 4");
    CHECK_THROWS(kernel.run(pair * 100 + 2), "race on shared byte 4");
  }
  CHECK_THROWS(kernel.run(4003), "a barrier or mbarrier is missing");
}

TEST(shared_memory_is_tracked_by_the_byte_and_by_the_block) {
  SimulatedKernel kernel("gfx942", 16, 16, R"(
    KERNEL(16) tilelang_kernel(u8* out, i32 variant) {
      const i32 lane = lane_index();
      if (variant != 1 || lane != 9 || block_index() == 0) {
        write_shared<u8>(Shared<u8>{0} + (variant == 2 ? lane / 2 : lane), lane);
      }
      sync_block();
      u8 bytes[16];
      load_shared<16>(bytes, Shared<u8>{0});
      write_global(out + lane, bytes[15 - lane], true);
    })");
  std::vector<uint8_t> out(16);
  kernel.pointer(out, DType::UInt8, true);
  kernel.run(0);
  for (int i = 0; i < 16; ++i) CHECK_EQUAL(out[i], 15 - i);
  CHECK_THROWS(kernel.run(1, 2), "reads unwritten shared byte 9");
  CHECK_THROWS(kernel.run(2), "race on shared byte 0: the store by thread 1");
}

TEST(conflicts_are_counted_within_lane_groups) {
  // Rows of 128 bytes, read as MFMA operands of 16 or 32 rows, with or without a swizzle.
  SimulatedKernel kernel("gfx942", 64, 4096, R"(
    KERNEL(64) tilelang_kernel(i32 variant) {
      const i32 lane = lane_index(), rows = variant & ~1, swizzle = variant & 1 ? 7 : 0;
      f32 values[4] = {};
      for (int i = 0; i < 4; ++i) store_shared<4>(Shared<f32>{0} + (i * 64 + lane) * 4, values);
      sync_block();
      if (lane == 9) read_shared(Shared<f32>{0});
      load_shared<4>(values, Shared<f32>{0} + lane % rows * 32 + (lane / rows ^ lane & swizzle) * 4);
      load_shared<1>(values, Shared<f32>{0} + lane % 2);
    })");
  const simulator::Statistics plain = kernel.run(16);
  CHECK_EQUAL(plain.shared_writes, 4);
  CHECK_EQUAL(plain.shared_reads, 3);
  CHECK_EQUAL(plain.bank_conflicts, 8 * 3);  // Eight groups, each 4-way.
  CHECK_EQUAL(std::ssize(plain.conflicts_by_line), 1);
  CHECK_EQUAL(kernel.run(32).bank_conflicts, 8 * 7);
  CHECK_EQUAL(kernel.run(16 + 1).bank_conflicts, 0);
  CHECK_EQUAL(kernel.run(32 + 1).bank_conflicts, 0);
}

TEST(store_matrices_gathers_each_row_from_four_lanes) {
  SimulatedKernel kernel("sm_90a", 32, 512, R"(
    KERNEL(32) tilelang_kernel(u16* out, i32) {
      const i32 lane = lane_index();
      u16 values[8];
      for (int i = 0; i < 8; ++i) values[i] = i / 2 * 64 + lane / 4 * 8 + lane % 4 * 2 + i % 2;
      store_matrices(Shared<u16>{0} + (31 - lane) * 8, values);
      sync_warp();
      load_shared<8>(values, Shared<u16>{0} + lane * 8);
      store_global<8>(out + (31 - lane) * 8, values, true);
    })");
  std::vector<uint16_t> out(256);
  kernel.pointer(out, DType::UInt16, true);
  CHECK_EQUAL(kernel.run().bank_conflicts, 0);
  for (int i = 0; i < 256; ++i) CHECK_EQUAL(out[i], i);
}

TEST(store_matrices_transposed_gathers_each_row_from_eight_lanes) {
  SimulatedKernel kernel("sm_90a", 32, 512, R"(
    KERNEL(32) tilelang_kernel(u16* out, i32) {
      const i32 lane = lane_index();
      u16 values[8];
      for (int i = 0; i < 8; ++i) values[i] = i / 2 * 64 + (lane % 4 * 2 + i % 2) * 8 + lane / 4;
      store_matrices<1>(Shared<u16>{0} + lane * 8, values);
      sync_warp();
      load_shared<8>(values, Shared<u16>{0} + lane * 8);
      store_global<8>(out + lane * 8, values, true);
    })");
  std::vector<uint16_t> out(256);
  kernel.pointer(out, DType::UInt16, true);
  CHECK_EQUAL(kernel.run().bank_conflicts, 0);
  for (int i = 0; i < 256; ++i) CHECK_EQUAL(out[i], i);
}

}  // namespace tlt::test
