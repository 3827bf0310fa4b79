#include "backends/cpu/gemm_loops.h"

#include <algorithm>
#include <array>
#include <utility>

#include "backends/cpu/tiles.h"
#include "support/arithmetic.h"

namespace tlt::cpu {
namespace {

/// A part of c: `rows` rows, of `width` vector registers each.
struct Piece {
  int64_t rows = 1;
  int64_t width = 1;
};

/// A row's pointer takes a general register.
constexpr int64_t kMostRows = 8;
/// A narrower strip saves too little at an edge to be worth compiling.
constexpr int64_t kWidthWorthHalving = 3;
constexpr int64_t kLowestNormalBit = -126;

struct Run {
  int64_t size;
  int64_t count;
};

/// Cuts `total` into the fewest pieces of at most `most`, as evenly as can be: a thin piece would
/// have too few sums to keep the multipliers busy.
std::array<Run, 2> cut(int64_t total, int64_t most) {
  const int64_t pieces = ceil_div(total, most);
  return {Run{total / pieces + 1, total % pieces}, Run{total / pieces, pieces - total % pieces}};
}

/// The cycles for one value of k. Two multiply-adds issue in a cycle and each has a latency of
/// four, so a block is bound by one or the other. Its loads break ties.
double cycles_a_step(Piece whole, Piece block) {
  double cycles = 0;
  for (const Run& rows : cut(whole.rows, block.rows)) {
    for (const Run& width : cut(whole.width, block.width)) {
      const auto sums = static_cast<double>(rows.size * width.size);
      const auto loads = static_cast<double>(rows.size + width.size);
      cycles +=
          static_cast<double>(rows.count * width.count) * (std::max(sums / 2, 4.0) + loads / 8);
    }
  }
  return cycles;
}

/// One step holds the sums, a vector of b for each column of them, a value of a and a product.
/// For NEON, GCC may load all the step's values before it uses any.
bool fits(Piece block, const Target& target) {
  const int registers = target.vector_registers;
  const int64_t sums = block.rows * block.width;
  if (registers >= 32 && target.vector_bytes == 16)
    return sums + block.width + block.rows + 1 <= registers;
  return sums + (block.rows > 1 ? block.width : 2) + 2 <= registers;
}

Piece choose_block(Piece whole, const Target& target, int64_t most_width) {
  std::vector<Piece> legal;
  for (int64_t rows = 1; rows <= std::min(whole.rows, kMostRows); ++rows) {
    for (int64_t width = 1; width <= std::min(whole.width, most_width); ++width) {
      if (fits({rows, width}, target)) legal.push_back({rows, width});
    }
  }
  return std::ranges::min(legal, {}, [&](Piece block) { return cycles_a_step(whole, block); });
}

Block in_pieces(Kernel& kernel, const std::string& hint, int64_t total, int64_t most,
                const std::function<Block(const Expr& start, int64_t size)>& piece) {
  Block block;
  int64_t done = 0;
  for (const Run& run : cut(total, most)) {
    append(block, for_each_step(kernel, hint, 0, run.count, [&](const Expr& index) {
             return piece(index * run.size + done, run.size);
           }));
    done += run.size * run.count;
  }
  return block;
}

struct Matrix {
  const Buffer& buffer;
  const Region& region;
  bool transposed;

  /// The micro-kernel's arguments: the address of an element, and the two strides.
  void pass(Exprs& arguments, const Expr& row, const Expr& column) const {
    const Exprs within = transposed ? Exprs{column, row} : Exprs{row, column};
    arguments.push_back(address(buffer.name, offset_of(buffer, region.indices(within))));
    for (const int dimension : {0, 1}) {
      arguments.push_back(
          stride_of(buffer, region.dimensions()[transposed ? 1 - dimension : dimension]));
    }
  }
};

}  // namespace

Block gemm_loops(Kernel& kernel, const Stmt& stmt, GemmAxis axis, const OperandFacts& of_a,
                 const OperandFacts& of_b, Context& context) {
  const Gemm& gemm = *stmt.as<Gemm>();
  // Along m, the micro-kernel computes the transpose of c, from those of b and of a.
  const bool swapped = axis == GemmAxis::M;
  const auto matrix = [&](const Region& region, bool transposed) {
    return Matrix{kernel.buffer(region.buffer), region, transposed != swapped};
  };
  const Matrix a = matrix(gemm.a, gemm.transpose_a);
  const Matrix b = matrix(gemm.b, gemm.transpose_b);
  const Matrix c = matrix(gemm.c, false);

  // Along k, a register holds the partial sums of one element, and each column has a pointer.
  const bool dots = axis == GemmAxis::K;
  const int registers = context.target.vector_registers;
  const int64_t columns_a_register = dots ? 1 : lanes_of(context.target);
  const Piece whole{swapped ? gemm.n() : gemm.m(),
                    ceil_div(swapped ? gemm.m() : gemm.n(), columns_a_register)};
  const Piece block = choose_block(whole, context.target, dots ? kMostRows : registers);
  context.note(stmt.location, "the gemm's vectors lie along ",
               dots      ? "k"
               : swapped ? "m"
                         : "n",
               ", and its micro-kernel keeps ", block.rows, " x ", block.width, " of them");

  const Expr& m_end = of_a.ends.at(1 - gemm.k_of_a());
  const Expr& n_end = of_b.ends.at(1 - gemm.k_of_b());
  const Expr& row_end = swapped ? n_end : m_end;
  const Expr& column_end = swapped ? m_end : n_end;
  const Expr depth = minimum(of_a.ends.at(gemm.k_of_a()), of_b.ends.at(gemm.k_of_b()));
  const Expr stays_normal = of_a.lowest_bit && of_b.lowest_bit
                                ? at_most(kLowestNormalBit, of_a.lowest_bit + of_b.lowest_bit)
                                : boolean(false);

  const auto strip = [&](const Expr& column, int64_t width) {
    return in_pieces(kernel, "group", whole.rows, block.rows, [&](const Expr& row, int64_t rows) {
      Exprs arguments;
      c.pass(arguments, row, column);
      (swapped ? b : a).pass(arguments, row, 0);
      (swapped ? a : b).pass(arguments, 0, column);
      arguments.insert(arguments.end(), {depth, stays_normal});
      return when(less(row, row_end),
                  {evaluate(dots ? "multiply_dots" : "multiply_block", std::move(arguments),
                            {rows, width, gemm.clear ? 1 : 0})});
    });
  };
  const auto trimmed_strip = [&](const Expr& first, int64_t width) {
    const Expr column = first * columns_a_register;
    Block loops = strip(column, width);
    if (!dots && width >= kWidthWorthHalving && !column_end.constant()) {
      const Expr fits_half = at_most(column_end, column + width / 2 * columns_a_register);
      loops = {{If{fits_half, strip(column, width / 2), std::move(loops)}}};
    }
    return when(less(column, column_end), std::move(loops));
  };
  const Expr is_trimmed = either(less(m_end, gemm.m()), less(n_end, gemm.n()));
  return joined(
      {when(both(boolean(gemm.clear), is_trimmed), {{Fill{gemm.c, zero(kernel.dtype(gemm.c))}}}),
       in_pieces(kernel, "strip", whole.width, block.width, trimmed_strip)});
}

}  // namespace tlt::cpu
