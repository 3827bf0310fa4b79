#include "families/attention/tuning.h"

#include <algorithm>

#include "kernels/attention.h"
#include "kernels/attention_backward.h"
#include "support/arithmetic.h"

namespace tlt::jit {
namespace {

using Shapes = std::vector<Configuration>;
using Values = SearchSpace::Values;

constexpr int kMostColumns = 256;  // Of a GPU's accumulator.
/// With fewer queries than this, the keys are most likely a cache that has grown past them.
constexpr int64_t kFewestKeys = 1024;
constexpr int kMostParts = 6000;  // Of a score function, over all of a thread's scores.

Configuration attention(int m, int n, int threads) {
  return {.block_m = m, .block_n = n, .threads = threads};
}

bool has_wmma(const Target& target) {
  return target.platform == Platform::Hip && target.agprs == 0;
}

// ---- Tiles. `columns` is the wider of the head size and the value size. ----

Shapes cpu_forward(int columns) {
  Shapes shapes{attention(64, 64, 1), attention(8, 64, 1), attention(1, 64, 1)};
  if (columns <= 128) shapes.insert(shapes.begin(), attention(256, 128, 1));
  return shapes;
}

/// Two or three small blocks share a processor, and hide each other's starts and ends.
bool has_small_tiles(const Problem& problem, int columns, bool backward) {
  return problem.is_brief && problem.is_plain() &&
         columns <= (backward && problem.elaborate ? 64 : 128);
}

Shapes warpgroup_forward(const Problem& problem, const Configuration& sizes) {
  const int columns = std::max(sizes.block_k, sizes.block_v);
  if (!is_half(problem.dtype)) return {attention(64, columns <= kMostColumns ? 32 : 16, 128)};
  if (!problem.aligned || columns > kMostColumns)
    return {attention(64, columns <= 128 ? 64 : 32, 128)};
  if (has_small_tiles(problem, columns, false)) return {attention(64, 64, 128)};
  const bool is_wide = sizes.block_v > 128 || sizes.block_k > 192;
  Shapes shapes;
  for (const int queries : {192, 128, 64}) {
    // Its warpgroups would spill.
    if (queries == 192 && (columns > 128 || problem.function_parts > kMostParts / 64)) continue;
    for (const int keys : {128, 96, 80, 64}) {
      if (keys == 64 || (keys == 128 ? !is_wide : is_wide && !problem.elaborate))
        shapes.push_back(attention(queries, keys, 2 * queries));
    }
  }
  return shapes;
}

/// With 128 keys, or with so few that one kernel does all. See `Passes`.
Shapes wide_backward(const Problem& problem, const Configuration& sizes) {
  // 96 keys fit only as columns, of gemms whose rows are then a head's.
  const bool turns = std::max(sizes.block_k, sizes.block_v) <= 192 && sizes.block_k % 64 == 0 &&
                     sizes.block_v % 64 == 0;
  const Configuration several = attention(64, 128, 256);
  const Configuration one = attention(64, turns ? 96 : 64, 256);
  if (problem.is_upright) return {several};
  const bool gains = problem.elaborate && (turns || sizes.block_k + sizes.block_v > 320);
  return gains ? Shapes{one, several} : Shapes{several, one};
}

/// Two accumulators of `block_n` keys fill half of the registers. See also `passes_of`.
Shapes warpgroup_backward(const Problem& problem, const Configuration& sizes) {
  const int columns = std::max(sizes.block_k, sizes.block_v);
  if (!is_half(problem.dtype) && columns <= 64) return {attention(32, 128, 256)};
  if (!is_half(problem.dtype)) return {attention(16, columns <= 128 ? 64 : 32, 128)};
  if (columns > kMostColumns || (columns > 128 && !problem.aligned))
    return {attention(64, 64, 256)};
  if (has_small_tiles(problem, columns, true)) return {attention(64, 64, 128)};
  if (sizes.block_k + sizes.block_v > kMostColumns) return wide_backward(problem, sizes);
  if (columns > 64 || problem.elaborate || !problem.aligned) return {attention(64, 128, 256)};
  return {attention(128, 128, 256), attention(64, 128, 256)};
}

/// Each warp reads all of the keys and the values, so it takes 32 queries where its registers
/// allow.
Shapes mma_forward(const Problem& problem, int columns) {
  const int row_bytes = columns * size_in_bytes(problem.dtype);
  if (row_bytes > 1024) return {attention(16, 16, 64)};
  if (row_bytes > 256 || !problem.is_plain())
    return {attention(64, row_bytes <= 512 ? 32 : 16, 128)};
  const Configuration small = attention(64, 64, 128);
  return problem.elaborate && columns > 64
             ? Shapes{small}
             : Shapes{attention(128, 64, 128), attention(256, 64, 256), small};
}

Shapes mma_backward(const Problem& problem, int columns) {
  const int row_bytes = columns * size_in_bytes(problem.dtype);
  if (row_bytes > 512) return {attention(16, 16, 128)};
  if (row_bytes > 256 || !is_half(problem.dtype)) return {attention(16, 64, 256)};
  return {attention(columns <= 64 ? 64 : 32, 128, 256)};
}

Shapes mfma_forward(const Problem& problem, int columns, int lanes) {
  const int row_bytes = columns * size_in_bytes(problem.dtype);
  if (columns > kMostColumns) return {attention(64, row_bytes <= 1024 ? 32 : 16, 4 * lanes)};
  // Two waves share a SIMD's registers only if a mask and dropout leave room for both.
  const bool is_light = row_bytes <= 256 && problem.aligned;
  // FlexAttention has neither. Beside narrow heads its route fits half of the widest tile's keys.
  const bool is_roomy = !problem.elaborate || (problem.function_parts > 0 && row_bytes <= 128);
  const int keys = is_light && is_roomy ? 64 : row_bytes <= 512 ? 32 : 16;
  const Configuration small = attention(64, keys, 4 * lanes);
  if ((problem.elaborate && row_bytes > 512) || (!problem.aligned && row_bytes > 256))
    return {small};
  // A narrow head leaves registers for more keys, which share a step's barriers and addresses.
  const int wider =
      keys == 64 && row_bytes <= 128 && !problem.elaborate && is_half(problem.dtype) ? 2 : 1;
  return {attention(is_light ? 256 : 128, wider * keys, 8 * lanes), small};
}

Shapes mfma_backward(const Problem& problem, int columns, int lanes) {
  const int row_bytes = columns * size_in_bytes(problem.dtype);
  if (row_bytes <= 256 && is_half(problem.dtype)) return {attention(32, 128, 4 * lanes)};
  return {attention(16, row_bytes <= 512 ? 64 : 16, 4 * lanes)};
}

/// Without AGPRs a wave has registers for 16 queries. Where there are more waves than that needs,
/// they split the columns too, and trade their weights through shared memory.
Shapes wmma_forward(const Problem& problem, int columns) {
  if (!is_half(problem.dtype)) {
    if (columns > 128) return {attention(8, 16, 256)};
    return {columns <= 64 ? attention(64, 32, 256) : attention(64, 16, 512)};
  }
  if (columns > kMostColumns) return {attention(32, 16, 256)};
  const bool is_light = problem.aligned && !problem.elaborate;
  if (!problem.aligned) return {attention(64, 32, columns <= 128 ? 256 : 512)};
  if (columns > (is_light ? 192 : 128)) return {attention(128, 32, 512), attention(32, 32, 256)};
  const int keys = is_light && columns <= 128 ? 64 : 32;
  return {attention(256, keys, 512), attention(128, keys, 256), attention(16, 64, 128)};
}

/// A wave holds 16 keys, with as many of dK's and dV's columns as its registers allow.
Shapes wmma_backward(const Problem& problem, int columns) {
  if (!is_half(problem.dtype))
    return {columns <= 128 ? attention(16, columns <= 64 ? 32 : 16, 256) : attention(8, 16, 256)};
  if (columns > 128 || !problem.aligned) return {attention(16, 32, 256)};
  if (problem.elaborate) return {attention(16, 64, columns <= 64 ? 128 : 256)};
  return {attention(32, 128, columns <= 64 ? 256 : 512)};
}

/// A GPU's thread has a copy of the score function for each of its scores. A long function would
/// take the vendor's compiler half a minute, so it gets fewer keys in a step.
Shapes gpu_forward(const Problem& problem, const Configuration& sizes, const Target& target) {
  const int columns = std::max(sizes.block_k, sizes.block_v);
  Shapes shapes = target.warpgroup_gemm               ? warpgroup_forward(problem, sizes)
                  : target.platform == Platform::Cuda ? mma_forward(problem, columns)
                  : has_wmma(target) ? wmma_forward(problem, columns)
                                     : mfma_forward(problem, columns, target.lanes);
  const int64_t parts = problem.function_parts;
  for (Configuration& tile : shapes) {
    while (tile.block_n % 64 == 0 &&
           parts * tile.block_m * tile.block_n > kMostParts * tile.threads)
      tile.block_n /= 2;
  }
  return shapes;
}

/// Under batch invariance no sum is split, so few sequences leave most processors idle.
bool leaves_most_idle(const Problem& problem) {
  constexpr int64_t kFewBlocks = 64;
  return problem.is_invariant && problem.is_plain() && problem.m <= kFewQueries &&
         problem.batch <= kFewBlocks;
}

/// The blocks of a GPU that divide a result's columns. That changes none of wgmma's bits.
int value_parts(const Problem& problem, const Target& target, bool backward) {
  if (!backward && target.warpgroup_gemm && leaves_most_idle(problem))
    return problem.batch <= 32 ? 4 : 2;
  return problem.n > kMostColumns ? 2 : 1;
}

// ---- Knobs ----

/// Splitting pays only while processors would stand idle.
Values split_counts(const Configuration& tile, const Problem& problem, int processors) {
  const int64_t blocks = problem.batch * ceil_div(std::max<int64_t>(problem.n, 1), tile.block_v);
  const auto fill = static_cast<int>(std::min<int64_t>(processors / blocks, kMostSplits));
  return problem.m <= kFewQueries && fill > 1 && !problem.is_invariant ? Values{fill} : Values{1};
}

void offer_for_hopper(SearchSpace& space, bool backward) {
  const Problem problem = space.problem;
  const bool plain = problem.is_plain();
  // With a third place on each processor, some would get three blocks and others one.
  const bool decodes_in_pairs = !backward && problem.m <= kFewQueries && problem.is_brief &&
                                problem.batch <= 2 * int64_t{space.processors};
  space.offer("stages", [=](const Configuration& tile) {
    const bool crowded = !plain || std::max(tile.block_k, tile.block_v) > 128;
    const bool fits_two = plain && tile.block_k + tile.block_v <= 320;
    if (backward) return Values{fits_two || !is_half(problem.dtype) ? 2 : 1};
    if (problem.m > kFewQueries || crowded) return Values{2};
    if (decodes_in_pairs && std::max(tile.block_k, tile.block_v) <= 64) return Values{4, 2};
    return leaves_most_idle(problem) ? Values{3, 2} : Values{2, 3};
  });
  space.offer("occupancy", [=](const Configuration& tile) {
    if (tile.threads > 128) return Values{1};
    const int columns = std::max(tile.block_k, tile.block_v);
    if (has_small_tiles(problem, columns, backward))
      return columns <= 64 && !backward && !decodes_in_pairs ? Values{3, 2} : Values{2};
    // `mma.sync` leaves gaps that only a second block fills.
    const bool is_float32 = !is_half(problem.dtype) && problem.aligned;
    return is_float32 && !backward && columns <= 64 ? Values{2, 1} : one_or_two(plain && !backward);
  });
  if (backward) return;
  space.offer("held_operands", [=](const Configuration& tile) {
    if (!plain) return Values{0};
    // A narrow tile's reads are too few to be worth the wait before the loop.
    return tile.block_k > 64 && problem.m > kFewQueries && !problem.is_brief ? Values{1, 0}
                                                                             : Values{0, 1};
  });
  // A cluster's blocks run in step, so all must walk the same keys.
  const bool in_step = plain && !problem.variant && !problem.elaborate && !problem.is_brief;
  // TMA is slow on rows that end within a sector of 32 bytes. In a cluster it takes half of them.
  const bool splits_sectors = problem.k % 16 != 0 || problem.n % 16 != 0;
  space.offer("cluster_x", [=](const Configuration& tile) {
    if (!in_step || problem.m <= tile.block_m) return Values{1};
    return splits_sectors ? Values{2, 1} : Values{1, 2};
  });
}

class TunableAttention final : public Tunable {
 public:
  TunableAttention(const auto& call, bool backward)
      : Tunable(call, "causal", "mask_or_dropout"), backward_(backward) {
    has_fixed_widths = true;
  }

