#include "families/gemm/tuning.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "jit/configurations.h"
#include "kernels/gemm.h"
#include "kernels/grouped.h"
#include "support/arithmetic.h"

namespace tlt::jit {
namespace {

using Shapes = std::vector<Configuration>;
using Values = SearchSpace::Values;

/// wgmma takes 64 rows at least, but as few as 8 columns. So a product with this many rows or fewer
/// is transposed.
constexpr int kFewColumns = 32;

constexpr auto gemm = tile_of;

/// Each product of a gated pair takes half of a GPU tile's columns.
bool is_pair(const Problem& problem) { return problem.elaborate && !is_float8(problem.dtype); }

/// With few rows, b is streamed from memory, so its tile is long whichever way b is contiguous.
/// The largest tiles about fill 512 KB of second-level cache.
Shapes cpu_gemms() {
  return {
      gemm(256, 256, 128, 1), gemm(128, 256, 128, 1), gemm(256, 64, 128, 1), gemm(64, 256, 128, 1),
      gemm(64, 64, 64, 1),    gemm(32, 256, 128, 1),  gemm(16, 256, 16, 1),  gemm(16, 48, 256, 1),
      gemm(8, 256, 16, 1),    gemm(8, 48, 256, 1),    gemm(4, 768, 16, 1),   gemm(4, 256, 16, 1),
      gemm(4, 48, 256, 1),    gemm(1, 768, 16, 1),    gemm(1, 256, 16, 1),   gemm(1, 48, 256, 1)};
}

Shapes warpgroup_gemms(const Problem& problem) {
  if (problem.n <= kFewColumns) {
    const int columns = problem.n <= 16 && !is_pair(problem) ? 16 : kFewColumns;
    return {gemm(64, columns, 256, 128), gemm(64, columns, 128, 128)};
  }
  // The compiler turns a gemm whose rows wgmma could take only as its columns.
  const bool turns = !problem.is_upright && !problem.elaborate;
  // A thread's results. More would leave no room for a tile of a bias, or for a second product.
  const int most_in_tall = is_float8(problem.dtype) || problem.elaborate ? 128 : turns ? 160 : 144;
  Shapes shapes;
  for (const auto& [m, threads] :
       {std::pair{256, 256}, {192, 384}, {128, 256}, {128, 128}, {64, 128}}) {
    // So many widths let some tile fill the last wave of almost any shape.
    for (const int n : {256, 240, 224, 208, 192, 176, 160, 144, 128, 112, 96, 80, 64, 48}) {
      if (m * n > (m < 256 ? 128 : most_in_tall) * threads) continue;
      if (n % 32 != 0 && (problem.elaborate || (m == 128 && threads == 128))) continue;
      if (problem.elaborate && threads > 256) continue;  // With two, three warpgroups spill.
      for (const int k : {64, 128}) {
        if (k > 64 && m + n > 256) continue;  // Only a small tile's steps are too short.
        if (n >= 64) shapes.push_back(gemm(m, n, k, threads));
        if (turns && n % 64 != 0) shapes.push_back(gemm(n, m, k, threads));
      }
    }
  }
  return shapes;
}

/// With 64 x 64 results, a warp's loads from shared memory take half as long as its products.
Shapes mma_gemms() {
  return {gemm(128, 256, 64, 256), gemm(256, 128, 64, 256), gemm(128, 128, 64, 128),
          gemm(128, 128, 32, 128), gemm(128, 64, 64, 128),  gemm(64, 64, 64, 128),
          gemm(16, 64, 128, 128)};
}

/// For AMD. A step's two operands must fit its 64 KB of shared memory, or the estimate drops them.
/// Four warps have a SIMD each, and so 256 AGPRs for the accumulator. The small tiles take more of
/// k in a step, to keep as many bytes in flight.
Shapes mfma_gemms() {
  return {gemm(256, 256, 64, 256), gemm(256, 224, 64, 256), gemm(256, 192, 64, 256),
          gemm(256, 128, 64, 256), gemm(128, 128, 64, 256), gemm(128, 64, 64, 256),
          gemm(64, 64, 128, 256),  gemm(16, 64, 256, 256),  gemm(16, 16, 256, 64)};
}

/// Without AGPRs a wave has room for 64 x 64 results. More waves share the loads of a larger tile.
/// Faster instructions take more of k in its step, which then lasts as long.
Shapes wmma_gemms(const Target& target) {
  const int depth = 1024 / target.matrix_instructions.front().cycles;
  return {gemm(256, 256, depth, 512), gemm(256, 128, 64, 256), gemm(128, 256, 64, 256),
          gemm(128, 128, 64, 128),    gemm(128, 128, 64, 256), gemm(128, 64, 64, 256),
          gemm(64, 64, 64, 128),      gemm(16, 64, 128, 128),  gemm(16, 16, 256, 32)};
}

/// Splitting pays only while processors would stand idle. Tiles that fill just over half of them
/// fill two waves in three parts.
Values split_counts(const Configuration& tile, const Problem& problem, int processors) {
  constexpr int64_t kShortestShare = 512;  // Of k.
  const auto filling = [&](int64_t waves) {
    const int64_t parts = waves * processors / problem.batch / ceil_div(problem.m, tile.block_m) /
                          ceil_div(problem.n, tile.block_n);
    return static_cast<int>(std::min({parts, problem.k / kShortestShare, int64_t{kMostSplits}}));
  };
  if (filling(1) > 1) return {1, filling(1)};
  return filling(2) > 2 ? Values{1, filling(2)} : Values{1};
}

/// TMA moves a row of 128 bytes as fast as a shorter one, and is slower still over rows that the
/// tensor lacks. The factors are fitted to an H100's timings.
void add_slow_copies(Habits& habits, const Problem& problem, const Configuration& tile) {
  constexpr int64_t kRowBytes = 128;
  const int64_t element = size_in_bytes(problem.dtype);
  const auto further_rows = [&](int64_t bytes) {  // For each that a whole panel would take.
    return static_cast<double>(kRowBytes) / static_cast<double>(std::gcd(bytes, kRowBytes)) - 1;
  };
  const auto depth = static_cast<double>(tile.block_k * element) / kRowBytes;
  const auto lacking = static_cast<double>(std::max<int64_t>(tile.block_m - problem.m, 0));
  habits.slow_load_cycles = 5 * lacking * depth;
  if (!problem.variant)
    habits.slow_load_cycles +=
        2 * further_rows(tile.block_n * element) * tile.block_n * depth / tile.cluster_y;
  const int64_t stored = tile.block_m % 64 == 0 ? tile.block_n : 16;  // A warp's part of a row.
  habits.store_slowdown = tile.splits > 1 ? 1.5 * (1 + 0.08 * further_rows(4 * stored))
                                          : 1 + 0.08 * further_rows(2 * stored);
}

/// Where threads add up each step's product, two warpgroups hide that best in long steps. The
/// factors are fitted to an H100's timings.
double share_of_long_steps(const Configuration& tile) {
  if (tile.threads != 256 || tile.block_m != 128 || tile.block_n * tile.block_k < 256 * 128)
    return 1;
  return strip_count(tile) > 1 ? 0.92 : 0.87;
}

/// Neighbouring blocks should share the larger operand. Where groups cut the rows, a band that
/// spans several would read the b of each.
int band_for(const Configuration& tile, const Problem& problem, bool cuts_rows) {
  constexpr int kWidest = 16;
  constexpr int kFewColumnTiles = 12;  // A wave of whole rows of so many is about square.
  if (cuts_rows)
    return static_cast<int>(
        next_power_of_two(std::clamp<int64_t>(ceil_div(problem.m, tile.block_m), 1, kWidest)));
  const int64_t across = ceil_div(problem.n, tile.block_n);
  return problem.m > problem.n && across > 1 && across <= kFewColumnTiles ? 1 : kWidest;
}

/// Tiles above one another can form a cluster only if they read the same part of b.
void offer_loading(SearchSpace& space, bool cuts_rows) {
  const Problem problem = space.problem;
  const bool plain = problem.is_plain();
  if (space.target.platform == Platform::Hip)
    return space.offer_for_amd([](const Configuration& tile) { return tile.block_m >= 64; });
  if (!space.target.tensor_copies)
    return space.offer_for_mma(plain ? Values{4, 3, 2} : Values{2, 1});
  space.offer("stages", [=](const auto&) { return plain ? Values{8, 7, 6, 5, 4, 3} : Values{2}; });
  space.offer("band", [=](const auto& tile) { return Values{band_for(tile, problem, cuts_rows)}; });
  space.offer("occupancy",
              [=](const auto& tile) { return one_or_two(plain && tile.threads == 128); });
  space.offer("cluster_x",
              [=](const auto& tile) { return one_or_two(plain && problem.n > tile.block_n); });
  space.offer("cluster_y", [=](const auto& tile) {
    return one_or_two(plain && !cuts_rows && tile.cluster_x == 1 && problem.m > tile.block_m);
  });
}

class TunableGemm final : public Tunable {
 public:
  TunableGemm() : Tunable(kernels::gemm::Gemm{}, "b_transposed", "two_sums") {}

