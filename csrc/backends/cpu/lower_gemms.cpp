#include <map>
#include <utility>

#include "analysis/bounds.h"
#include "analysis/effects.h"
#include "backends/cpu/copy_lifetime.h"
#include "backends/cpu/gemm_loops.h"
#include "backends/cpu/passes.h"
#include "backends/cpu/sum_in_blocks.h"
#include "backends/cpu/sweep.h"
#include "backends/cpu/tiles.h"

namespace tlt::cpu {
namespace {

/// Packing pays once each element is used more often than this.
constexpr int64_t kMostUsesInPlace = 16;

Expr is_all_in_range(const Buffer& tensor, const Region& region) {
  Exprs last;
  for (const int64_t extent : region.shape()) last.emplace_back(extent - 1);
  return both(in_range(tensor, region.indices(Exprs(last.size(), 0))),
              in_range(cut_at_ends(tensor, region), region.indices(last)));
}

class GemmLowering {
 public:
  GemmLowering(Kernel& kernel, Context& context)
      : kernel_(kernel), context_(context), written_(changing_buffers(kernel)) {}

  Block lower(const Block& block) {
    // The copy that each gemm takes over. It has the larger operand, if there are two.
    std::map<size_t, size_t> copy_of;
    for (size_t i = 0; i < block.size(); ++i) {
      const std::optional<size_t> gemm = reader_in_place(block, i);
      if (!gemm) continue;
      size_t& chosen = copy_of.emplace(*gemm, i).first->second;
      if (elements_copied(block[i]) > elements_copied(block[chosen])) chosen = i;
    }

    std::vector<Block> parts(block.size());
    for (size_t i = 0; i < block.size(); ++i) {
      Stmt stmt = block[i];
      for (size_t j = 0; j < blocks_of(stmt).size(); ++j) {
        *blocks_of(stmt)[j] = lower(*blocks_of(block[i])[j]);
      }
      if (copy_of.contains(i)) {
        parts[copy_of[i]].clear();
        parts[i] = in_place_or_packed(block[copy_of[i]], stmt);
      } else {
        parts[i] = stmt.as<Gemm>() ? loops(stmt, axis_of(stmt)) : Block{stmt};
      }
    }
    Block result;
    for (Block& part : parts) append(result, std::move(part));
    return result;
  }

 private:
  [[nodiscard]] int lanes() const { return lanes_of(context_.target); }
  [[nodiscard]] GemmAxis axis_of(const Stmt& gemm) const {
    return static_cast<GemmAxis>(cheapest_axis(gemm, kernel_, lanes()));
  }
  [[nodiscard]] int64_t elements_copied(const Stmt& copy) const {
    return kernel_.buffer(copy.as<Copy>()->target.buffer).elements();
  }
  Block loops(const Stmt& gemm, GemmAxis axis) {
    return gemm_loops(kernel_, *gemm.as<Gemm>(), axis, context_, gemm.location);
  }

  /// The gemm that should read the source of the copy `block[position]`, if there is one.
  [[nodiscard]] std::optional<size_t> reader_in_place(const Block& block, size_t position) const {
    const auto* copy = block[position].as<Copy>();
    if (copy == nullptr) return std::nullopt;
    const auto& [source, tile] = std::tie(copy->source, copy->target);
    const int inner = inner_dimension(kernel_, source);
    if (kernel_.space(source) != Space::Global || written_.contains(source.buffer) ||
        kernel_.dtype(source) != kernel_.dtype(tile) || inner < 0 ||
        inner != inner_dimension(kernel_, tile) || tile.shape()[inner] % lanes() != 0) {
      return std::nullopt;
    }
    const std::vector<size_t> readers = readers_of_copy(kernel_, block, position);
    const Gemm* gemm = readers.size() == 1 ? block[readers[0]].as<Gemm>() : nullptr;
    if (gemm == nullptr) return std::nullopt;
    const int64_t uses = gemm->a == tile ? gemm->n() : gemm->m();
    return uses <= kMostUsesInPlace ? std::optional(readers[0]) : std::nullopt;
  }

  Block in_place_or_packed(const Stmt& packing, const Stmt& gemm) {
    const Copy& copy = *packing.as<Copy>();
    context_.note(gemm.location, "`", copy.source.buffer, "` is read in place, and packed into `",
                  copy.target.buffer, "` only at its edges");
    Stmt direct = gemm;
    for (Region* operand : regions_of(direct)) {
      if (*operand == copy.target) *operand = copy.source;
    }
    const GemmAxis axis = axis_of(gemm);
    Block packed = joined({{packing}, loops(gemm, axis)});
    const Expr in_range = is_all_in_range(kernel_.buffer(copy.source.buffer), copy.source);
    return {{If{in_range, loops(direct, axis), std::move(packed)}, gemm.location}};
  }

  Kernel& kernel_;
  Context& context_;
  Names written_;
};

}  // namespace

void lower_gemms(Kernel& kernel, Context& context) {
  sum_in_blocks(kernel, context);
  kernel.body = GemmLowering(kernel, context).lower(kernel.body);
}

}  // namespace tlt::cpu
