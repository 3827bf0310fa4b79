#include "analysis/shifts.h"

#include <algorithm>
#include <map>
#include <utility>

#include "analysis/effects.h"
#include "analysis/variation.h"

namespace tlt {
namespace {

using Kind = Variation::Kind;
using Buffers = std::map<std::string, Variation>;

/// As the next step sees it, for which this step's new maximum is the old one.
Variation a_step_later(Variation value, const Location& location) {
  if (value.kind == Kind::Unknown) return value;
  if (value.is_fixed()) return {};
  if (value.kind > Kind::Weight || value.before != real(0)) return Variation::unknown(location);
  value.pure = value.is_maximum(true);
  value.before = std::exchange(value.after, real(0));
  value.score = real(0);
  return value;
}

/// An abstract interpreter of the whole kernel.
class Follower {
 public:
  Follower(const std::string& maximum, const Reduce& reduce, const For& loop, const Kernel& kernel)
      : maximum_(maximum), reduce_(reduce), loop_(loop), kernel_(kernel) {}

  std::optional<Leeway> run() {
    follow(kernel_.body);
    if (!is_running_) return std::nullopt;
    Expr gain = real(0);
    for (const Expr& each : gains_) gain = gain + apply(Op::Abs, {each});
    if (gains_.empty() && !objection_) objection_ = loop_.body.front().location;
    return Leeway{scale_, gain, objection_};
  }

 private:
  void follow(const Block& block) {
    for (const Stmt& stmt : block) {
      here_ = stmt.location;
      for (const Region* region : regions_of(stmt)) {
        for (const Range& range : region->ranges) demand_fixed({range.start, range.end});
      }
      std::visit([&](const auto& node) { follow(node); }, stmt.node);
    }
  }

  void follow(const Let& let) {
    Variation& value = lets_[let.name] = of(let.value);
    const bool is_uniform = is_before_loop_ && parallel_ == nullptr && value.is_fixed();
    if (is_uniform && !value.constant) value.constant = let.variable();
  }

  void follow(const Store& store) {
    demand_fixed(store.indices);
    Variation value = of(store.value);
    if (value.row) {
      const auto index = std::ranges::find(store.indices, value.row);
      value.row = index - store.indices.begin();
      if (index == store.indices.end()) value = value.is_fixed() ? Variation{} : unknown();
    }
    const bool is_whole = parallel_ != nullptr && !store.atomic &&
                          kernel_.buffer(store.buffer).space == Space::Fragment;
    set(store.buffer, store.atomic && !value.is_fixed() ? unknown() : value, is_whole);
  }

  void follow(const Copy& copy) {
    const Expr converted =
        cast(variable("", kernel_.dtype(copy.source)), kernel_.dtype(copy.target));
    Variation value = of(copy.source);
    if (converted->op == Op::Cast) value = variation_of(converted, {value, {}}, here_);
    const bool is_whole = is_all(copy.target) && !copy.atomic;
    set(copy.target.buffer, is_whole || value.is_fixed() ? value : unknown(), is_whole);
  }

  void follow(const Gemm& gemm) {
    const auto as_factor = [&](const Region& operand, int k_dimension, int result_dimension) {
      Variation value = of(operand);
      if (value.is_fixed() || value.kind == Kind::Unknown) return value;
      if (value.kind != Kind::Weight || value.row.is(k_dimension)) return unknown();
      value.row = result_dimension;
      return value;
    };
    const Variation product = operate(Op::Multiply, as_factor(gemm.a, gemm.k_of_a(), 0),
                                      as_factor(gemm.b, gemm.k_of_b(), 1));
    set(gemm.c.buffer, gemm.clear ? product : operate(Op::Add, of(gemm.c), product), true);
  }