  [[nodiscard]] Shapes tile_shapes(const Problem& problem, const Target& target) const override {
    if (target.platform == Platform::Cpu) return cpu_gemms();
    Shapes shapes = !problem.is_plain()
                        ? Shapes{gemm(128, 128, 32, 256), gemm(64, 64, 32, 4 * target.lanes)}
                    : target.warpgroup_gemm             ? warpgroup_gemms(problem)
                    : target.platform == Platform::Cuda ? mma_gemms()
                    : target.agprs > 0                  ? mfma_gemms()
                                                        : wmma_gemms(target);
    for (Configuration& shape : shapes) {
      // A step takes the same bytes.
      if (is_float8(target.multiplied_as(problem.dtype))) shape.block_k *= 2;
      if (is_pair(problem)) shape.block_n /= 2;
    }
    // Two accumulators of AMD's small MFMA would spill.
    const int multiple = target.platform == Platform::Hip && is_pair(problem) ? 32 : 16;
    std::erase_if(shapes, [&](const Configuration& shape) {
      return shape.block_n % 16 != 0 || (shape.block_n > multiple && shape.block_n % multiple != 0);
    });
    return shapes;
  }

  void offer(SearchSpace& space) const override {
    const Problem problem = space.problem;
    space.offer("splits", [=, processors = space.processors](const Configuration& tile) {
      return split_counts(tile, problem, processors);
    });
    offer_loading(space, false);
  }

