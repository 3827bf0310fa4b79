#include "target/matrix_instructions.h"

#include <utility>

#include "support/text.h"

namespace tlt {
namespace {

Digit reg(int64_t extent, int64_t stride) { return {Axis::Register, extent, stride}; }
Digit lane(int64_t extent, int64_t stride) { return {Axis::Lane, extent, stride}; }

/// Untransposed, consecutive lanes hold consecutive columns of c, as atomic adds want them.
MatrixInstruction direct_mfma(int size, int k) {
  MatrixInstruction row = mfma(size, k, halves());
  row.name += "_direct";
  row.b = row.a;
  row.c = size == 32 ? Layout({{reg(4, 1), lane(2, 32), reg(4, 4)}, {lane(32, 1)}})
                     : row.c.select({1, 0});
  row.swapped = false;
  return row;
}

/// AMD's Matrix Instruction Calculator, for waves of 32. It computes the transpose, as `mfma` does.
/// Any order of k will do, so each half of the wave takes eight consecutive values.
MatrixInstruction wmma(bool is_rdna4, std::vector<DType> inputs) {
  const bool is_byte = size_in_bytes(inputs[0]) == 1;
  const Layout halved({{lane(16, 1)}, {reg(8, 1), lane(2, 16)}});
  // RDNA3's halves get alternate columns of c. With b's rows rotated they too get eight in a run.
  const Layout rotated({{lane(8, 2), lane(2, 1)}, halved.digits(1)});
  return {.name = cat("wmma_16x16x16", is_byte ? "_" + source_name(inputs[0]) : ""),
          .inputs = std::move(inputs),
          .a = halved,
          .b = is_rdna4 ? halved : rotated,
          .c = halved,
          .swapped = true,
          .packing = is_rdna4 && is_byte ? 2 : 1,
          .doubles_operands = !is_rdna4,
          .cycles = is_rdna4 ? (is_byte ? 8 : 16) : 32};
}

MatrixInstruction direct_wmma(bool is_rdna4) {
  MatrixInstruction row = wmma(is_rdna4, halves());
  row.name += "_direct";
  std::swap(row.a, row.b);
  row.c = row.c.select({1, 0});
  row.swapped = false;
  return row;
}

/// RDNA has no instruction for float32. Each lane multiplies four rows by two columns itself.
MatrixInstruction float32_by_lanes() {
  return {.name = "wmma_16x16x4_by_lanes",
          .inputs = {DType::Float32},
          .a = Layout({{reg(4, 4), lane(4, 8)}, {reg(4, 1)}}),
          .b = Layout({{reg(2, 4), lane(8, 1)}, {reg(4, 1)}}),
          .c = Layout({{reg(4, 2), lane(4, 8)}, {reg(2, 1), lane(8, 1)}}),
          .cycles = 32};
}

}  // namespace

std::vector<DType> halves() { return {DType::Float16, DType::BFloat16}; }

/// AMD's CDNA ISA manuals, "Matrix Arithmetic Instructions". We always compute the transpose, so
/// that each lane holds consecutive columns of c. A result is then an `a` operand as it stands.
MatrixInstruction mfma(int size, int k, std::vector<DType> inputs) {
  const int groups = 64 / size;
  const std::string suffix = is_float8(inputs[0]) ? "_f8" : inputs[0] == DType::Int8 ? "_i8" : "";
  const Digits along_k{reg(k / groups, 1), lane(groups, size)};
  const Layout operand({{lane(size, 1)}, along_k});
  MatrixInstruction row{.name = cat("mfma_", size, "x", size, "x", k, suffix),
                        .inputs = std::move(inputs),
                        .a = operand,
                        .b = operand,
                        .c = Layout({{lane(16, 1)}, {reg(4, 1), lane(4, 16)}}),
                        .swapped = true};
  row.packing = 16 / size_in_bytes(row.inputs[0]) / (k / groups);
  row.cycles = row.inputs[0] == DType::Float32 ? 2 * size : size;
  if (size == 32) {
    // The manual's n is (reg 4) (lane 2) (reg 4) in c. With two of b's lane bits exchanged, a lane
    // holds eight consecutive columns instead.
    row.b = Layout({{lane(4, 1), lane(2, 8), lane(2, 4), lane(2, 16)}, along_k});
    row.c = Layout({{lane(32, 1)}, {reg(8, 1), lane(2, 32), reg(2, 8)}});
  }
  return row;
}

std::vector<MatrixInstruction> mma_instructions() {
  const Digits pair{reg(2, 1), lane(4, 1)};
  const Layout c({{lane(8, 4), reg(2, 2)}, pair});
  const Digits two_pairs_of_a{reg(2, 1), lane(4, 1), reg(2, 4)};
  const Digits two_pairs_of_b{reg(2, 1), lane(4, 1), reg(2, 2)};
  return {{.name = "mma_m16n8k16",
           .inputs = halves(),
           .a = Layout({{lane(8, 4), reg(2, 2)}, two_pairs_of_a}),
           .b = Layout({{lane(8, 4)}, two_pairs_of_b}),
           .c = c},
          // The manual's k is (lane 4) (reg 2). We take it in the order of c's columns instead.
          {.name = "mma_m16n8k8",
           .inputs = {DType::Float32},
           .a = Layout({{lane(8, 4), reg(2, 1)}, {reg(2, 2), lane(4, 1)}}),
           .b = Layout({{lane(8, 4)}, pair}),
           .c = c,
           .tf32_name = "mma_m16n8k8_tf32"}};
}

MatrixInstruction byte_mma(DType input) {
  MatrixInstruction row = mma_instructions().front();
  row.name = cat("mma_m16n8k32_", source_name(input));
  row.inputs = {input};
  row.a = Layout({{lane(8, 4), reg(2, 4)}, {reg(4, 1), lane(4, 1), reg(2, 8)}});
  row.b = Layout({{lane(8, 4)}, {reg(4, 1), lane(4, 1), reg(2, 4)}});
  return row;
}

std::vector<MatrixInstruction> mfma_instructions(const std::vector<MatrixInstruction>& own) {
  std::vector rows{mfma(16, 16, halves()), mfma(32, 8, halves()), direct_mfma(16, 16),
                   direct_mfma(32, 8), mfma(16, 4, {DType::Float32})};
  rows.insert(rows.end(), own.begin(), own.end());
  return rows;
}

std::vector<MatrixInstruction> byte_mfmas(DType float8) {
  return {mfma(16, 32, {float8}), mfma(32, 16, {float8}), mfma(16, 32, {DType::Int8})};
}

std::vector<MatrixInstruction> wmma_instructions(bool is_rdna4) {
  std::vector rows{wmma(is_rdna4, halves()), direct_wmma(is_rdna4), wmma(is_rdna4, {DType::Int8}),
                   float32_by_lanes()};
  if (is_rdna4) rows.push_back(wmma(is_rdna4, {DType::Float8}));
  return rows;
}

MatrixInstruction bfloat16_dot_product() {
  return {.name = "vdpbf16ps",
          .inputs = {DType::BFloat16},
          .a = Layout({{}, {reg(2, 1)}}),
          .b = Layout({{lane(16, 1)}, {reg(2, 1)}}),
          .c = Layout({{}, {lane(16, 1)}})};
}

}  // namespace tlt
