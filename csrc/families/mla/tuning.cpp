#include "families/mla/tuning.h"

#include <algorithm>
#include <cstdlib>

#include "kernels/mla.h"
#include "support/arithmetic.h"

namespace tlt::jit {
namespace {

Configuration tile_of(int rows, int keys, int threads) {
  return {.block_m = rows, .block_n = keys, .threads = threads};
}

Configuration tile_for(const Problem& problem, const Target& target) {
  if (target.platform == Platform::Cpu) return tile_of(problem.m <= 16 ? 16 : 64, 64, 1);
  if (!problem.is_plain()) return tile_of(16, 16, 256);
  if (target.warpgroup_gemm) return tile_of(64, 64, 256);
  if (target.agprs == 0) return tile_of(16, 16, 256);
  return tile_of(64, 32, 512);
}

class TunableMla final : public Tunable {
 public:
  TunableMla() : Tunable(kernels::mla::Mla{}, "sparse", "float8") { has_fixed_widths = true; }

  [[nodiscard]] std::vector<Configuration> tile_shapes(const Problem& problem,
                                                       const Target& target) const override {
    return {tile_for(problem, target)};
  }

  void offer(SearchSpace& space) const override {
    space.offer("stages", [](const Configuration&) { return SearchSpace::Values{2}; });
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
    const Places places = places_of(tile, problem, target);
    return {{"abreast", ceil_div(problem.m, tile.block_m)},
            {"lanes", 1},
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

Places places_of(const Configuration& tile, const Problem& /*problem*/, const Target& target) {
  if (const char* e = std::getenv("MLA_PLACES"); e != nullptr && *e != 0)  // SCRATCH
    return {e[0] == '1', e[1] == '1', e[2] == '1'};
  const bool holds = target.agprs > 0;
  return {holds, holds, target.tensor_copies};
}

}  // namespace tlt::jit
