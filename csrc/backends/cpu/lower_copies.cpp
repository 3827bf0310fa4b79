#include "analysis/bounds.h"
#include "backends/cpu/clip.h"
#include "backends/cpu/operand_facts.h"
#include "backends/cpu/passes.h"
#include "backends/cpu/tiles.h"

namespace tlt::cpu {
namespace {

/// A lock costs about as much as the atomic add of one element.
constexpr int64_t kShortestLockedRow = 2;

class CopyLowering {
 public:
  CopyLowering(Kernel& kernel, const Copy& copy)
      : kernel_(kernel),
        source_(copy.source),
        target_(copy.target),
        adds_(copy.atomic),
        notes_(copy.staging),
        shape_(target_.shape()),
        source_inner_(inner_dimension(kernel, source_)),
        target_inner_(inner_dimension(kernel, target_)),
        interleaved_(interleaved_dimension(kernel.buffer(target_.buffer))),
        clip_(shape_) {
    clip_.narrow_to(kernel_.buffer(source_.buffer), source_);
    needs_clearing_ = negation(clip_.keeps(shape_));
    // The routines take two dimensions. Where the two sides are contiguous, those are the ones.
    const int last = static_cast<int>(shape_.size()) - 1;
    columns_ = source_inner_ >= 0 ? source_inner_ : target_inner_ >= 0 ? target_inner_ : last;
    rows_ = transposes() ? target_inner_ : columns_ == last ? last - 1 : last;
  }

  Block run() {
    if (notes_.empty()) return move();
    // What lies past the last copy's ends is still zero, so a tile is cleared only as it shrinks.
    Block before;
    Block after;
    Expr shrinks = boolean(false);
    for (const int d : {0, 1}) {
      const Expr end = cast(maximum(clip_.end[d], 0), DType::Int32);
      const Let let{kernel_.fresh_name("filled"), select(clip_.indices_inside, end, 0)};
      before.push_back({let});
      after.push_back({Store{notes_, {d}, let.variable()}});
      shrinks = either(either(shrinks, less(0, clip_.first[d])),
                       less(let.variable(), load(notes_, DType::Int32, {d})));
    }
    needs_clearing_ = both(needs_clearing_, shrinks);
    return joined({before, move(), after});
  }

 private:
  Block move() {
    if (adds_ && source_inner_ != target_inner_) return through(DType::Float32, target_inner_);
    if (holds_pairs(kernel_.buffer(target_.buffer))) {
      if ((interleaved_ >= 0 && !starts_at_corner()) || source_inner_ < 0 ||
          (transposes() && interleaved_ < 0))
        return through(DType::Float32, target_inner_);
      if (transposes() && kernel_.dtype(source_) != DType::BFloat16)
        return through(DType::BFloat16, source_inner_);
    } else if (transposes() && !moves_lanes()) {
      const bool is_load = kernel_.space(source_) == Space::Global;
      const Region& tile = is_load ? target_ : source_;
      const bool converts = kernel_.dtype(source_) != kernel_.dtype(target_);
      const int inner = is_load ? source_inner_ : target_inner_;
      if (converts && kernel_.space(tile) != Space::Global && is_lane(tile) && shape_[inner] > 1) {
        return through(kernel_.dtype(tile), inner);
      }
    }
    Block block = when(needs_clearing_, {clear_target()});
    clip_.narrow_to(kernel_.buffer(target_.buffer), target_);
    append(block, when(clip_.keeps(std::vector<int64_t>(shape_.size(), 1)), planes({})));
    return block;
  }

  /// Zeroes the target. For a tensor that takes a loop, since a fill would ignore `until`.
  Stmt clear_target() {
    const Buffer& buffer = kernel_.buffer(target_.buffer);
    const Expr nothing = zero(buffer.dtype());
    if (buffer.space != Space::Global) return {Fill{target_, nothing}};
    return for_each_element(kernel_, shape_, [&](const Exprs& at) -> Stmt {
      return {If{in_range(cut_at_ends(buffer, target_), target_.indices(at)),
                 {store_to(kernel_, target_, at, nothing)}}};
    });
  }

  [[nodiscard]] bool transposes() const {
    return source_inner_ >= 0 && target_inner_ >= 0 && source_inner_ != target_inner_;
  }
  [[nodiscard]] bool starts_at_corner() const {
    return clip_.first[0].is(0) && clip_.first[1].is(0);
  }
  [[nodiscard]] bool is_lane(const Region& side) const {
    return size_in_bytes(kernel_.dtype(side)) == 4;
  }
  [[nodiscard]] bool moves_lanes() const {
    return kernel_.dtype(source_) == kernel_.dtype(target_) && is_lane(source_);
  }