  void follow(const Reduce& reduce) {
    Variation value = of(reduce.source);
    const bool sums_rows = reduce.kind == Reduce::Kind::Sum && value.kind == Kind::Weight &&
                           reduce.source.shape().size() == 2 && !value.row.is(reduce.dimension) &&
                           kernel_.dtype(reduce.result) == DType::Float32;
    if (&reduce == &reduce_ && value.is_fixed()) {
      buffers_[reduce.source.buffer] = {
          .score = real(1), .pure = true, .row = 1 - reduce.dimension};
      value = {.kind = Kind::Peak, .score = real(1), .row = 0};
    } else if (sums_rows) {
      value.row = 0;
      value.pure = false;
    } else if (value.kind != Kind::Unknown) {
      value = value.is_fixed() ? Variation{} : unknown();
    }
    if (reduce.accumulate) {
      const Op op = reduce.kind == Reduce::Kind::Sum   ? Op::Add
                    : reduce.kind == Reduce::Kind::Max ? Op::Max
                                                       : Op::Min;
      value = operate(op, of(reduce.result), value);
    }
    set(reduce.result.buffer, value, true);
  }

  void follow(const If& branch) {
    demand_fixed({branch.condition});
    Buffers other = buffers_;
    follow(branch.then);
    std::swap(other, buffers_);
    follow(branch.otherwise);
    join(other);
  }

  void follow(const Parallel& loop) {
    parallel_ = &loop;
    follow(loop.body);
    parallel_ = nullptr;
  }

  void follow(const For& loop) {
    demand_fixed({loop.start, loop.end, loop.condition});
    if (&loop == &loop_) return follow_steps();
    for (bool changed = true; changed;) {
      const Buffers before = buffers_;
      follow(loop.body);
      demand_fixed({loop.condition});
      changed = join(before);
    }
  }

  void follow(const Print& print) { demand_fixed(print.values); }
  void follow(const auto& /*other*/) {}

  /// Guesses how each buffer varies at the start of a step, and then checks that a step keeps that.
  void follow_steps() {
    is_before_loop_ = false;
    for (auto& [name, value] : buffers_) {
      if (!value.is_fixed()) value = unknown();  // It belongs to an earlier run of the loop.
    }
    Buffers start = buffers_;
    const Names written = effects_of(loop_.body).writes;
    const auto step = [&](const Buffers& from) {
      buffers_ = from;
      buffers_[maximum_] = {.before = real(1), .pure = true, .row = 0};
      update_ = nullptr;
      follow(loop_.body);
      is_running_ |= buffers_[maximum_].is_maximum(true);
      for (const std::string& name : written) buffers_[name] = a_step_later(buffers_[name], here_);
    };
    const std::optional<Location> earlier = objection_;
    const bool starts_fixed = start[maximum_].is_fixed();
    Buffers zeros = start;
    for (const std::string& name : written) zeros[name] = {.kind = Kind::Zero};
    step(zeros);
    objection_ = earlier;
    for (const std::string& name : written) {
      if (start[name].is_fixed()) start[name] = buffers_[name];
    }
    for (bool changed = true; changed;) {
      step(start);
      changed = false;
      for (const std::string& name : written) {
        if (start[name].kind == Kind::Unknown || start[name].varies_like(buffers_[name])) continue;
        start[name] = buffers_[name].kind == Kind::Unknown ? buffers_[name] : unknown();
        changed = true;
      }
    }
    if (!starts_fixed || !buffers_[maximum_].is_maximum(false)) object(buffers_[maximum_]);
    buffers_ = std::move(start);
  }

  Variation of(const Expr& expr) {
    if (expr->op == Op::Variable) {
      const auto let = lets_.find(expr->name);
      if (let != lets_.end()) return let->second;
      const bool is_argument =
          std::ranges::count(kernel_.signature->symbols, expr->name, &Symbol::name) > 0;
      return {.constant = is_argument ? expr : Expr()};
    }
    if (expr->op <= Op::TypeName)
      return expr == real(0) ? Variation{.kind = Kind::Zero, .pure = true, .constant = expr}
                             : Variation{.constant = expr};
    if (expr->op == Op::Load) {
      demand_fixed(expr->operands);
      Variation value = buffers_[expr->name];
      if (value.row) value.row = Expr(expr.operand(value.row->integer));
      return value;
    }
    std::vector<Variation> operands;
    Exprs constants;
    for (const Expr& operand : expr->operands) {
      operands.push_back(of(operand));
      if (operands.back().constant) constants.push_back(operands.back().constant);
    }
    if (expr->op < Op::Add) return operands.empty() ? Variation{} : unknown();
    if (constants.size() == operands.size()) return {.constant = with_operands(expr, constants)};
    return result_of(expr, operands, &*expr);
  }

