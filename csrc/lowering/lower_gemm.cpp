// A gemm on fragments becomes a matrix instruction for each of the warp's tiles.
// passes/layouts/gemm_plans.h says how their registers are numbered.
#include <utility>

#include "lowering/lower.h"
#include "passes/layouts/gemm_plans.h"

namespace tlt {
namespace {

/// The registers of an operand's tile: number `tile` along m or n, and number `k` in the slice.
Expr operand_address(const Kernel& kernel, const Region& slice, const Layout& instruction,
                     int64_t tiles, const Expr& tile, const Expr& k) {
  const Layout& layout = *kernel.buffer(slice.buffer).layout;
  const Expr first = position_on(Axis::Register, layout, slice.indices({0, 0}));
  return address(slice.buffer, first + tile * (layout.size(Axis::Register) / tiles) +
                                   k * instruction.size(Axis::Register));
}

}  // namespace

Block lower_gemm(const Gemm& gemm, Threads& threads) {
  const MatrixInstruction& row = instruction_of(*gemm.plan, threads.target);
  const int64_t m_tiles = gemm.m() / gemm.plan->warps_m / row.m();
  const int64_t n_tiles = gemm.n() / gemm.plan->warps_n / row.n();
  const int64_t results = row.c.size(Axis::Register);
  const Buffer& c = threads.kernel.buffer(gemm.c.buffer);

  Block block;
  if (gemm.clear)
    block =
        assign_registers(threads, c, 0, m_tiles * n_tiles * results, [](const Expr&) { return 0; });
  // With k outermost, neighbouring instructions never wait for one another's result.
  append(block, threads.unrolled("k_tile", gemm.k() / row.k(), [&](const Expr& k) {
    return threads.unrolled("n_tile", n_tiles, [&](const Expr& n) {
      return threads.unrolled("m_tile", m_tiles, [&](const Expr& m) -> Block {
        Exprs arguments{address(c.name, (m * n_tiles + n) * results),
                        operand_address(threads.kernel, gemm.a, row.a, m_tiles, m, k),
                        operand_address(threads.kernel, gemm.b, row.b, n_tiles, n, k)};
        if (row.swapped) std::swap(arguments[1], arguments[2]);
        return {evaluate(row.name, std::move(arguments))};
      });
    });
  }));
  return block;
}

}  // namespace tlt