  [[nodiscard]] Shapes tile_shapes(const Problem& problem, const Target& target) const override {
    Configuration sizes;
    complete(sizes, problem, target);
    const int columns = std::max(sizes.block_k, sizes.block_v);
    if (target.platform == Platform::Cpu)
      return backward_ ? Shapes{attention(64, 64, 1)} : cpu_forward(columns);
    if (!backward_) return gpu_forward(problem, sizes, target);
    if (target.warpgroup_gemm) return warpgroup_backward(problem, sizes);
    if (target.platform == Platform::Cuda) return mma_backward(problem, columns);
    if (has_wmma(target)) return wmma_backward(problem, columns);
    return mfma_backward(problem, columns, target.lanes);
  }

  void offer(SearchSpace& space) const override {
    if (!backward_) {
      space.offer("splits", [problem = space.problem, count = space.processors](const auto& tile) {
        return split_counts(tile, problem, count);
      });
    }
    if (space.target.tensor_copies) return offer_for_hopper(space, backward_);
    if (space.target.platform == Platform::Cuda) return space.offer_for_mma({2, 1});
    space.offer_for_amd([](const Configuration& tile) {
      return std::max(tile.block_m, tile.block_n) * 2 >= tile.threads;
    });
  }

  /// `block_k` is the head size rounded up, and `block_v` the value size or one block's part of it.
  void complete(Configuration& tile, const Problem& problem, const Target& target) const override {
    const bool on_cpu = target.platform == Platform::Cpu;
    const auto padded = [&](int64_t size) {
      // A brief forward waits for TMA, which is slow on a narrow panel that the rows do not fill.
      const bool widens =
          problem.is_brief && !backward_ && size > 64 && size % 32 != 0 && size < 128;
      const int64_t multiple = on_cpu ? 1 : widens ? 64 : 32;
      return static_cast<int>(round_up(std::max<int64_t>(size, 1), multiple));
    };
    tile.block_k = padded(problem.k);
    tile.block_v =
        padded(ceil_div(problem.n, on_cpu ? 1 : value_parts(problem, target, backward_)));
    // With no registers to spare for the next step's tiles, a second block hides their loads.
    const int columns = std::max(tile.block_k, tile.block_v);
    if (backward_ && has_wmma(target) && columns > (problem.elaborate ? 128 : 192)) tile.stages = 1;
  }

