// A reduction reads its plan from the digits of the dimension that it drops: a register digit is a
// loop, a lane digit is shuffles, and a warp digit is a trip through shared memory.
#include <utility>

#include "lowering/lower.h"
#include "passes/layouts/passes.h"

namespace tlt {
namespace {

class ReduceLowering {
 public:
  ReduceLowering(const Reduce& reduce, Threads& threads)
      : reduce_(reduce),
        threads_(threads),
        source_(threads.kernel.buffer(reduce.source.buffer)),
        result_(threads.kernel.buffer(reduce.result.buffer)),
        layout_(reduced_layout(reduce, threads.kernel)),
        type_(combine(reduce.kind, zero(source_.dtype()), zero(source_.dtype()))->type),
        partial_(threads.add_registers(result_.name + "_partial", type_,
                                       layout_.size(Axis::Register))) {}

  Block run() {
    Block block = reduce_.scope == Reduce::Scope::Across
                      ? each([&](const Expr& r) { return set(r, result(r)); })
                      : over_registers();
    if (reduce_.scope != Reduce::Scope::Within) {
      append(block, over_lanes());
      if (!reduce_.scratch.empty()) append(block, over_warps());
    }
    append(block, each([&](const Expr& r) -> Block {
             const Expr value = reduce_.accumulate ? merge(result(r), partial(r)) : partial(r);
             return {{Store{result_.name, result(r)->operands, cast(value, result_.dtype())}}};
           }));
    return block;
  }

 private:
  Block each(const std::function<Block(const Expr&)>& body) {
    return threads_.unrolled("r", layout_.size(Axis::Register), body);
  }
  [[nodiscard]] Expr partial(const Expr& r) const { return load(partial_.name, type_, {r}); }
  [[nodiscard]] Block set(const Expr& r, const Expr& value) const {
    return {{Store{partial_.name, {r}, cast(value, type_)}}};
  }
  [[nodiscard]] Expr result(const Expr& r) const {
    return load(result_.name, result_.dtype(), {Threads::register_of(*result_.layout, layout_, r)});
  }
  [[nodiscard]] Expr merge(const Expr& a, const Expr& b) const {
    return combine(reduce_.kind == Reduce::Kind::AbsMax ? Reduce::Kind::Max : reduce_.kind, a, b);
  }
  /// Adding -0.0 changes nothing, not even -0.0, so the vendor's compiler drops it.
  [[nodiscard]] Expr start() const {
    return reduce_.kind == Reduce::Kind::Sum && is_float(type_) ? real(-0.0)
                                                                : identity(reduce_.kind, type_);
  }

  Block over_registers() {
    Block block = each([&](const Expr& r) { return set(r, start()); });
    const Layout& layout = *source_.layout;
    append(block, threads_.unrolled("r", layout.size(Axis::Register), [&](const Expr& r) {
      const SplitIndex index = threads_.index_of(layout, r);
      Exprs kept = index.constant;
      if (layout_.rank() < layout.rank()) kept.erase(kept.begin() + reduce_.dimension);
      const Expr into = position_on(Axis::Register, layout_, kept);
      return when(Threads::is_inside(index.sum(), source_.shape()),
                  set(into, combine(reduce_.kind, partial(into),
                                    load(source_.name, source_.dtype(), {r}))));
    }));
    return block;
  }

  Block over_lanes() {
    return each([&](const Expr& r) {
      Block block;
      for (const Digit& digit : source_.layout->digits(reduce_.dimension)) {
        for (int64_t step = 1; digit.axis == Axis::Lane && step < digit.extent; step *= 2) {
          append(block,
                 set(r, merge(partial(r),
                              call("shuffle_xor", {partial(r), step * digit.stride}, {}, type_))));
        }
      }
      return block;
    });
  }

  Block over_warps() {
    const Buffer& scratch = threads_.kernel.buffer(reduce_.scratch);
    Digits warp_digits = source_.layout->digits(reduce_.dimension);
    std::erase_if(warp_digits, [](const Digit& digit) { return digit.axis != Axis::Warp; });
    std::vector<Digits> dimensions{warp_digits};
    for (int i = 0; i < layout_.rank(); ++i) dimensions.push_back(layout_.digits(i));
    const Layout by_warp(std::move(dimensions));  // Of the scratch buffer's values.

    Block block = when(
        threads_.is_first_replica(by_warp), each([&](const Expr& r) -> Block {
          return {evaluate(
              "write_shared",
              {Threads::shared_address(scratch, threads_.index_of(by_warp, r).sum()), partial(r)})};
        }));
    append(block, threads_.barrier);
    append(block, each([&](const Expr& r) {
             Block total = set(r, start());
             append(total, threads_.unrolled("w", by_warp.extent(0), [&](const Expr& w) {
               Exprs index = threads_.index_of(by_warp, r).sum();
               index[0] = w;
               return set(r, merge(partial(r),
                                   call("read_shared", {Threads::shared_address(scratch, index)},
                                        {}, type_)));
             }));
             return total;
           }));
    return block;
  }

  const Reduce& reduce_;
  Threads& threads_;
  const Buffer& source_;
  const Buffer& result_;
  Layout layout_;  ///< Of `partial_`.
  DType type_;
  const Buffer& partial_;
};

}  // namespace

Block lower_reduce(const Reduce& reduce, Threads& threads) {
  return ReduceLowering(reduce, threads).run();
}

}  // namespace tlt
