// A gemm on fragments becomes a matrix instruction for each of the warp's tiles.
// passes/layouts/gemm_plans.h says how their registers are numbered.
#include <utility>

#include "lowering/lower.h"
#include "passes/layouts/gemm_plans.h"

namespace tlt {
namespace {

/// A warp's `tiles` of one operand, along m or n.
class OperandTiles {
 public:
  OperandTiles(const Region& slice, const Layout& one_tile, int64_t tiles,
               const MatrixInstruction& row, Threads& threads)
      : threads_(threads),
        slice_(slice),
        fragment_(threads.kernel.buffer(slice.buffer)),
        tiles_(tiles),
        issued_(as_issued(one_tile, row).size(Axis::Register)),
        held_(as_issued(*fragment_.layout, row).same_threads(*fragment_.layout)
                  ? issued_
                  : one_tile.size(Axis::Register)) {
    if (held_ < issued_)
      joined_ =
          &threads.add_registers(slice.buffer + "_joined", fragment_.dtype(), tiles * issued_);
  }

  /// What must come before the instructions for number `k` of the slice.
  [[nodiscard]] Block prepare(const Expr& k) const {
    if (joined_ == nullptr) return {};
    return threads_.unrolled("tile", tiles_, [&](const Expr& tile) -> Block {
      return {evaluate("join_halves", {issued(tile, k), held(tile, k)}, {held_})};
    });
  }

  [[nodiscard]] Expr issued(const Expr& tile, const Expr& k) const {
    return joined_ != nullptr ? address(joined_->name, tile * issued_) : held(tile, k);
  }

 private:
  [[nodiscard]] Expr held(const Expr& tile, const Expr& k) const {
    const Layout& layout = *fragment_.layout;
    const Expr first = position_on(Axis::Register, layout, slice_.indices({0, 0}));
    return address(fragment_.name,
                   first + tile * (layout.size(Axis::Register) / tiles_) + k * held_);
  }

  Threads& threads_;
  const Region& slice_;
  const Buffer& fragment_;
  int64_t tiles_;
  int64_t issued_;  ///< The registers of one tile, as the instruction takes it.
  int64_t held_;    ///< Those in the fragment.
  const Buffer* joined_ = nullptr;
};

}  // namespace

Block lower_gemm(const Gemm& gemm, Threads& threads) {
  const MatrixInstruction& row = instruction_of(*gemm.plan, threads.target);
  const std::string& wrapper = gemm.tf32 && !row.tf32_name.empty() ? row.tf32_name : row.name;
  const int64_t m_tiles = gemm.m() / gemm.plan->warps_m / row.m();
  const int64_t n_tiles = gemm.n() / gemm.plan->warps_n / row.n();
  const int64_t results = row.c.size(Axis::Register);
  const Buffer& c = threads.kernel.buffer(gemm.c.buffer);
  const OperandTiles a(gemm.a, row.a, m_tiles, row, threads);
  const OperandTiles b(gemm.b, row.b, n_tiles, row, threads);

  Block block;
  if (gemm.clear)
    block =
        assign_registers(threads, c, 0, m_tiles * n_tiles * results, [](const Expr&) { return 0; });
  // With k outermost, neighbouring instructions never wait for one another's result.
  append(block, threads.unrolled("k_tile", gemm.k() / row.k(), [&](const Expr& k) {
    const auto multiply = [&](const Expr& m, const Expr& n) -> Block {
      Exprs arguments{address(c.name, (m * n_tiles + n) * results), a.issued(m, k), b.issued(n, k)};
      if (row.swapped) std::swap(arguments[1], arguments[2]);
      return {evaluate(wrapper, std::move(arguments))};
    };
    const Block products = threads.unrolled("n_tile", n_tiles, [&](const Expr& n) {
      return threads.unrolled("m_tile", m_tiles, [&](const Expr& m) { return multiply(m, n); });
    });
    return joined({a.prepare(k), b.prepare(k), products});
  }));
  return block;
}

}  // namespace tlt
