#include "families/gemm/four_bits.h"

#include "families/gemm/tuning.h"
#include "families/gemm/weight_tiles.h"
#include "kernels/gemm_4bit.h"
#include "kernels/splits.h"
#include "support/error.h"

namespace tlt::jit {
namespace {

using kernels::gemm_4bit::kInWord;
using kernels::gemm_4bit::kMostParts;
using kernels::gemm_4bit::kRun;
using Shapes = std::vector<Configuration>;

constexpr int kUsualGroup = 128;
constexpr int64_t kWholeRow = int64_t{1} << 30;  ///< The group size, where a row has one scale.

/// Only an asynchronous gemm leaves the threads free to widen the next part.
int parts_of(const Configuration& tile, const Target& target) {
  constexpr int kDeepest = 128;
  return target.warpgroup_gemm ? std::clamp(tile.block_k / kDeepest, 2, kMostParts) : 1;
}

/// The rows that a tile should have. Runs are uneven.
int64_t rows_of(const Problem& problem) { return problem.elaborate ? 2 * problem.m : problem.m; }

/// With so few rows, the time goes to loading and widening the weights.
bool has_few_rows(const Problem& problem, const Target& target) {
  constexpr int kMostRows = 32;
  return target.warpgroup_gemm && problem.is_plain() && rows_of(problem) <= kMostRows;
}

/// The weights are wgmma's left operand, so each warpgroup takes 64 of their rows at a time.
Shapes warpgroup_tiles(const Problem& problem, const Target& target) {
  if (has_few_rows(problem, target)) {
    const int least = problem.elaborate ? 16 : 8;
    const int rows = std::max(static_cast<int>(next_power_of_two(rows_of(problem))), least);
    Shapes shapes{tile_of(rows, 128, 256, 256), tile_of(rows, 64, 256, 128)};
    if (!problem.variant && rows <= 16) shapes.push_back(tile_of(rows, 128, 256, 128));
    return shapes;
  }
  return {tile_of(256, 128, 64, 256),  tile_of(192, 128, 128, 256), tile_of(128, 256, 128, 256),
          tile_of(128, 128, 128, 256), tile_of(64, 128, 256, 256),  tile_of(64, 64, 256, 128)};
}

/// Widening needs many warps on each processor to hide its latencies. On an H100 that is worth a
/// tenth, even where it takes a split.
void offer_for_few_rows(SearchSpace& space) {
  using Values = SearchSpace::Values;
  constexpr int kShortestShare = 2;  // In steps.
  const Problem problem = space.problem;
  space.offer("splits", [=](const Configuration& tile) {
    Values counts{1};
    for (const int count : {2, 3, 4, 8}) {
      if (!problem.elaborate && count * kShortestShare * tile.block_k <= problem.k)
        counts.push_back(count);
    }
    return counts;
  });
  space.offer("occupancy", [](const auto& tile) {
    return tile.block_n == 64 ? Values{3, 2} : tile.threads == 128 ? Values{2} : Values{2, 1};
  });
  space.offer("stages", [](const auto& tile) {
    return tile.threads == 128 && tile.block_n * tile.occupancy > 128 ? Values{3, 2} : Values{4, 3};
  });
  for (const char* knob : {"cluster_x", "cluster_y"})
    space.offer(knob, [](const auto&) { return Values{1}; });
  space.offer("band", [](const auto& tile) { return Values{tile.band}; });
}

/// Its Problem's variant has groups of under 128 weights.
class TunableFourBits final : public TunableWeights {
 public:
  TunableFourBits() : TunableWeights(kernels::gemm_4bit::Gemm4Bit{}, "small_groups") {}

  /// Warps divide the weights, so that each is widened once for all of a tile's rows.
  [[nodiscard]] Shapes tile_shapes(const Problem& problem, const Target& target) const override {
    if (target.platform == Platform::Cpu) {
      return {tile_of(256, 64, 128, 1), tile_of(64, 64, 128, 1), tile_of(8, 64, 256, 1)};
    }
    const int threads = 4 * target.lanes;
    if (!problem.is_plain()) return {tile_of(32, 64, 64, threads)};
    if (target.warpgroup_gemm) return warpgroup_tiles(problem, target);
    Shapes shapes{tile_of(128, 128, 64, 2 * threads), tile_of(64, 64, 64, threads),
                  tile_of(16, 64, 128, threads)};
    // CDNA rounds to bfloat16 in software, which only many rows pay for.
    if (target.agprs > 0) shapes.insert(shapes.begin(), tile_of(256, 256, 32, 2 * threads));
    return shapes;
  }

