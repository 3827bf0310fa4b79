// A copy between a fragment and memory becomes a loop of the widest accesses that both allow.
#include <utility>

#include "analysis/bounds.h"
#include "analysis/vectors.h"
#include "ir/gathers.h"
#include "lowering/atomic_runs.h"
#include "lowering/gathered_rows.h"
#include "lowering/lower.h"

namespace tlt {
namespace {

class CopyLowering {
 public:
  CopyLowering(const Copy& copy, Threads& threads)
      : threads_(threads),
        atomic_(copy.atomic),
        tile_(copy.staging.empty() ? nullptr : &threads.kernel.buffer(copy.target.buffer)),
        is_load_(tile_ != nullptr || threads.kernel.space(copy.target) == Space::Fragment),
        target_(copy.target),
        region_(is_load_ ? copy.source : copy.target),
        memory_(cut_at_ends(threads.kernel.buffer(region_.buffer), region_)),
        fragment_(threads.kernel.buffer(
            tile_ != nullptr ? copy.staging : (is_load_ ? copy.target : copy.source).buffer)),
        run_(held_by_thread(allowed_run(), *fragment_.layout)),
        walked_(run_.width > 1 ? fragment_.layout->with_vector(run_.dimension, run_.width)
                               : *fragment_.layout) {}

  Block run() {
    // Elements that need converting or gathering pass through a vector of their own.
    const bool direct =
        tile_ != nullptr || (walked_ == fragment_.layout && fragment_.dtype() == memory_.dtype());
    const Buffer* vector =
        direct ? nullptr : &threads_.add_registers("vector", memory_.dtype(), run_.width);
    const int64_t accesses = walked_.size(Axis::Register) / run_.width;
    if (is_gathered(region_)) {
      const auto row_of = [&](const Expr& v) {
        return threads_.index_of(walked_, v * run_.width).sum()[0];
      };
      rows_.emplace(region_, accesses, row_of, threads_);
    }
    Block loop = threads_.unrolled("v", accesses, [&](const Expr& v) {
      const Expr first = v * run_.width;
      const SplitIndex index = threads_.index_of(walked_, first);
      Block block;
      if (vector != nullptr && !is_load_) block = gather(*vector, first);
      block.push_back(access(
          vector != nullptr ? address(vector->name, 0) : address(fragment_.name, first), index, v));
      if (vector != nullptr && is_load_) append(block, scatter(*vector, first));
      return when(Threads::is_inside(index.sum(), fragment_.shape()), std::move(block));
    });
    if (!is_load_ || tile_ != nullptr)
      loop = when(threads_.is_first_replica(walked_), std::move(loop));
    return rows_ ? joined({rows_->look_ups(), loop}) : loop;
  }

 private:
  [[nodiscard]] Run allowed_run() const {
    if (atomic_) return atomic_run(memory_, region_, threads_.target);
    return memory_.space == Space::Global ? global_run(memory_, region_)
                                          : shared_run(*memory_.layout, memory_.dtype(), region_);
  }

  [[nodiscard]] Expr register_of(const Expr& walked_register) const {
    return Threads::register_of(*fragment_.layout, walked_, walked_register);
  }

  Block gather(const Buffer& vector, const Expr& first) {
    return assign_registers(threads_, vector, 0, run_.width, [&](const Expr& i) {
      return load(fragment_.name, fragment_.dtype(), {register_of(first + i)});
    });
  }

  Block scatter(const Buffer& vector, const Expr& first) {
    return threads_.unrolled("r", run_.width, [&](const Expr& i) -> Block {
      return {{Store{fragment_.name,
                     {register_of(first + i)},
                     cast(load(vector.name, vector.dtype(), {i}), fragment_.dtype())}}};
    });
  }

  [[nodiscard]] Stmt access(const Expr& registers, const SplitIndex& index,
                            const Expr& number) const {
    if (memory_.space == Space::Global) return global_access(registers, index, number);
    return transfer("shared", registers, Threads::shared_address(memory_, region_, walked_, index),
                    {});
  }

  [[nodiscard]] Stmt global_access(const Expr& registers, const SplitIndex& index,
                                   const Expr& number) const {
    const Exprs whole =
        rows_ ? rows_->indices(number, index.sum()[1]) : index.within(region_).sum();
    const Expr in_bounds = in_range(memory_, whole);
    const Expr corner = tensor_offset(memory_, region_.indices(Exprs(index.thread.size(), 0)));
    const Expr place =
        address(memory_.name, rows_ ? tensor_offset(memory_, whole)
                                    : corner + offset_in_tile(index.thread, DType::Int64) +
                                          offset_in_tile(index.constant, DType::Int64));
    if (tile_ != nullptr) {
      return evaluate("copy_async",
                      {Threads::shared_address(*tile_, target_, walked_, index), place, in_bounds},
                      {run_.width});
    }
    if (atomic_ && run_.width > 1)
      return evaluate("atomic_add_vector", {place, registers, in_bounds}, {run_.width});
    if (atomic_) {
      const Expr value = load(registers->name, memory_.dtype(), registers->operands);
      if (memory_.dtype() == DType::Float32 && has_window())
        return through_window("atomic_add_buffer", value, corner, index, {});
      return evaluate("atomic_add_global", {place, value, in_bounds});
    }
    if (run_.width > 1) {
      const int inner = region_.dimensions()[run_.dimension];
      if (!memory_.sizes[inner].is_multiple_of(run_.width)) {
        const Expr count =
            cast(select(in_bounds, memory_.sizes[inner] - whole[inner], 0), DType::Int32);
        return transfer("global_prefix", registers, place, count);
      }
    }
    if (!has_window()) return transfer("global", registers, place, in_bounds);
    return through_window(is_load_ ? "load_buffer" : "store_buffer", registers, corner, index,
                          {run_.width});
  }