  /// Converting and transposing are each fast alone, so a tile goes between them.
  Block through(DType type, int inner) {
    Buffer& between = kernel_.add_buffer(source_.buffer + "_rows", Space::Shared, type, shape_);
    lay_out(between, inner);
    return joined({CopyLowering(kernel_, {source_, between.whole()}).move(),
                   CopyLowering(kernel_, {between.whole(), target_, adds_, notes_}).move()});
  }

  /// Loops over the dimensions that the routine does not take. `corner` has the earlier ones.
  Block planes(const Exprs& corner) {
    const int next = static_cast<int>(corner.size());
    if (next == std::ssize(shape_)) return {routine(corner)};
    const auto inside = [&](const Expr& index) {
      Exprs longer = corner;
      longer.push_back(index);
      return planes(longer);
    };
    if (next == rows_ || next == columns_) return inside(clip_.first[next]);
    return for_each_step(kernel_, "plane", clip_.first[next], clip_.end[next], inside);
  }

  [[nodiscard]] Stmt routine(const Exprs& corner) const {
    const auto start = [&](const Region& side) {
      return address(side.buffer, offset_of(kernel_.buffer(side.buffer), side.indices(corner)));
    };
    const auto stride = [&](const Region& side, int d) {
      return d < 0 ? Expr(0) : stride_of(kernel_.buffer(side.buffer), side.dimensions()[d]);
    };
    const auto count = [&](int d) {
      return d < 0 ? Expr(1) : cast(clip_.end[d] - clip_.first[d], DType::Int32);
    };
    const Expr to = start(target_);
    const Expr from = start(source_);
    const Exprs by_rows{to,           stride(target_, transposes() ? columns_ : rows_),
                        from,         stride(source_, rows_),
                        count(rows_), count(columns_)};
    if (holds_pairs(kernel_.buffer(target_.buffer))) {
      const char* way = transposes() ? "transposed" : interleaved_ >= 0 ? "across" : "along";
      const Expr packing = call(cat("store_pairs_", way), by_rows, {}, DType::Int32);
      return notes_.empty() ? Stmt{Evaluate{packing}}
                            : Stmt{Store{notes_, {kLowestBitNote}, packing}};
    }
    if (transposes() && moves_lanes())
      return evaluate("copy_transposed", by_rows, {!notes_.empty() && starts_at_corner() ? 1 : 0});
    if (source_inner_ >= 0 && source_inner_ == target_inner_)
      return evaluate(adds_ ? "atomic_add_rows" : "copy_rows", by_rows);
    return evaluate("copy_strided", {to, stride(target_, rows_), stride(target_, columns_), from,
                                     stride(source_, rows_), stride(source_, columns_),
                                     count(rows_), count(columns_)});
  }

  Kernel& kernel_;
  Region source_;
  Region target_;
  bool adds_;
  std::string notes_;  ///< The local for a gemm operand's facts, if any.
  std::vector<int64_t> shape_;
  int source_inner_;
  int target_inner_;
  int interleaved_;  ///< Of the target.
  Clip clip_;
  Expr needs_clearing_;
  int columns_ = -1;  ///< Dimensions of the tile, or -1 where it has too few.
  int rows_ = -1;
};

/// The tensors that take atomic adds one element at a time. Those do not exclude the adds of whole
/// rows, which hold a lock, so a tensor takes only one kind.
Names added_by_element(const Kernel& kernel) {
  Names tensors;
  for (const Store* store : find_all<Store>(kernel.body)) {
    if (store->atomic) tensors.insert(store->buffer);
  }
  for (const Copy* copy : find_all<Copy>(kernel.body)) {
    if (!copy->atomic) continue;
    const int inner = inner_dimension(kernel, copy->target);
    const bool has_rows = inner >= 0 && copy->target.shape()[inner] >= kShortestLockedRow;
    if (!has_rows || kernel.buffer(copy->target.buffer).memory != 0 ||
        kernel.space(copy->source) == Space::Global ||
        kernel.dtype(copy->source) != DType::Float32 ||
        kernel.dtype(copy->target) != DType::Float32) {
      tensors.insert(copy->target.buffer);
    }
  }
  return tensors;
}

}  // namespace

void lower_copies(Kernel& kernel, Context& /*context*/) {
  const Names by_element = added_by_element(kernel);
  replace_all<Copy>(kernel.body, [&](const Stmt& stmt) -> Block {
    const Copy& copy = *stmt.as<Copy>();
    if (!(copy.atomic && by_element.contains(copy.target.buffer)) && !copy.target.shape().empty())
      return CopyLowering(kernel, copy).run();
    return {loop_of(kernel, copy, Spread::Parallel)};
  });
}

}  // namespace tlt::cpu
