#include <map>
#include <utility>

#include "analysis/effects.h"
#include "backends/cpu/clip.h"
#include "backends/cpu/copy_lifetime.h"
#include "backends/cpu/gemm_loops.h"
#include "backends/cpu/passes.h"
#include "backends/cpu/prefetch.h"
#include "backends/cpu/sum_in_blocks.h"
#include "backends/cpu/sweep.h"
#include "backends/cpu/tiles.h"

namespace tlt::cpu {
namespace {

/// Packing pays once each element is used more often than this.
constexpr int64_t kMostUsesInPlace = 16;

/// How many products each element of an operand is in.
int64_t uses_of(const Region& operand, const Gemm& gemm) {
  return gemm.a == operand ? gemm.n() : gemm.m();
}

/// Of a tensor's region of bfloat16, up to `ends`, by a pass over its values.
Expr lowest_bit_of(const Kernel& kernel, const Region& region, const std::array<Expr, 2>& ends) {
  const Buffer& tensor = kernel.buffer(region.buffer);
  const int inner = inner_dimension(kernel, region);
  return call(
      "reduce_lowest_bit",
      {address(tensor.name, offset_of(tensor, region.indices({0, 0}))),
       stride_of(tensor, region.dimensions()[1 - inner]), ends.at(1 - inner), ends.at(inner)},
      {}, DType::Int32);
}

class GemmLowering {
 public:
  GemmLowering(Kernel& kernel, Context& context)
      : kernel_(kernel), context_(context), written_(changing_buffers(kernel)), packed_(kernel) {}

  Block run() { return joined({packed_.start(), lower(kernel_.body)}); }

 private:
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
      if (auto* loop = stmt.as<For>(); loop != nullptr && context_.options.optimizes)
        loop->body = with_prefetches(kernel_, *block[i].as<For>(), std::move(loop->body));
      if (copy_of.contains(i)) {
        parts[copy_of[i]].clear();
        parts[i] = in_place_or_packed(block[copy_of[i]], stmt);
      } else {
        parts[i] = stmt.as<Gemm>() ? loops(stmt) : Block{packed_.noted(stmt)};
      }
    }
    Block result;
    for (Block& part : parts) append(result, std::move(part));
    return result;
  }

  [[nodiscard]] int lanes() const { return lanes_of(context_.target); }
  [[nodiscard]] GemmAxis axis_of(const Stmt& gemm) const {
    return static_cast<GemmAxis>(cheapest_axis(gemm, kernel_, lanes()));
  }
  [[nodiscard]] int64_t elements_copied(const Stmt& copy) const {
    return kernel_.buffer(copy.as<Copy>()->target.buffer).elements();
  }
  Block loops(const Stmt& stmt) {
    const Gemm& gemm = *stmt.as<Gemm>();
    return gemm_loops(kernel_, stmt, axis_of(stmt), packed_.facts_of(gemm.a),
                      packed_.facts_of(gemm.b), context_);
  }

  /// The gemm that should read the source of the copy `block[position]`, if there is one.
  [[nodiscard]] std::optional<size_t> reader_in_place(const Block& block, size_t position) const {
    const auto* copy = block[position].as<Copy>();
    if (copy == nullptr) return std::nullopt;
    const auto& [source, tile] = std::tie(copy->source, copy->target);
    const int inner = inner_dimension(kernel_, source);
    if (kernel_.space(source) != Space::Global || written_.contains(source.buffer) ||
        kernel_.dtype(source) != kernel_.dtype(tile) || inner < 0 ||
        inner != inner_dimension(kernel_, tile) || tile.shape()[inner] % lanes() != 0 ||
        interleaved_dimension(kernel_.buffer(tile.buffer)) >= 0) {
      return std::nullopt;
    }
    const std::vector<size_t> readers = readers_of_copy(kernel_, block, position);
    const Gemm* gemm = readers.size() == 1 ? block[readers[0]].as<Gemm>() : nullptr;
    if (gemm == nullptr) return std::nullopt;
    return uses_of(tile, *gemm) <= kMostUsesInPlace ? std::optional(readers[0]) : std::nullopt;
  }

  /// Whether the gemm can read the copy's source. Its depth may end early, after a whole step of
  /// the micro-kernel, and then shortens `facts`.
  Expr is_readable(const Copy& copy, const Stmt& stmt, OperandFacts& facts) const {
    const Gemm& gemm = *stmt.as<Gemm>();
    std::vector<int64_t> least = copy.target.shape();
    Clip clip(least);
    clip.narrow_to(kernel_.buffer(copy.source.buffer), copy.source);
    if (gemm.a == gemm.b) return clip.keeps(least);
    const int depth = gemm.a == copy.target ? gemm.k_of_a() : gemm.k_of_b();
    const int64_t in_lane = holds_pairs(kernel_.buffer(copy.target.buffer)) ? 2 : 1;
    least[depth] = in_lane * (axis_of(stmt) == GemmAxis::K ? lanes() : 1);
    facts.ends.at(depth) = cast(clip.end[depth], DType::Int32);
    return both(clip.keeps(least),
                both(equal(clip.first[depth], 0), equal(clip.end[depth] % least[depth], 0)));
  }

  Block in_place_or_packed(const Stmt& packing, const Stmt& gemm) {
    const Copy& copy = *packing.as<Copy>();
    context_.note(gemm.location, "`", copy.source.buffer, "` is read in place, and packed into `",
                  copy.target.buffer, "` only at its edges");
    Stmt direct = gemm;
    for (Region* operand : regions_of(direct)) {
      if (*operand == copy.target) *operand = copy.source;
    }
    Block in_place;
    OperandFacts facts = packed_.facts_of(copy.source);
    const Expr in_range = is_readable(copy, gemm, facts);
    // Pairs that are used once are taken apart sooner than they are looked over.
    if (holds_pairs(kernel_.buffer(copy.target.buffer)) &&
        uses_of(copy.target, *gemm.as<Gemm>()) > 1) {
      const Let lowest{kernel_.fresh_name("lowest_bit"),
                       lowest_bit_of(kernel_, copy.source, facts.ends)};
      in_place.push_back({lowest});
      facts.lowest_bit = lowest.variable();
    }
    const auto facts_of = [&](const Region& operand) {
      return operand == copy.source ? facts : packed_.facts_of(operand);
    };
    append(in_place, gemm_loops(kernel_, direct, axis_of(gemm), facts_of(direct.as<Gemm>()->a),
                                facts_of(direct.as<Gemm>()->b), context_));
    Block packed = joined({{packed_.noted(packing)}, loops(gemm)});
    return {{If{in_range, std::move(in_place), std::move(packed)}, gemm.location}};
  }

  Kernel& kernel_;
  Context& context_;
  Names written_;
  PackedOperands packed_;
};

}  // namespace

void lower_gemms(Kernel& kernel, Context& context) {
  sum_in_blocks(kernel, context);
  kernel.body = GemmLowering(kernel, context).run();
}

}  // namespace tlt::cpu
