// A tile as one thread sees it: layouts turned into index arithmetic.
//
// An index is kept as the sum of two parts. The thread's part is the same in every iteration of an
// unrolled loop over registers, so the vendor's compiler hoists it. The register's part is a
// constant there, and ends up as an instruction's immediate offset.
#pragma once

#include <functional>

#include "passes/context.h"

namespace tlt {

struct SplitIndex {
  Exprs thread;
  Exprs constant;

  [[nodiscard]] Exprs sum() const;
  /// From an index into a region's tile to one into its buffer.
  [[nodiscard]] SplitIndex within(const Region& region) const;
};

/// The position of an element along one axis, before any swizzle.
Expr position_on(Axis axis, const Layout& layout, const Exprs& index);
Expr swizzled(const Expr& offset, const Swizzle& swizzle);

class Threads {
 public:
  Threads(Kernel& kernel, const Target& target);

  /// Which element this thread holds in a register.
  [[nodiscard]] SplitIndex index_of(const Layout& layout, const Expr& register_index) const;
  [[nodiscard]] Expr is_first_replica(const Layout& layout) const;
  /// Whether an index lies in the tile, not in its layout's padding.
  [[nodiscard]] static Expr is_inside(const Exprs& index, const std::vector<int64_t>& shape);

  /// Which register of `fragment` has the element that `walked` has in `register_index`. The two
  /// must differ only in the order of their registers.
  [[nodiscard]] static Expr register_of(const Layout& fragment, const Layout& walked,
                                        const Expr& register_index);

  [[nodiscard]] static Expr shared_address(const Buffer& tile, const Exprs& index);
  /// The same for an element of `fragment`'s copy to or from `region`, with its parts kept apart.
  [[nodiscard]] static Expr shared_address(const Buffer& tile, const Region& region,
                                           const Layout& fragment, const SplitIndex& index);

  /// An unrolled loop. For a count of 1 it is just its body, unless that needs a scope.
  Block unrolled(const std::string& hint, int64_t count,
                 const std::function<Block(const Expr&)>& body);
  const Buffer& add_registers(const std::string& hint, DType dtype, int64_t count);

  Kernel& kernel;
  const Target& target;
  Let lane;
  Let warp;
  int warps;
  Block barrier;  ///< What a barrier among the body's threads is.

  /// A loop or a branch whose body is being lowered.
  struct Scope {
    const For* loop;  ///< Null for a branch.
    Block before{};   ///< What a loop's statements want done once, ahead of it.
    /// The places that its gathers have looked up, each with the registers that hold them.
    std::vector<std::pair<Exprs, const Buffer*>> looked_up{};
  };
  std::vector<Scope> scopes;  ///< The innermost is last.
};

}  // namespace tlt
