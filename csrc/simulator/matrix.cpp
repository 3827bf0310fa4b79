#include "simulator/matrix.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "simulator/elements.h"
#include "support/error.h"

namespace tlt::simulator {
namespace {

struct Position {
  int row;
  int column;
};

/// Which element a lane holds in the given slot of its registers.
using Fragment = Position (*)(int lane, int slot);

/// For each lane and then each slot, the element's index in a matrix stored column by column.
std::vector<uint16_t> tabulate(Fragment fragment, int lanes, int rows, int columns,
                               int copies = 1) {
  std::vector<uint16_t> indices;
  for (int lane = 0; lane < lanes; ++lane) {
    for (int slot = 0; slot < copies * rows * columns / lanes; ++slot) {
      const Position position = fragment(lane, slot);
      indices.push_back(position.row + position.column * rows);
    }
  }
  return indices;
}

/// a is m x k, b is k x n and c is m x n.
struct Instruction {
  Instruction(int lane_count, std::array<int, 3> shape, Fragment of_a, Fragment of_b, Fragment of_c,
              int operand_copies = 1)
      : lanes(lane_count),
        m(shape[0]),
        n(shape[1]),
        k(shape[2]),
        copies(operand_copies),
        a(tabulate(of_a, lanes, m, k, copies)),
        b(tabulate(of_b, lanes, k, n, copies)),
        c(tabulate(of_c, lanes, m, n)) {}

  int lanes, m, n, k;
  int copies;  ///< Of a and of b. With two, each half of the warp brings one.
  std::vector<uint16_t> a, b, c;
};

/// As AMD's Matrix Instruction Calculator lists them for CDNA 3.
template <int Size, int K>
Instruction mfma() {
  constexpr int kRun = Size * K / 64;  // Consecutive values of k in one lane.
  return {64,
          {Size, Size, K},
          [](int lane, int slot) { return Position{lane % Size, lane / Size * kRun + slot}; },
          [](int lane, int slot) { return Position{lane / Size * kRun + slot, lane % Size}; },
          [](int lane, int slot) {
            return Position{slot / 4 * 8 + lane / Size * 4 + slot % 4, lane % Size};
          }};
}

/// As the same calculator lists them for RDNA 3.
Instruction wmma_of_rdna3() {
  return {32,
          {16, 16, 16},
          [](int lane, int slot) { return Position{lane % 16, slot}; },
          [](int lane, int slot) { return Position{slot, lane % 16}; },
          [](int lane, int slot) { return Position{slot * 2 + lane / 16, lane % 16}; },
          2};
}

/// And for RDNA 4, where the halves of a wave take turns at `Run` values of k.
template <int Run>
Instruction wmma_of_rdna4() {
  return {32,
          {16, 16, 16},
          [](int lane, int slot) {
            return Position{lane % 16, (slot / Run * 2 + lane / 16) * Run + slot % Run};
          },
          [](int lane, int slot) {
            return Position{(slot / Run * 2 + lane / 16) * Run + slot % Run, lane % 16};
          },
          [](int lane, int slot) { return Position{lane / 16 * 8 + slot, lane % 16}; }};
}

/// As the PTX manual draws them. One register holds `Run` consecutive values of k.
template <int Run>
Instruction mma() {
  return {32,
          {16, 8, 8 * Run},
          [](int lane, int slot) {
            const int word = slot / Run;
            return Position{lane / 4 + word % 2 * 8, (word / 2 * 4 + lane % 4) * Run + slot % Run};
          },
          [](int lane, int slot) {
            return Position{(slot / Run * 4 + lane % 4) * Run + slot % Run, lane / 4};
          },
          [](int lane, int slot) {
            return Position{lane / 4 + slot / 2 * 8, lane % 4 * 2 + slot % 2};
          }};
}

const Instruction& instruction_of(MatrixShape shape) {
  static const std::array in_order_of_shape = {
      mfma<16, 16>(),  mfma<32, 8>(),      mfma<16, 4>(),     mfma<16, 32>(),
      mfma<32, 16>(),  mma<2>(),           mma<1>(),          mma<4>(),
      wmma_of_rdna3(), wmma_of_rdna4<4>(), wmma_of_rdna4<8>()};
  return in_order_of_shape.at(static_cast<size_t>(shape));
}

using Input = std::array<float, 512>;

float to_tf32(float value) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(value) & ~0x1fffU);
}

