// wgmma: descriptors, fragments, and what may not happen while one is in flight.
#include "check.h"
#include "simulated_kernel.h"

namespace tlt::test {
namespace {

constexpr int kSize = 64;  // Of every matrix here, both ways.

std::vector<float> transposed(const std::vector<float>& matrix) {
  std::vector<float> result(matrix.size());
  for (int i = 0; i < kSize * kSize; ++i) result[i % kSize * kSize + i / kSize] = matrix[i];
  return result;
}

/// Multiplies twice. TMA cuts each operand into panels as wide as the swizzle, W bytes. A K-major
/// operand steps along a panel's rows, and an MN-major one down them.
constexpr std::string_view kProduct = R"(
  template <bool MnMajor>
  DEVICE u64 slice(Shared<T> tile, int k) {
    const u64 first = matrix_descriptor<W, MnMajor ? 64 * W : 16, 8 * W>(tile);
    return first + (MnMajor ? k * W : 2 * k / W * 64 * W + 2 * k % W) / 16;
  }
  KERNEL(128) tilelang_kernel(GRID_CONSTANT TensorMap a_map, GRID_CONSTANT TensorMap b_map, const T* a,
                     f32* out, i32 variant) {
    const Shared<T> a_tile{0}, b_tile{8192};
    const Shared<u64> full{16384};
    const i32 warp = warp_index(), lane = lane_index();
    const auto index = [&](int i) {
      return (16 * warp + lane / 4 + 8 * (i / 2 % 2)) * 64 + 8 * (i / 4) + 2 * (lane % 4) + i % 2;
    };
    if (warp == 0 && lane == 0) {
      mbarrier_init(full, 1), fence_async(), mbarrier_expect(full, 16384);
      for (int x = 0; x < 64; x += W / 2) {
        tma_load(a_tile + x * 64, a_map, full, x, 0, 0, 0);
        tma_load(b_tile + x * 64, b_map, full, x, 0, 0, 0);
      }
    }
    sync_block();
    if (variant != 1 || lane != 7) mbarrier_wait(full, 0);
    T fragment[32];
    f32 c[32];
    for (int i = 0; i < 32; ++i) fragment[i] = read_global(a + index(i), true), c[i] = NAN_F32;

    if (variant != 2) wgmma_fence();
    for (int k = 0; k < 64; k += 16) SS<64, TA, TB>(c, slice<TA>(a_tile, k), slice<TB>(b_tile, k), k > 0);
    wgmma_commit();
    if (variant == 3) wgmma_wait<0>();
    for (int k = 0; k < 64; k += 16) {
      RS<64, TB>(c, fragment + k / 2, slice<TB>(b_tile, k) - (variant == 4 ? warp : 0), true);
    }
    if (variant == 5) RS<8, TB>(c + 4, fragment, slice<TB>(b_tile, 0), true);
    if (variant != 6) wgmma_commit();
    wgmma_wait<1>();
    if (variant == 7) c[5] *= 2;
    if (variant == 8) to_bf16(c[5] * 2 + 1);
    if (variant == 9) fragment[9].bits ^= 1;
    if (variant == 10) sync_block(), write_shared(b_tile + (32 * warp + lane), T{});
    wgmma_wait<0>();
    if (variant == 11) write_shared(b_tile + (32 * warp + lane), T{});
    for (int i = 0; i < 32; ++i) write_global(out + index(i), c[i], true);
  })";

struct Product {
  Product(DType dtype, int swizzle, bool a_mn_major, bool b_mn_major)
      : a_halves(to_halves(a, dtype)),
        a_stored(to_halves(a_mn_major ? transposed(a) : a, dtype)),
        b_stored(to_halves(b_mn_major ? b : transposed(b), dtype)),
        kernel("sm_90a", 128, 16392,
               cat("using T = ", source_name(dtype), "; constexpr int W = ", swizzle,
                   ", TA = ", a_mn_major, ", TB = ", b_mn_major, ";\n#define SS wgmma_ss_",
                   source_name(dtype), "\n#define RS wgmma_rs_", source_name(dtype), kProduct)) {
    for (auto* stored : {&a_stored, &b_stored}) {
      kernel.pointer(*stored, dtype, false, kSize);
      kernel.as_map(kSize, swizzle / 2, swizzle);
    }
    kernel.pointer(a_halves, dtype, false);
    kernel.pointer(out, DType::Float32, true);
  }

  std::vector<float> a = small_integers(kSize * kSize, 1);
  std::vector<float> b = small_integers(kSize * kSize, 2);
  std::vector<float> out = std::vector<float>(a.size());
  std::vector<uint16_t> a_halves, a_stored, b_stored;
  SimulatedKernel kernel;
};

}  // namespace

TEST(wgmma_reads_either_major_under_every_swizzle) {
  for (const int swizzle : {32, 64, 128}) {
    for (const bool a_mn_major : {false, true}) {
      Product product(a_mn_major ? DType::Float16 : DType::BFloat16, swizzle, a_mn_major,
                      !a_mn_major);
      CHECK_EQUAL(product.kernel.run().matrix_instructions, 4 * 8);
      std::vector<float> expected = matrix_product(product.a, product.b, kSize);
      for (float& value : expected) value *= 2;
      CHECK_EQUAL(product.out, expected);
    }
  }
}

TEST(a_wgmma_in_flight_is_left_alone) {
  Product product(DType::BFloat16, 128, false, false);
  SimulatedKernel& kernel = product.kernel;
  CHECK_THROWS(kernel.run(1), "an mbarrier_wait for that load is missing");
  CHECK_THROWS(kernel.run(2), "a wgmma_fence is missing");
  CHECK_THROWS(kernel.run(3), "a wgmma_fence is missing");
  CHECK_THROWS(kernel.run(4), "gave this instruction other operands");
  CHECK_THROWS(kernel.run(5), "overlaps one of another shape");
  CHECK_THROWS(kernel.run(6), "the thread exits with the wgmma");
  CHECK_THROWS(kernel.run(7), "wrote accumulator register 5");
  CHECK_THROWS(kernel.run(8), "comes from a wgmma's accumulator in flight");
  CHECK_THROWS(kernel.run(9), "wrote the a registers");
  CHECK_THROWS(kernel.run(10), "is not ordered after the wgmma");
  CHECK_THROWS(kernel.run(11), "race on shared byte");
}

}  // namespace tlt::test
