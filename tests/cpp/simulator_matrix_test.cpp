// MFMA and WMMA against AMD's tables, and mma.sync against the fragments of the PTX manual.
#include <fstream>
#include <sstream>

#include "check.h"
#include "simulated_kernel.h"

namespace tlt::test {
namespace {

/// For each element of a matrix, row by row: slot * lanes + lane.
using Places = std::vector<int>;

struct Instruction {
  std::string target;
  std::string wrapper;
  DType dtype;
  int lanes;
  int k;
  Places a, b, c;
  /// Where the upper half of the warp gets its copy of a and b from, if it needs one.
  int copied_from = 0;
};

std::vector<float> in_registers(const std::vector<float>& matrix, const Places& places,
                                int copied_from = 0) {
  std::vector<float> registers(matrix.size() * (copied_from > 0 ? 2 : 1));
  for (size_t i = 0; i < matrix.size(); ++i) registers.at(places[i]) = matrix[i];
  for (size_t i = 0; copied_from > 0 && i < matrix.size(); ++i)
    registers.at(places[i] + 16) = registers.at(places[i] + 16 - copied_from);
  return registers;
}

void check_instruction(const Instruction& instruction) {
  const auto& [target, wrapper, dtype, lanes, k, a_places, b_places, c_places, copied_from] =
      instruction;
  const size_t copies = copied_from > 0 ? 2 : 1;
  SimulatedKernel kernel(
      target, lanes, 0,
      cat("using T = ", source_name(dtype), "; constexpr int L = ", lanes,
          ", A = ", copies * a_places.size() / lanes, ", B = ", copies * b_places.size() / lanes,
          ", C = ", c_places.size() / lanes, ";\n#define MULTIPLY ", wrapper, R"(
    DEVICE void set(f32& to, f32 value) { to = value; }
    DEVICE void set(f16& to, f32 value) { to = to_f16(value); }
    DEVICE void set(bf16& to, f32 value) { to = to_bf16(value); }
    DEVICE void set(f8& to, f32 value) { to = to_f8(value); }
    KERNEL(L) tilelang_kernel(const f32* a, const f32* b, f32* c, i32) {
      T x[A], y[B];
      f32 z[C];
      for (int i = 0; i < A; ++i) set(x[i], read_global(a + i * L + lane_index(), true));
      for (int i = 0; i < B; ++i) set(y[i], read_global(b + i * L + lane_index(), true));
      for (int i = 0; i < C; ++i) z[i] = read_global(c + i * L + lane_index(), true);
      MULTIPLY(z, x, y);
      for (int i = 0; i < C; ++i) write_global(c + i * L + lane_index(), z[i], true);
    })"));
  const auto a = small_integers(static_cast<int>(a_places.size()), 1);
  const auto b = small_integers(static_cast<int>(b_places.size()), 2);
  const auto c = small_integers(static_cast<int>(c_places.size()), 3);
  auto a_registers = in_registers(a, a_places, copied_from);
  auto b_registers = in_registers(b, b_places, copied_from);
  auto c_registers = in_registers(c, c_places);
  if (wrapper.ends_with("tf32")) {
    for (float& value : a_registers) value *= 1 + 0x1p-12F;  // Only bits that are ignored.
  }
  kernel.pointer(a_registers, DType::Float32, false);
  kernel.pointer(b_registers, DType::Float32, false);
  kernel.pointer(c_registers, DType::Float32, true);
  CHECK_EQUAL(kernel.run().matrix_instructions, 1);

  std::vector<float> expected = matrix_product(a, b, k);
  for (size_t i = 0; i < c.size(); ++i) expected[i] += c[i];
  CHECK_EQUAL(c_registers, in_registers(expected, c_places));
}

Places from_amd_table(const std::string& instruction, const char* matrix) {
  std::ifstream table(cat(TLT_SOURCE_DIR "/tests/data/",
                          instruction.starts_with("rdna") ? "wmma" : "mfma", "_layouts.txt"));
  const std::string heading = cat(instruction, " ", matrix, " ");
  std::string line;
  while (!line.starts_with(heading)) CHECK(!std::getline(table, line).fail());
  std::istringstream numbers(line.substr(heading.size()));
  size_t rows = 0;
  size_t columns = 0;
  numbers >> rows >> columns;
  Places places(rows * columns);
  for (int& place : places) CHECK(!(numbers >> place).fail());
  return places;
}

void check_mfma(int size, int k, DType dtype) {
  const std::string shape = cat(size, "x", size, "x", k);
  const std::string name = cat("v_mfma_f32_", shape, "_", source_name(dtype));
  check_instruction({"gfx942", "mfma_" + shape, dtype, 64, k, from_amd_table(name, "A"),
                     from_amd_table(name, "B"), from_amd_table(name, "D")});
}

Instruction wmma(const char* target, const char* wrapper, DType dtype, const std::string& name,
                 int copied_from = 0) {
  return {target,
          wrapper,
          dtype,
          32,
          16,
          from_amd_table(name, "A"),
          from_amd_table(name, "B"),
          from_amd_table(name, "D"),
          copied_from};
}

template <class Place>
Places enumerate(int rows, int columns, Place place) {
  Places places(static_cast<size_t>(rows) * columns);
  for (int i = 0; i < rows * columns; ++i) places[i] = place(i / columns, i % columns);
  return places;
}

int in_quad(int slot, int quad, int lane_of_quad) { return slot * 32 + quad * 4 + lane_of_quad; }

Places mma_accumulator() {
  return enumerate(16, 8, [](int m, int n) { return in_quad(m / 8 * 2 + n % 2, m % 8, n / 2); });
}

}  // namespace

TEST(mfma_follows_amds_table) {
  for (const DType dtype : {DType::Float16, DType::BFloat16}) {
    check_mfma(16, 16, dtype);
    check_mfma(32, 8, dtype);
  }
  check_mfma(16, 4, DType::Float32);
}

TEST(wmma_follows_amds_table) {
  check_instruction(
      wmma("gfx1100", "wmma_16x16x16", DType::BFloat16, "rdna3_v_wmma_f32_16x16x16_f16", 16));
  check_instruction(
      wmma("gfx1201", "wmma_16x16x16", DType::Float16, "rdna4_v_wmma_f32_16x16x16_f16"));
  check_instruction(
      wmma("gfx1201", "wmma_16x16x16_f8", DType::Float8, "rdna4_v_wmma_f32_16x16x16_fp8_fp8"));
}

TEST(the_halves_of_an_rdna3_wave_must_bring_the_same_operands) {
  CHECK_THROWS(check_instruction(wmma("gfx1100", "wmma_16x16x16", DType::Float16,
                                      "rdna3_v_wmma_f32_16x16x16_f16", 15)),
               "lanes 0 and 16 bring different values of operand a");
}

TEST(mma_of_halves_follows_the_ptx_fragments) {
  const Places a = enumerate(16, 16, [](int m, int k) {
    return in_quad(k / 8 * 4 + m / 8 * 2 + k % 2, m % 8, k % 8 / 2);
  });
  const Places b =
      enumerate(16, 8, [](int k, int n) { return in_quad(k / 8 * 2 + k % 2, n, k % 8 / 2); });
  for (const DType dtype : {DType::Float16, DType::BFloat16}) {
    check_instruction({"sm_90a", "mma_m16n8k16", dtype, 32, 16, a, b, mma_accumulator()});
  }
}

TEST(mma_of_tf32_follows_the_ptx_fragments) {
  const Places a =
      enumerate(16, 8, [](int m, int k) { return in_quad(k / 4 * 2 + m / 8, m % 8, k % 4); });
  const Places b = enumerate(8, 8, [](int k, int n) { return in_quad(k / 4, n, k % 4); });
  check_instruction({"sm_90a", "mma_m16n8k8_tf32", DType::Float32, 32, 8, a, b, mma_accumulator()});
}

}  // namespace tlt::test
