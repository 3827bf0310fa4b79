#include "families/gemm/block_scales.h"

#include <algorithm>

#include "families/gemm/realign.h"
#include "families/gemm/tuning.h"
#include "families/gemm/weight_tiles.h"
#include "kernels/block_gemm.h"
#include "kernels/float8.h"
#include "support/error.h"

namespace tlt::jit {
namespace {

using enum GemmOperands::Name;
using kernels::float8::kBlock;
using Shapes = std::vector<Configuration>;

int strips_of(const Configuration& tile) {
  return static_cast<int>(ceil_div(tile.block_n, kBlock));
}

/// A small tile takes two blocks in a step, which would otherwise be mostly waits. One of under 64
/// rows is multiplied as its transpose.
Shapes warpgroup_tiles(const Problem& problem) {
  if (problem.m <= 32) {
    const int rows = problem.m <= 16 && !problem.elaborate ? 16 : 32;
    return {tile_of(rows, 128, 256, 256), tile_of(rows, 64, 256, 128)};
  }
  // A scale for each column takes the registers of a second strip, or of a second block.
  if (problem.variant) {
    return {tile_of(128, 128, 128, 256), tile_of(128, 64, 256, 256), tile_of(64, 128, 128, 128),
            tile_of(64, 64, 256, 128)};
  }
  return {tile_of(128, 256, 128, 256), tile_of(128, 128, 256, 256), tile_of(128, 128, 128, 256),
          tile_of(128, 64, 256, 256),  tile_of(64, 128, 256, 128),  tile_of(64, 64, 256, 128)};
}

/// Vector instructions cannot work on AGPRs, so eight waves share a tile. With two strips, one is
/// added up while the other is multiplied.
Shapes mfma_tiles(const Problem& problem) {
  Shapes shapes{tile_of(128, 128, 128, 512), tile_of(64, 64, 128, 256), tile_of(16, 64, 256, 256)};
  if (!problem.variant) shapes.insert(shapes.begin(), tile_of(128, 256, 128, 512));
  return shapes;
}

/// Its Problem's variant has a scale for each column of b.
class TunableBlocks final : public TunableWeights {
 public:
  TunableBlocks() : TunableWeights(kernels::block_gemm::BlockGemm{}, "column_scales") {}

  [[nodiscard]] Shapes tile_shapes(const Problem& problem, const Target& target) const override {
    if (target.platform == Platform::Cpu) {
      return {tile_of(128, 128, 128, 1), tile_of(32, 128, 128, 1), tile_of(8, 64, 128, 1),
              tile_of(1, 64, 128, 1)};
    }
    if (!problem.is_plain()) return {tile_of(64, 64, 32, 4 * target.lanes)};
    if (target.warpgroup_gemm) return warpgroup_tiles(problem);
    if (target.agprs > 0 && target.float8()) return mfma_tiles(problem);
    const int lanes = target.lanes;
    return {tile_of(128, 64, 64, 8 * lanes), tile_of(64, 64, 64, 4 * lanes),
            tile_of(16, 64, 128, 4 * lanes)};
  }

  [[nodiscard]] std::map<std::string, int64_t> values(const Problem& problem,
                                                      const Configuration& tile,
                                                      const Target& target) const override {
    std::map<std::string, int64_t> values = TunableWeights::values(problem, tile, target);
    values.insert({{"dtype", static_cast<int64_t>(target.multiplied_as(problem.dtype))},
                   {"b_span", problem.variant ? 1 : kBlock},
                   {"streams_scales", target.tensor_copies && problem.aligned},
                   {"strip_count", strips_of(tile)}});
    return values;
  }
};

const Tunable& tunable_blocks = *new TunableBlocks;

bool lies_along(const Operand& matrices, int dimension) {
  return matrices.known.aligned && matrices.known.unit_dimension == dimension;
}

/// A dimension of one element lies any way that is wanted.
Operand classified_along(const TensorArgument& scales, int dimension) {
  TensorArgument rows = scales.transposed_if(dimension == 1);
  if (rows.strides[2] != 1 && rows.sizes[2] > 1) return classified(scales);
  Operand operand = classified_row_major(rows);
  static_cast<TensorArgument&>(operand) = operand.transposed_if(dimension == 1);
  operand.known.unit_dimension = static_cast<int8_t>(dimension);
  return operand;
}

/// Has TMA bring the scales, which saves a tenth of a large product's time. Those that it cannot
/// read are first copied, if that pays. Returns whether it brings them.
bool stream_scales(kernels::block_gemm::BlockGemm& call, Executor& executor) {
  constexpr double kFewestProducts = 1e10;  // Which pay for a further launch.
  const std::array scales{std::pair{&call.scale_a, 1},
                          std::pair{&call.scale_b, call.b_span == 1 ? 2 : 1}};
  const auto& [batch, m, n] = std::tie(call.out.sizes[0], call.out.sizes[1], call.out.sizes[2]);
  const bool pays =
      static_cast<double>(batch * m * n) * static_cast<double>(call.a.sizes[2]) >= kFewestProducts;
  const auto is_ready = [](const auto& each) {
    return lies_along(classified_along(*each.first, each.second), each.second);
  };
  if (call.a.is_empty() || !(pays || std::ranges::all_of(scales, is_ready))) return false;
  for (const auto& each : scales) {
    const auto& [operand, dimension] = each;
    const bool turns = dimension == 1;
    const TensorArgument ready =
        is_ready(each) ? TensorArgument(*operand)
                       : copy_to_rows(operand->transposed_if(turns), executor).transposed_if(turns);
    *operand = classified_along(ready, dimension);
  }
  return true;
}

}  // namespace

void launch_block_gemm(const Matrices& matrices, const TensorArgument& offs, bool is_relabelled,
                       Executor& executor) {
  const bool by_column =
      matrices[kBlockScaleB].sizes[2] > ceil_div(matrices[kOut].sizes[2], kBlock);
  kernels::block_gemm::BlockGemm call{.a = classified(matrices[kA]),
                                      .b = classified(matrices[kB]),
                                      .scale_a = classified(matrices[kBlockScaleA]),
                                      .scale_b = classified(matrices[kBlockScaleB]),
                                      .offs = offs,
                                      .out = classified_row_major(matrices[kOut])};
  call.is_relabelled = is_relabelled;
  call.b_span = by_column ? 1 : kBlock;
  const Problem problem{.program = &tunable_blocks,
                        .dtype = call.a.dtype,
                        .k = call.a.sizes[2],
                        .aligned = lies_along(call.a, 2) && lies_along(call.b, 1),
                        .variant = by_column};
  call.streams_scales =
      executor.device().target->tensor_copies && problem.aligned && stream_scales(call, executor);
  launch_tiles(call, problem, matrices[kBias], executor, [&](const Configuration& tile) {
    require(is_power_of_two(tile.block_n) && is_power_of_two(tile.block_k),
            "scaled_gemm: the tuned tile has block_n ", tile.block_n, " and block_k ", tile.block_k,
            ". With block scales, give powers of two.");
    call.strip_count = strips_of(tile);
  });
}

}  // namespace tlt::jit