  [[nodiscard]] std::map<std::string, int64_t> values(const Problem& problem,
                                                      const Configuration& tile,
                                                      const Target& target) const override {
    const bool is_narrow = is_float8(problem.dtype);
    return {{"dtype", static_cast<int64_t>(target.multiplied_as(problem.dtype))},
            {"batch", problem.batch},
            {"m", problem.m},
            {"n", problem.n},
            {"k", problem.k},
            {"out_dtype", static_cast<int64_t>(is_narrow ? DType::BFloat16 : problem.dtype)},
            {"strip_count", is_narrow && problem.elaborate ? strip_count(tile) : 1},
            {is_narrow ? "promotes" : "has_up", problem.elaborate}};
  }

  /// On Hopper each step's gemm overlaps the next, and so keeps its slot for one more step.
  [[nodiscard]] Habits habits(const Problem& problem, const Configuration& tile,
                              const Target& target) const override {
    const int rows = tile.block_m + (problem.variant ? tile.block_n : tile.block_k);
    Habits habits{.busy_slots = target.warpgroup_gemm ? 2 : 1,
                  .missed_rows = static_cast<double>(rows)};
    if (target.tensor_copies && problem.is_plain()) {
      habits.only_accumulates = !problem.elaborate;
      add_slow_copies(habits, problem, tile);
      if (problem.elaborate && is_float8(problem.dtype))
        habits.slowdown = share_of_long_steps(tile);
    }
    const auto count = [&](int64_t size, int side, bool is_summed) {
      const double tiles = static_cast<double>(std::max<int64_t>(size, 1)) / side;
      habits.mean_filling *= tiles / std::ceil(tiles);
      habits.most_filling *= is_summed ? tiles / std::ceil(tiles) : std::min(tiles, 1.0);
    };
    count(problem.m, tile.block_m, false);
    count(problem.n, tile.block_n, false);
    count(problem.k, tile.block_k, true);
    return habits;
  }

