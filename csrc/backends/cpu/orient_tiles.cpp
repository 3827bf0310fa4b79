#include <algorithm>
#include <limits>
#include <utility>

#include "backends/cpu/copy_lifetime.h"
#include "backends/cpu/passes.h"
#include "backends/cpu/sweep.h"
#include "backends/cpu/tiles.h"

namespace tlt::cpu {
namespace {

/// How often a loop is taken to run, where its bounds do not say.
constexpr int64_t kLikelyTrips = 16;
/// The search keeps the best that it has found after this many steps. Attention needs under 100.
constexpr int kMostSteps = 4000;

/// Branch and bound. An undecided tile costs nothing, so a partial cost is a lower bound.
class Search {
 public:
  Search(const Kernel& kernel, int lanes)
      : kernel_(kernel), lanes_(lanes), inner_(inner_dimensions(kernel)) {
    collect(kernel.body, 1);
    for (size_t tile = 0; tile < kernel.buffers.size(); ++tile) {
      if (kernel.buffers[tile].space != Space::Local) inner_[tile] = Sweep::kUndecided;
    }
  }

  std::vector<int> run() {
    decide_from(0, 0);
    return best_;
  }

  /// That of each gemm, in program order. Requires a run.
  [[nodiscard]] std::vector<GemmAxis> gemm_axes() const {
    std::vector<GemmAxis> axes;
    for (const size_t gemm : gemms_)
      axes.push_back(static_cast<GemmAxis>(sweeps_[gemm].first.cheapest(best_).axis));
    return axes;
  }

 private:
  void collect(const Block& block, double runs) {
    for (const Stmt& stmt : block) {
      Sweep sweep = sweep_of(stmt, kernel_, lanes_);
      if (const auto* copy = stmt.as<Copy>(); copy && sole_copy_into(kernel_, copy->target.buffer))
        copy_runs_[copy->target.buffer] = runs;
      if (stmt.as<Gemm>() != nullptr) {
        discount_twins(sweep, runs);
        gemms_.push_back(sweeps_.size());
      }
      if (!sweep.cycles.empty()) sweeps_.emplace_back(std::move(sweep), runs);
      const auto* loop = stmt.as<For>();
      const int64_t trips = loop ? (loop->end - loop->start).constant().value_or(kLikelyTrips) : 1;
      const double inner_runs = runs * static_cast<double>(std::clamp<int64_t>(trips, 1, 1024));
      for (const Block* inner : blocks_of(stmt)) collect(*inner, inner_runs);
    }
  }

  /// An operand's transposed twin is filled only as often as the operand is.
  void discount_twins(Sweep& gemm, double runs) const {
    for (Sweep::Access& access : gemm.accesses) {
      const auto found = copy_runs_.find(kernel_.buffers[access.buffer].name);
      if (found != copy_runs_.end()) access.penalty *= found->second / runs;
    }
  }

  [[nodiscard]] double cost() const {
    double total = 0;
    for (const auto& [sweep, runs] : sweeps_) total += runs * sweep.cheapest(inner_).cycles;
    return total;
  }

  void decide_from(size_t tile, double cost_so_far) {
    if (!best_.empty() && (cost_so_far >= best_cost_ || ++steps_ > kMostSteps)) return;
    while (tile < kernel_.buffers.size() && inner_[tile] != Sweep::kUndecided) ++tile;
    if (tile == kernel_.buffers.size()) {
      best_ = inner_;
      best_cost_ = cost_so_far;
      return;
    }
    std::vector<std::pair<double, int>> options;
    for (int dimension = kernel_.buffers[tile].rank() - 1; dimension >= 0; --dimension) {
      inner_[tile] = dimension;
      options.emplace_back(cost(), dimension);
    }
    std::ranges::stable_sort(options, {}, &std::pair<double, int>::first);
    for (const auto& [cycles, dimension] : options) {
      inner_[tile] = dimension;
      decide_from(tile + 1, cycles);
    }
    inner_[tile] = Sweep::kUndecided;
  }

  const Kernel& kernel_;
  int lanes_;
  std::vector<std::pair<Sweep, double>> sweeps_;  ///< With how often each runs.
  std::vector<size_t> gemms_;                     ///< Their places in `sweeps_`.
  std::map<std::string, double> copy_runs_;       ///< Of the tiles that one copy fills.
  std::vector<int> inner_;
  std::vector<int> best_;
  double best_cost_ = std::numeric_limits<double>::infinity();
  int steps_ = 0;
};

Block align_operands(Kernel& kernel, Stmt stmt, GemmAxis axis, Twins& twins, Context& context) {
  const int lanes = lanes_of(context.target);
  Block block;
  const auto align = [&](Region& operand, int depth_dimension) {
    const int wanted = axis == GemmAxis::K ? depth_dimension : 1 - depth_dimension;
    if (inner_dimension(kernel, operand) == wanted) return;
    context.note(stmt.location, "the gemm reads a transposed copy of `", operand.buffer, "`");
    Buffer& copy = kernel.add_buffer_like(operand, "_transposed", Space::Shared);
    lay_out(copy, wanted, lanes);
    if (sole_copy_into(kernel, operand.buffer) != nullptr) {
      twins.emplace(operand.buffer, copy.name);
    } else {
      block.push_back({Copy{operand, copy.whole()}});
    }
    operand = copy.whole();
  };
  Gemm& gemm = *stmt.as<Gemm>();
  if (axis != GemmAxis::N) align(gemm.a, gemm.k_of_a());
  if (axis != GemmAxis::M) align(gemm.b, gemm.k_of_b());
  block.push_back(std::move(stmt));
  return block;
}

}  // namespace

void orient_tiles(Kernel& kernel, Context& context) {
  Names operands;
  for (const Gemm* gemm : find_all<Gemm>(kernel.body))
    operands.insert({gemm->a.buffer, gemm->b.buffer, gemm->c.buffer});
  const int lanes = lanes_of(context.target);
  Search search(kernel, lanes);
  const std::vector<int> inner = search.run();
  for (size_t i = 0; i < kernel.buffers.size(); ++i) {
    Buffer& tile = kernel.buffers[i];
    if (holds_pairs(tile)) {
      if (inner[i] != inner_dimension(kernel, tile.whole())) interleave(tile, 1 - inner[i], lanes);
    } else if (tile.space != Space::Local) {
      lay_out(tile, inner[i], operands.contains(tile.name) ? lanes : 1);
    }
  }

  const std::vector<GemmAxis> axes = search.gemm_axes();
  auto axis = axes.begin();
  Twins twins;
  replace_all<Gemm>(kernel.body, [&](Stmt stmt) {
    return align_operands(kernel, std::move(stmt), *axis++, twins, context);
  });
  fill_twins(kernel, twins);
}

}  // namespace tlt::cpu
