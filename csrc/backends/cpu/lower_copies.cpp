#include "analysis/bounds.h"
#include "backends/cpu/passes.h"
#include "backends/cpu/tiles.h"

namespace tlt::cpu {
namespace {

/// The part of a tile that lies inside the tensors which it is copied from or to.
struct Clip {
  Exprs first;
  Exprs end;
  Expr indices_inside = boolean(true);  ///< Of the dimensions that the tile lacks.

  explicit Clip(const std::vector<int64_t>& shape)
      : first(shape.size(), 0), end(shape.begin(), shape.end()) {}

  void narrow_to(const Buffer& whole, const Region& region) {
    if (whole.space != Space::Global) return;
    const Buffer buffer = cut_at_ends(whole, region);
    size_t next = 0;
    for (int i = 0; i < buffer.rank(); ++i) {
      const Expr& index = region.ranges[i].start;
      const Expr start = is_unsigned(index->type) ? cast(index, DType::Int64) : index;
      if (region.ranges[i].extent) {
        first[next] = maximum(first[next], 0 - start);
        end[next] = minimum(end[next], buffer.sizes[i] - start);
        ++next;
      } else {
        indices_inside =
            both(indices_inside, both(at_most(0, start), less(start, buffer.sizes[i])));
      }
    }
  }

  /// Whether at least `least[d]` elements are left in each dimension d.
  [[nodiscard]] Expr keeps(const std::vector<int64_t>& least) const {
    Expr all = indices_inside;
    for (size_t d = 0; d < least.size(); ++d) all = both(all, at_most(first[d] + least[d], end[d]));
    return all;
  }
};

class CopyLowering {
 public:
  CopyLowering(Kernel& kernel, const Copy& copy)
      : kernel_(kernel),
        source_(copy.source),
        target_(copy.target),
        shape_(target_.shape()),
        source_inner_(inner_dimension(kernel, source_)),
        target_inner_(inner_dimension(kernel, target_)),
        clip_(shape_) {
    // The routines take two dimensions. Where the two sides are contiguous, those are the ones.
    const int last = static_cast<int>(shape_.size()) - 1;
    columns_ = source_inner_ >= 0 ? source_inner_ : target_inner_ >= 0 ? target_inner_ : last;
    rows_ = transposes() ? target_inner_ : columns_ == last ? last - 1 : last;
  }

  Block run() {
    if (transposes() && !moves_lanes()) {
      const bool is_load = kernel_.space(source_) == Space::Global;
      const Region& tile = is_load ? target_ : source_;
      const bool converts = kernel_.dtype(source_) != kernel_.dtype(target_);
      const int inner = is_load ? source_inner_ : target_inner_;
      if (converts && kernel_.space(tile) != Space::Global && is_lane(tile) && shape_[inner] > 1) {
        return convert_apart(kernel_.dtype(tile), inner);
      }
    }
    clip_.narrow_to(kernel_.buffer(source_.buffer), source_);
    Block block = when(negation(clip_.keeps(shape_)), {clear_target()});
    clip_.narrow_to(kernel_.buffer(target_.buffer), target_);
    append(block, when(clip_.keeps(std::vector<int64_t>(shape_.size(), 1)), planes({})));
    return block;
  }

 private:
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
  [[nodiscard]] bool is_lane(const Region& side) const {
    return size_in_bytes(kernel_.dtype(side)) == 4;
  }
  [[nodiscard]] bool moves_lanes() const {
    return kernel_.dtype(source_) == kernel_.dtype(target_) && is_lane(source_);
  }

  /// Converting and transposing are each fast alone, so a tile goes between them.
  Block convert_apart(DType type, int inner) {
    Buffer& between = kernel_.add_buffer(source_.buffer + "_rows", Space::Shared, type, shape_);
    lay_out(between, inner);
    return joined({CopyLowering(kernel_, {source_, between.whole()}).run(),
                   CopyLowering(kernel_, {between.whole(), target_}).run()});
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
    if (transposes() && moves_lanes()) {
      return evaluate("copy_transposed", {to, stride(target_, columns_), from,
                                          stride(source_, rows_), count(rows_), count(columns_)});
    }
    if (source_inner_ >= 0 && source_inner_ == target_inner_) {
      return evaluate("copy_rows", {to, stride(target_, rows_), from, stride(source_, rows_),
                                    count(rows_), count(columns_)});
    }
    return evaluate("copy_strided", {to, stride(target_, rows_), stride(target_, columns_), from,
                                     stride(source_, rows_), stride(source_, columns_),
                                     count(rows_), count(columns_)});
  }

  Kernel& kernel_;
  Region source_;
  Region target_;
  std::vector<int64_t> shape_;
  int source_inner_;
  int target_inner_;
  Clip clip_;
  int columns_ = -1;  ///< Dimensions of the tile, or -1 where it has too few.
  int rows_ = -1;
};

}  // namespace

void lower_copies(Kernel& kernel, Context& /*context*/) {
  replace_all<Copy>(kernel.body, [&](const Stmt& stmt) -> Block {
    const Copy& copy = *stmt.as<Copy>();
    if (!copy.atomic && !copy.target.shape().empty()) return CopyLowering(kernel, copy).run();
    return {loop_of(kernel, copy, Spread::Parallel)};
  });
}

}  // namespace tlt::cpu