  Variation of(const Region& region) {
    const Variation& value = buffers_[region.buffer];
    return is_all(region) || value.kind == Kind::Unknown ? value
           : value.is_fixed()                            ? Variation{}
                                                         : unknown();
  }

  Variation operate(Op op, const Variation& a, const Variation& b) {
    const Expr some = variable("", DType::Float32);
    return result_of(apply(op, {some, some}), {a, b}, &reduce_);
  }

  /// The one place where the old maximum meets the step's own defines the new one.
  Variation result_of(const Expr& expr, const std::vector<Variation>& operands, const void* place) {
    for (size_t side = 0; side < 2 && expr->op == Op::Max; ++side) {
      const Variation& a = operands[side];
      const Variation& b = operands[1 - side];
      if (a.kind == Kind::Peak && b.is_fixed()) return a;
      if (a.row != b.row || !b.is_maximum(false)) continue;
      if (a.is_maximum(true)) return a;
      if (a.kind != Kind::Peak || (update_ != nullptr && update_ != place)) continue;
      update_ = place;
      scale_ = a.score;
      return {.after = real(1), .pure = true, .row = a.row};
    }
    Variation value = variation_of(expr, operands, here_);
    if (value.kind != Kind::Weight) return value;
    value.pure = value.pure && scale_ && value.before == real(0) &&
                 are_equal(value.score * real(-1), value.after * scale_);
    const Expr gain = value.after * real(-1);
    const auto is_known = [&](const Expr& known) { return are_equal(known, gain); };
    if (value.after != real(0) && std::ranges::none_of(gains_, is_known)) gains_.push_back(gain);
    return value;
  }

  void set(const std::string& buffer, Variation value, bool is_whole) {
    if (kernel_.buffer(buffer).space == Space::Global) return object(value);
    value.constant = {};
    buffers_[buffer] = is_whole ? value : either_of(buffers_[buffer], value, here_);
  }

  /// Returns whether that differs from `other`.
  bool join(Buffers other) {
    bool differs = false;
    for (const auto& [name, value] : other) buffers_.try_emplace(name);
    for (auto& [name, value] : buffers_) {
      const Variation& old = other[name];
      const bool is_same =
          old.varies_like(value) && old.pure == value.pure && old.score == value.score;
      if (!is_same) value = either_of(old, value, here_);
      differs |= !old.varies_like(value) || old.pure != value.pure;
    }
    return differs;
  }

  void demand_fixed(const Exprs& values) {
    for (const Expr& value : values) {
      if (value) object(of(value));
    }
  }

  void object(const Variation& value) {
    if (!value.is_fixed() && !objection_)
      objection_ = value.kind == Kind::Unknown ? value.cause : here_;
  }

  [[nodiscard]] Variation unknown() const { return Variation::unknown(here_); }
  [[nodiscard]] bool is_all(const Region& region) const {
    return region == kernel_.buffer(region.buffer).whole();
  }

  const std::string& maximum_;
  const Reduce& reduce_;
  const For& loop_;
  const Kernel& kernel_;
  Buffers buffers_;
  std::map<std::string, Variation> lets_;
  Location here_;
  const Parallel* parallel_ = nullptr;
  bool is_before_loop_ = true;
  bool is_running_ = false;
  const void* update_ = nullptr;
  Expr scale_;
  Exprs gains_;
  std::optional<Location> objection_;
};

}  // namespace

std::optional<Leeway> leeway_of(const std::string& fragment, const Reduce& reduce, const For& loop,
                                const Kernel& kernel) {
  const auto is_rows = [&](const std::string& name) {
    const Buffer& rows = kernel.buffer(name);
    return rows.space == Space::Fragment && rows.dtype() == DType::Float32 && rows.rank() == 1 &&
           rows.shape() == reduce.result.shape();
  };
  if (!is_rows(fragment) || !is_rows(reduce.result.buffer) || reduce.source.shape().size() != 2)
    return std::nullopt;
  return Follower(fragment, reduce, loop, kernel).run();
}

}  // namespace tlt