  /// An AMD buffer access, which the hardware checks against a window of addresses. A lane that is
  /// out of range passes an offset beyond the window, and so needs no branch.
  [[nodiscard]] Stmt through_window(const std::string& wrapper, const Expr& data,
                                    const Expr& corner, const SplitIndex& index,
                                    std::vector<int64_t> width) const {
    const Expr window = integer(kWindowBytes, DType::UInt32);
    const auto bytes = [&](const Exprs& part) {
      return cast(offset_in_tile(part, DType::Int32) * size_in_bytes(memory_.dtype()),
                  DType::UInt32);
    };
    Expr own = bytes(index.thread);
    Expr common = bytes(index.constant);
    // `common` takes a scalar register, and a tile's stores have too many different values of it.
    if (!is_load_ && !atomic_) own = own + std::exchange(common, zero(DType::UInt32));
    return evaluate(
        wrapper,
        {data, address(memory_.name, corner), window, beyond_if_outside(own, index), common},
        std::move(width));
  }

  /// `offset`, or one beyond the window if the element lies outside the tensor. The window's size
  /// is the sign bit, so each bound takes a subtraction, and no comparison that would need a lane
  /// mask.
  [[nodiscard]] Expr beyond_if_outside(const Expr& offset, const SplitIndex& index) const {
    const Expr window = integer(kWindowBytes, DType::UInt32);
    const Exprs whole = index.within(region_).sum();
    Expr inside = boolean(true);
    Exprs signs;
    const auto wrapping = [](const Expr& value) { return cast(value, DType::UInt32); };
    for (size_t i = 0, next = 0; i < whole.size(); ++i) {
      const Expr& size = memory_.sizes[i];
      const size_t along = region_.ranges[i].extent ? next++ : 0;
      const Expr holds = both(at_most(0, whole[i]), less(whole[i], size));
      if (holds.constant() || !region_.ranges[i].extent || whole[i]->type != DType::Int32 ||
          size->type != DType::Int32) {
        inside = both(inside, holds);
        continue;
      }
      if (!at_most(0, whole[i]).is(1)) signs.push_back(wrapping(whole[i]));
      // All of a thread's elements share the first part.
      const Expr left =
          wrapping(size) - wrapping(region_.ranges[i].start) - wrapping(index.thread[along]);
      if (!less(whole[i], size).is(1)) signs.push_back(left - wrapping(index.constant[along] + 1));
    }
    Expr result = select(inside, offset, window);
    for (const Expr& sign : signs) result = apply(Op::Or, {result, apply(Op::And, {sign, window})});
    return result;
  }

  [[nodiscard]] Expr offset_in_tile(const Exprs& index, DType type) const {
    const std::vector<int> dimensions = region_.dimensions();
    Expr offset = zero(type);
    for (size_t i = 0; i < index.size(); ++i)
      offset = offset + cast(index[i], type) * cast(memory_.strides[dimensions[i]], type);
    return offset;
  }

  /// Whether every element of the tile lies within a window that starts at its corner.
  [[nodiscard]] bool has_window() const {
    if (!threads_.target.buffer_loads || rows_) return false;
    Exprs extents;
    for (int i = 0; i < walked_.rank(); ++i) extents.emplace_back(walked_.extent(i) - 1);
    const Facts reach =
        (offset_in_tile(extents, DType::Int64) * size_in_bytes(memory_.dtype()))->facts;
    return reach.min >= 0 && reach.max <= kWindowBytes - 16;
  }

  [[nodiscard]] Stmt transfer(const std::string& kind, const Expr& registers, const Expr& place,
                              const Expr& guard) const {
    Exprs arguments = is_load_ ? Exprs{registers, place} : Exprs{place, registers};
    if (guard) arguments.push_back(guard);
    return evaluate((is_load_ ? "load_" : "store_") + kind, std::move(arguments), {run_.width});
  }

  static constexpr int64_t kWindowBytes = int64_t{1} << 31;

  Threads& threads_;
  bool atomic_;
  /// Of an asynchronous copy, whose fragment only says which thread moves what.
  const Buffer* tile_;
  bool is_load_;
  const Region& target_;
  const Region& region_;
  Buffer memory_;
  const Buffer& fragment_;
  Run run_;
  Layout walked_;  ///< The fragment's layout, with each access's registers together.
  std::optional<GatheredRows> rows_;
};

}  // namespace

Block lower_copy(const Copy& copy, Threads& threads) { return CopyLowering(copy, threads).run(); }

}  // namespace tlt
