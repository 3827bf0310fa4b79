#include "families/mla/tuning.h"

#include <algorithm>

#include "kernels/mla.h"
#include "support/arithmetic.h"

namespace tlt::jit {
namespace {

constexpr int kFewest = 16;   // The rows or the keys of a matrix instruction.
constexpr int kWidest = 512;  // Of the latents.

/// CDNA's shared memory has room only for the keys, but its registers are many.
bool holds_queries(const Target& target) { return target.agprs > 0; }

int64_t shared_bytes_of(const Configuration& tile, const Problem& problem, const Target& target) {
  const Places places = places_of(problem, target);
  const int64_t keys = int64_t{tile.block_n} * (target.async_copies ? tile.stages : 1);
  const int64_t for_a_query = tile.block_n + (places.holds_latent ? 0 : tile.block_v) +
                              (places.holds_rotary ? 0 : tile.block_k);
  return (keys * (tile.block_k + tile.block_v) + tile.block_m * for_a_query) *
         size_in_bytes(problem.dtype);
}

/// Halves the tile's longer side until it fits. The smallest tile gives up its second stage.
void fit(Configuration& tile, const Problem& problem, const Target& target) {
  constexpr int kForRows = 2048;  // Bytes, for barriers and for the maxima and sums of rows.
  while (shared_bytes_of(tile, problem, target) + kForRows > target.shared_bytes) {
    if (tile.block_n > kFewest && tile.block_n >= tile.block_m) {
      tile.block_n /= 2;
    } else if (tile.block_m == kFewest && tile.stages > 1 && target.async_copies) {
      tile.stages = 1;
    } else if (tile.block_m >= kFewest) {
      tile.block_m /= 2;
    } else {
      return;
    }
  }
}

/// A result of 64 x 512 takes half of the registers of two warpgroups, or of eight waves.
Configuration largest_tile(const Problem& problem, const Target& target) {
  const int rows = problem.m <= kFewest ? kFewest : problem.m <= 32 ? 32 : 64;
  if (target.platform == Platform::Cpu) return {.block_m = rows, .block_n = 64};
  const auto tile = [](int m, int n, int threads) -> Configuration {
    return {.block_m = m, .block_n = n, .threads = threads, .stages = 2};
  };
  if (!problem.is_plain()) return tile(kFewest, kFewest, 256);
  // With fewer than 64 keys for each warpgroup, reading the queries outlasts multiplying them.
  // Where memory sets the pace, a second stage is worth more.
  const bool waits_for_memory = problem.m <= 64 && !problem.variant && !problem.is_invariant;
  if (target.warpgroup_gemm && !problem.elaborate && problem.n == kWidest && !waits_for_memory)
    return {.block_m = 64, .block_n = 128, .threads = 256, .stages = 1};
  // On an H100, 16 heads read 2.8 TB/s with wgmma or without. From 8 bits they read 1.26 and 1.61.
  if (target.warpgroup_gemm) return tile(problem.elaborate && rows == kFewest ? rows : 64, 64, 256);
  if (target.platform == Platform::Cuda) return tile(rows, 32, 256);
  if (!holds_queries(target)) return tile(kFewest, kFewest, 256);
  // The places of gathered rows, or an 8-bit tile on its way, take the registers of 32 rows.
  return tile(problem.variant || problem.elaborate ? std::min(rows, 32) : rows, 32, 512);
}

class TunableMla final : public Tunable {
 public:
  TunableMla() : Tunable(kernels::mla::Mla{}, "sparse", "float8") { has_fixed_widths = true; }

  [[nodiscard]] std::vector<Configuration> tile_shapes(const Problem& problem,
                                                       const Target& target) const override {
    Configuration tile = largest_tile(problem, target);
    complete(tile, problem, target);
    if (target.platform != Platform::Cpu) fit(tile, problem, target);
    return {tile};
  }

  void offer(SearchSpace& space) const override {
    space.offer("stages",
                [](const Configuration& tile) { return SearchSpace::Values{tile.stages}; });
    if (space.target.platform == Platform::Hip)
      space.offer("mfma_size", [](const Configuration&) { return SearchSpace::Values{0}; });
  }

  /// `block_v` is the latent size rounded up, and `block_k` the rotary size.
  void complete(Configuration& tile, const Problem& problem, const Target& target) const override {
    const bool on_cpu = target.platform == Platform::Cpu;
    tile.block_v = static_cast<int>(round_up(problem.n, on_cpu ? 1 : 64));
    tile.block_k =
        static_cast<int>(round_up(std::max<int64_t>(problem.k - problem.n, 0), on_cpu ? 1 : 32));
  }

  [[nodiscard]] std::map<std::string, int64_t> values(const Problem& problem,
                                                      const Configuration& tile,
                                                      const Target& target) const override {
    const Places places = places_of(problem, target);
    return {{"abreast", ceil_div(problem.m, tile.block_m)},
            {"lanes", 1},
            {"pieces", pieces_of(tile, problem, target)},
            {"cache_dtype", static_cast<int64_t>(problem.dtype)},
            {"has_pages", 1},
            {"piece_rows", tile.block_n},
            {"holds_latent", places.holds_latent},
            {"holds_rotary", places.holds_rotary},
            {"late_scale", 1}};
  }

  [[nodiscard]] Habits habits(const Problem& /*problem*/, const Configuration& /*tile*/,
                              const Target& /*target*/) const override {
    return {};
  }
};

// It is never destroyed, since other threads may call while the process exits.
const Tunable& tunable = *new TunableMla;

}  // namespace

const Tunable& tunable_mla() { return tunable; }

int pieces_of(const Configuration& tile, const Problem& problem, const Target& target) {
  const bool is_single = target.warpgroup_gemm && tile.stages == 1 && tile.block_v == kWidest;
  return is_single && problem.is_plain() && !problem.elaborate ? kernels::mla::kMostPieces : 1;
}

Places places_of(const Problem& problem, const Target& target) {
  // Their place in shared memory goes to keys. An 8-bit tile on its way needs the registers.
  const bool has_registers = target.warpgroup_gemm && problem.is_plain() && !problem.elaborate;
  return {.holds_latent = holds_queries(target),
          .holds_rotary = holds_queries(target) || has_registers,
          .lands_narrow = target.tensor_copies};
}

}  // namespace tlt::jit