  [[nodiscard]] std::map<std::string, int64_t> values(const Problem& problem,
                                                      const Configuration& tile,
                                                      const Target& target) const override {
    const bool on_gpu = target.platform != Platform::Cpu;
    const Passes passes = passes_of(tile, problem, target);
    return {{"batch", 1},
            {"heads", problem.batch},
            {"kv_heads", problem.batch},
            {"planes", problem.batch},
            {"q_length", problem.m},
            {"kv_length", std::max(problem.m, kFewestKeys)},
            {"head_size", problem.k},
            {"value_size", problem.n},
            {"causal", problem.variant && problem.m >= kFewestKeys},
            {"late_scale", 1},
            {"fuses_shift", on_gpu},
            {"sums_dq", on_gpu && passes.fits_dq},
            {"has_value_kernel", passes.has_value_kernel},
            {"shares_weights", passes.shares_weights},
            {"value_rows", passes.value_rows}};
  }

  /// A gemm that runs a step late keeps its 16-bit operand. A mask takes about as much again.
  [[nodiscard]] Habits habits(const Problem& problem, const Configuration& tile,
                              const Target& target) const override {
    // The share of dQ then outweighs the scores, and a mask does not follow it.
    if (backward_ && passes_of(tile, problem, target).shares_weights) return {};
    const bool runs_late =
        !backward_ && (target.platform != Platform::Cuda || target.warpgroup_gemm);
    return {.register_growth = 1 + (runs_late ? 0.5 : 0) + (problem.elaborate ? 0.6 : 0)};
  }