/// MFMA's usual 8 bytes are spared the call that a size unknown to the compiler costs.
void copy_registers(void* to, const void* from, size_t bytes) {
  if (bytes == 8) {
    std::memcpy(to, from, 8);
  } else {
    std::memcpy(to, from, bytes);
  }
}

void gather_input(std::span<const Thread> lanes, const void* MatrixOperands::* operand,
                  const std::vector<uint16_t>& indices, int copies, Input& matrix) {
  const auto& first = lanes.front().brought<MatrixOperands>();
  const size_t bytes = indices.size() / lanes.size() * bytes_of(first.element);
  alignas(4) std::array<std::byte, 1024> registers;
  for (const Thread& lane : lanes) {
    copy_registers(&registers[lane.lane * bytes], lane.brought<MatrixOperands>().*operand, bytes);
  }
  const size_t count = indices.size() / copies;
  const size_t half = lanes.size() / 2;
  for (size_t lane = 0; copies > 1 && lane < half; ++lane) {
    require(std::memcmp(&registers[lane * bytes], &registers[(lane + half) * bytes], bytes) == 0,
            "lanes ", lane, " and ", lane + half, " bring different values of operand ",
            operand == &MatrixOperands::a ? "a" : "b", ". WMMA needs the same in both.");
  }
  Input values;
  widen(first.element, registers.data(), values.data(), static_cast<int>(count));
  if (first.shape == MatrixShape::MmaM16N8K8) {
    for (size_t i = 0; i < count; ++i) values[i] = to_tf32(values[i]);
  }
  for (size_t i = 0; i < count; ++i) matrix[indices[i]] = values[i];
}

}  // namespace

void multiply_fragments(std::span<const Thread> lanes) {
  const Instruction& instruction = instruction_of(lanes.front().brought<MatrixOperands>().shape);
  require(std::ssize(lanes) == instruction.lanes, "a matrix instruction needs ", instruction.lanes,
          " lanes, and this warp has ", lanes.size());
  Input a;
  Input b;
  gather_input(lanes, &MatrixOperands::a, instruction.a, instruction.copies, a);
  gather_input(lanes, &MatrixOperands::b, instruction.b, instruction.copies, b);
  std::array<float, 1024> product;
  std::fill_n(product.begin(), instruction.c.size(), 0.F);
  multiply_add(product.data(), a.data(), {b.data(), 1, instruction.k}, instruction.m, instruction.n,
               instruction.k);

  const size_t slots = instruction.c.size() / lanes.size();
  const uint16_t* index = instruction.c.data();
  for (const Thread& lane : lanes) {
    const auto& operands = lane.brought<MatrixOperands>();
    for (size_t slot = 0; slot < slots; ++slot, ++index) {
      if (operands.element == Element::Int8) {  // One instruction's sums are exact in a float.
        static_cast<uint32_t*>(operands.c)[slot] += static_cast<int32_t>(product[*index]);
      } else {
        static_cast<float*>(operands.c)[slot] += product[*index];
      }
    }
  }
}

void multiply_add(float* c, const float* a, RightOperand b, int m, int n, int k) {
  // Sixteen rows of two columns at a time: eight vectors, which stay in registers on any host.
  // The matrices are only aligned as floats. In an `auto`, GCC would forget that.
  using Vector [[gnu::vector_size(16), gnu::aligned(4), gnu::may_alias]] = float;
  const auto element_at = [m](auto* matrix, int row, int column) {
    return matrix + static_cast<ptrdiff_t>(column) * m + row;
  };
  for (int row = 0; row < m; row += 16) {
    for (int column = 0; column < n; column += 2) {
      Vector sums[2][4] = {};  // NOLINT(modernize-avoid-c-arrays): a template drops attributes.
      for (int step = 0; step < k; ++step) {
        const Vector* left = reinterpret_cast<const Vector*>(element_at(a, row, step));
#pragma GCC unroll 8
        for (int i = 0; i < 8; ++i) {
          sums[i / 4][i % 4] += left[i % 4] * b.data[step * b.k_step + (column + i / 4) * b.n_step];
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        reinterpret_cast<Vector*>(element_at(c, row, column + i / 4))[i % 4] += sums[i / 4][i % 4];
      }
    }
  }
}

}  // namespace tlt::simulator