  /// wgmma adds up k in one order, whatever the tile. An 8-bit sum may be promoted after each step.
  [[nodiscard]] bool sum_alike(const Configuration& one, const Configuration& other,
                               const Task& task) const override {
    if (!task.target->warpgroup_gemm || !task.problem.is_plain()) return one == other;
    return is_half(task.problem.dtype) || one.block_k == other.block_k;
  }
};

// Never destroyed, since other threads may call while the process exits.
const Tunable& instance = *new TunableGemm;

/// It has a plain product's tiles, and is estimated as one.
class TunableGrouped final : public Tunable {
 public:
  TunableGrouped(const auto& call, bool cuts_rows)
      : Tunable(call, "b_transposed", "two_sums"), cuts_rows_(cuts_rows) {
    parsed = instance.parsed;
  }

  [[nodiscard]] Shapes tile_shapes(const Problem& problem, const Target& target) const override {
    return instance.tile_shapes(problem, target);
  }

  void offer(SearchSpace& space) const override { offer_loading(space, cuts_rows_); }

  /// An uneven run leaves half of its last tile empty, on average.
  [[nodiscard]] std::map<std::string, int64_t> values(const Problem& problem,
                                                      const Configuration& tile,
                                                      const Target& target) const override {
    Problem even = problem;
    if (cuts_rows_) {
      const int64_t rows = std::max<int64_t>(problem.m + tile.block_m / 2, tile.block_m);
      even.batch =
          ceil_div(problem.batch * rows, round_up(std::max<int64_t>(problem.m, 1), tile.block_m));
    }
    return instance.values(even, tile, target);
  }

  [[nodiscard]] Habits habits(const Problem& problem, const Configuration& tile,
                              const Target& target) const override {
    if (!cuts_rows_ || !target.tensor_copies) return instance.habits(problem, tile, target);
    Problem whole = problem;
    whole.m *= problem.batch;  // Tiles read on.
    Habits habits = instance.habits(whole, tile, target);
    // Fitted to an H100's timings. Each group brings a new b from memory, which favours tiles that
    // load less for each product, and which holds up both blocks of a cluster.
    habits.slowdown =
        (1 + 8.5 / tile.block_m + 8.5 / tile.block_n) * (tile.cluster_x > 1 ? 1.02 : 1);
    return habits;
  }

  [[nodiscard]] bool sum_alike(const Configuration& one, const Configuration& other,
                               const Task& task) const override {
    return !cuts_rows_ || instance.sum_alike(one, other, task);
  }

 private:
  bool cuts_rows_;  ///< Otherwise the groups cut the sum.
};

const Tunable& grouped_rows = *new TunableGrouped(kernels::grouped::GroupedGemm{}, true);
const Tunable& grouped_sums = *new TunableGrouped(kernels::grouped::GroupedSums{}, false);

}  // namespace

const Tunable& tunable_gemm() { return instance; }
const Tunable& tunable_grouped_gemm() { return grouped_rows; }
const Tunable& tunable_grouped_sums() { return grouped_sums; }

int strip_count(const Configuration& tile) {
  constexpr int kMostResults = 96;  // Of each thread, beside as many of a step.
  return tile.block_n % 32 == 0 && tile.block_m * tile.block_n > kMostResults * tile.threads ? 2
                                                                                             : 1;
}

bool prefers_transpose(const Problem& problem, const Target& target) {
  if (is_float8(problem.dtype) && is_batch_invariant()) return false;  // Scales would trade places.
  return target.warpgroup_gemm && problem.is_plain() && problem.m <= kFewColumns &&
         problem.n > kFewColumns;
}

}  // namespace tlt::jit