  /// A long causal prefill.
  [[nodiscard]] Problem standard_for(Problem problem) const override {
    constexpr int64_t kHeads = 256;
    problem.batch = kHeads;
    problem.m = 4 * kFewestKeys;
    problem.variant = true;
    return problem;
  }

  /// A warpgroup treats its 64 rows alike, however many others share its keys.
  [[nodiscard]] bool sum_alike(const Configuration& one, const Configuration& other,
                               const Task& task) const override {
    if (backward_) return true;  // Gradients are not promised.
    return task.target->warpgroup_gemm ? one.block_n == other.block_n : one == other;
  }

 private:
  bool backward_;
};

// They are never destroyed, since other threads may call while the process exits.
const Tunable& forward = *new TunableAttention(kernels::attention::FlashAttn{}, false);
const Tunable& gradients =
    *new TunableAttention(kernels::attention_backward::FlashAttnBackward{}, true);

}  // namespace

Passes passes_of(const Configuration& tile, const Problem& problem, const Target& target) {
  constexpr int kMostSums = 128;  // Registers of each thread.
  const int columns = tile.block_k + tile.block_v;
  if (!target.warpgroup_gemm || !is_half(problem.dtype)) return {.value_rows = tile.block_m};
  if (tile.block_n < 128) {
    return {.fits_dq = tile.occupancy == 1 || columns <= 128,
            .shares_weights = problem.aligned && columns > kMostColumns,
            .value_rows = tile.block_m};
  }
  if (tile.block_n * columns <= kMostSums * tile.threads) return {.value_rows = tile.block_m};
  const bool is_roomy = columns <= 320 && tile.block_k <= 192 && tile.block_m <= 64;  // For dS.
  const bool doubles = is_roomy && tile.block_v <= 128 && tile.stages <= 2 && !problem.elaborate;
  return {.has_value_kernel = true,
          .fits_dq = is_roomy,
          .value_rows = (doubles ? 2 : 1) * tile.block_m};
}

const Tunable& tunable_attention(bool backward) { return backward ? gradients : forward; }

}  // namespace tlt::jit