  [[nodiscard]] std::map<std::string, int64_t> values(const Problem& problem,
                                                      const Configuration& tile,
                                                      const Target& target) const override {
    const int group_size = problem.variant ? kRun : kUsualGroup;
    std::map<std::string, int64_t> values = TunableWeights::values(problem, tile, target);
    values.insert({{"scale_dtype", static_cast<int64_t>(problem.dtype)},
                   {"has_zeros", 1},
                   {"group_size", group_size},
                   {"words", problem.k / kInWord},
                   {"scale_rows", problem.k / group_size},
                   {"parts", parts_of(tile, target)}});
    return values;
  }

  void offer(SearchSpace& space) const override {
    has_few_rows(space.problem, space.target) ? offer_for_few_rows(space)
                                              : TunableWeights::offer(space);
  }

  /// Fitted to an H100's timings. A block may start before the kernel ahead has ended, so it can
  /// find its processor full even where others stay idle.
  [[nodiscard]] Habits habits(const Problem& problem, const Configuration& tile,
                              const Target& target) const override {
    Habits habits = TunableWeights::habits(problem, tile, target);
    if (!has_few_rows(problem, target)) return habits;
    const int rows_at_once = tile.occupancy * tile.block_n;
    const double weights_a_cycle = tile.threads == 128 && rows_at_once > 128 ? 22.5
                                   : tile.occupancy == 2                     ? 21.5
                                                                             : 20;
    const double late_parts = tile.splits > kernels::splits::kParts ? 1.15 : 1;
    habits.fitted_step = late_parts * rows_at_once * tile.block_k / weights_a_cycle;
    return habits;
  }
};

const Tunable& tunable_four_bits = *new TunableFourBits;

}  // namespace

int64_t group_size_of(int64_t k, int64_t groups) {
  if (groups <= 1) return groups == 1 || k == 0 ? kWholeRow : 0;
  const int64_t size = std::max<int64_t>(next_power_of_two(ceil_div(k, groups)), kRun);
  return ceil_div(k, size) == groups ? size : 0;
}

void launch_gemm_4bit(const FourBitOperands& operands, Executor& executor) {
  const Target& target = *executor.device().target;
  const DType dtype = operands.x.dtype;
  kernels::gemm_4bit::Gemm4Bit call{
      .x = classified(operands.x),
      .codes = classified(operands.codes),
      .scales = classified(operands.scales),
      .zeros = operands.zeros.rank > 0 ? classified(operands.zeros) : Operand{},
      .offs = operands.offs,
      .out = classified_row_major(operands.out)};
  call.narrow_dtype = dtype == DType::Float16 ? dtype : DType::BFloat16;
  // MXFP4's bits go to a bfloat16 in fewer steps than to a float32, even one at a time.
  call.stays_narrow = call.scales.dtype == DType::UInt8
                          ? target.platform != Platform::Cpu && dtype == DType::BFloat16
                          : target.pair_arithmetic && is_half(dtype) && dtype == call.scales.dtype;
  call.group_size = group_size_of(call.x.sizes[2], call.scales.sizes[1]);
  const auto lies_in_rows = [](const Operand& operand) {
    return operand.known.aligned && operand.known.unit_dimension == 2;
  };
  const Problem problem{.program = &tunable_four_bits,
                        .dtype = dtype,
                        .k = call.x.sizes[2],
                        .aligned = lies_in_rows(call.x) && lies_in_rows(call.codes),
                        .variant = call.group_size < kUsualGroup};
  launch_tiles(call, problem, operands.bias, executor, [&](const Configuration& tile) {
    require(is_power_of_two(tile.block_k), "gemm_4bit: the tuned tile has block_k ", tile.block_k,
            ". Give a power of two.");
    call.parts = parts_of(tile, target);
  });
}

}  // namespace tlt::jit
