#include "backends/cpu/lower_gemms.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "backends/cpu/tiles.h"
#include "ir/visit.h"
#include "support/arithmetic.h"

namespace tlt::cpu {
namespace {

/// A piece of c: `rows` rows, of `width` vectors each.
struct Piece {
  int64_t rows = 1;
  int64_t width = 1;
};

/// One step of k takes as long as its multiply-adds, or as one of them from start to end.
/// Two issue in a cycle, and each takes four. Among equals, fewer loads are better.
double cycles_a_step(Piece block) {
  if (block.rows == 0 || block.width == 0) return 0;
  const auto sums = static_cast<double>(block.rows * block.width);
  const auto loads = static_cast<double>(block.rows + block.width);
  return std::max(sums / 2, 4.0) + loads / 8;
}

/// The block that covers `whole` soonest. It leaves registers for one row of the vector operand, a
/// broadcast scalar and a product.
Piece choose_block(Piece whole, int registers) {
  Piece best;
  double least = std::numeric_limits<double>::infinity();
  for (int64_t rows = 1; rows <= whole.rows && rows < registers; ++rows) {
    for (int64_t width = 1; width <= whole.width; ++width) {
      const int64_t sums = rows * width;
      if (sums > registers * 3 / 4 || sums + (rows > 1 ? width : 0) + 2 > registers) break;
      const auto strip = [&](int64_t strip_width) {
        return static_cast<double>(floor_div(whole.rows, rows)) *
                   cycles_a_step({rows, strip_width}) +
               cycles_a_step({whole.rows % rows, strip_width});
      };
      const double cycles = static_cast<double>(floor_div(whole.width, width)) * strip(width) +
                            strip(whole.width % width);
      if (cycles < least) std::tie(best, least) = std::pair(Piece{rows, width}, cycles);
    }
  }
  return best;
}

/// Covers `total` with a loop over pieces of `size`, and one piece for the rest.
Block in_pieces(Kernel& kernel, const std::string& hint, int64_t total, int64_t size,
                const std::function<Block(const Expr& start, int64_t size)>& piece) {
  Block block = for_each_step(kernel, hint, 0, total / size,
                              [&](const Expr& index) { return piece(index * size, size); });
  if (total % size != 0) append(block, piece(total - total % size, total % size));
  return block;
}

Block lower(Kernel& kernel, const Gemm& gemm, Context& context, const Location& location) {
  // Along m, the micro-kernel computes the transpose: a and b change places.
  const int along = inner_dimension(kernel, gemm.c);
  const Region& vectors = along == 1 ? gemm.b : gemm.a;
  const Region& scalars = along == 1 ? gemm.a : gemm.b;
  const int k_of_vectors = along == 1 ? gemm.k_of_b() : gemm.k_of_a();
  const int k_of_scalars = along == 1 ? gemm.k_of_a() : gemm.k_of_b();
  const auto stride = [&](const Region& tile, int dimension) {
    return stride_of(kernel.buffer(tile.buffer), dimension)->integer;
  };
  const int64_t c_row = stride(gemm.c, 1 - along);
  const int64_t scalar_row = stride(scalars, 1 - k_of_scalars);

  const int lanes = lanes_of(context.target);
  const Piece whole{gemm.c.shape()[1 - along], ceil_div(gemm.c.shape()[along], lanes)};
  const Piece block = choose_block(whole, context.target.vector_registers);
  context.note(location, "the micro-kernel holds ", block.rows, " x ", block.width, " vectors");
  return in_pieces(
      kernel, "strip", whole.width, block.width, [&](const Expr& first, int64_t width) {
        const Expr column = first * lanes;
        return in_pieces(
            kernel, "group", whole.rows, block.rows, [&](const Expr& row, int64_t rows) {
              return Block{evaluate(
                  "multiply_block",
                  {address(gemm.c.buffer, row * c_row + column),
                   address(scalars.buffer, row * scalar_row), address(vectors.buffer, column)},
                  {rows, width, gemm.k(), c_row, scalar_row, stride(scalars, k_of_scalars),
                   stride(vectors, k_of_vectors), gemm.clear ? 1 : 0})};
            });
      });
}

}  // namespace

void lower_gemms(Kernel& kernel, Context& context) {
  Block body = kernel.body;
  rewrite(body, [&](Stmt stmt) {
    const auto* gemm = stmt.as<Gemm>();
    return gemm ? lower(kernel, *gemm, context, stmt.location) : Block{std::move(stmt)};
  });
  kernel.body = std::move(body);
}

}  // namespace tlt::cpu
