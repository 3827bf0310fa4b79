#include <algorithm>
#include <utility>

#include "analysis/dataflow.h"
#include "passes/savings/passes.h"
#include "passes/savings/warp_vote.h"

namespace tlt {
namespace {

/// The fragment `limit`, if the statement is `parallel { if limit[i] < maximum[i] { ... } }`.
std::string limit_in(const Stmt& stmt, const std::string& maximum) {
  const auto* loop = stmt.as<Parallel>();
  const If* branch = loop != nullptr && loop->body.size() == 1 ? loop->body[0].as<If>() : nullptr;
  if (branch == nullptr || !branch->otherwise.empty() || branch->condition->op != Op::Less)
    return "";
  const Expr& limit = branch->condition.operand(0);
  const Expr& top = branch->condition.operand(1);
  const bool compares = limit->op == Op::Load && top->op == Op::Load && top->name == maximum &&
                        limit->operands == top->operands;
  return compares ? limit->name : "";
}

Stmt with_scope(Stmt reduction, Reduce::Scope scope) {
  reduction.as<Reduce>()->scope = scope;
  return reduction;
}

/// Replaces a reduction and the loops that it guards.
Block guarded(const Stmt& stmt, const Buffer& limit, Block rare, Kernel& kernel) {
  const Buffer& top = kernel.buffer(stmt.as<Reduce>()->result.buffer);
  rare.insert(rare.begin(), with_scope(stmt, Reduce::Scope::Across));
  const auto passes = [&](const Exprs& at) {
    return less(load(limit.name, limit.dtype(), at), load(top.name, top.dtype(), at));
  };
  return joined({{with_scope(stmt, Reduce::Scope::Within)},
                 if_any_in_warp(top, passes, std::move(rare), kernel)});
}

/// The same, with a test on the floats' bits. A negative limit or a NaN takes the slow path.
/// The largest bits are the largest float unless they are negative or a NaN, so that path seldom
/// compares the floats too.
Block guarded_by_bits(const Stmt& stmt, const Buffer& limit, Block rare, Kernel& kernel) {
  const auto bits_like = [&](const Region& floats) -> const Buffer& {
    const Buffer& like = kernel.buffer(floats.buffer);
    return kernel.add_buffer(like.name + "_bits", Space::Fragment, DType::Int32, like.shape(),
                             like.layout);
  };
  const auto as = [](const Expr& value, DType type) {
    return apply(Op::Reinterpret, {value, type_name(type)});
  };
  const Reduce& reduce = *stmt.as<Reduce>();
  const Buffer& bits = bits_like(reduce.source);
  const Buffer& bound = bits_like(reduce.result);
  Block block{for_each_element(bits, kernel,
                               [&](const Exprs& at) {
                                 return Store{bits.name, at,
                                              as(load(reduce.source.buffer, DType::Float32, at),
                                                 DType::Int32)};
                               }),
              {Reduce{Reduce::Kind::Max, bits.whole(), bound.whole(), reduce.dimension, false,
                      Reduce::Scope::Within}}};
  const auto found = [&](const Exprs& at) {
    return as(load(bound.name, DType::Int32, at), DType::Float32);
  };
  const auto may_pass = [&](const Exprs& at) {
    const Expr most = load(limit.name, limit.dtype(), at);
    return either_eagerly(less(most, 0), negation(at_most(found(at), most)));
  };
  const Buffer& top = kernel.buffer(reduce.result.buffer);
  const auto take = [&](const Exprs& at) { return Store{top.name, at, found(at)}; };
  const auto misleads = [&](const Exprs& at) { return negation(at_most(0, found(at))); };
  rare = joined({{for_each_element(top, kernel, take)},
                 if_any_in_warp(bound, misleads, {with_scope(stmt, Reduce::Scope::Within)}, kernel),
                 {with_scope(stmt, Reduce::Scope::Across)},
                 rare});
  return joined({block, if_any_in_warp(bound, may_pass, std::move(rare), kernel)});
}

bool writes_memory(const Block& block, const Kernel& kernel) {
  return std::ranges::any_of(effects_of(block).writes, [&](const std::string& name) {
    return kernel.buffer(name).space <= Space::Shared;
  });
}

void guard_in(Block& block, Kernel& kernel, Context& context) {
  for (size_t position = 0; position + 1 < block.size(); ++position) {
    const auto stmt = block.begin() + static_cast<ptrdiff_t>(position);
    const auto* reduce = stmt->as<Reduce>();
    if (reduce == nullptr || reduce->kind != Reduce::Kind::Max || reduce->accumulate ||
        reduce->scope != Reduce::Scope::Whole)
      continue;
    const Buffer& top = kernel.buffer(reduce->result.buffer);
    const std::string limit = limit_in(stmt[1], top.name);
    if (limit.empty()) continue;
    const auto end = std::find_if(stmt + 1, block.end(), [&](const Stmt& later) {
      return limit_in(later, top.name) != limit;
    });
    Block rare(stmt + 1, end);
    const char* const why_not =
        !reduce->scratch.empty()
            ? "several warps share each row, which `T.GemmWarpPolicy.FullRow` avoids"
        : kernel.buffer(limit).layout != top.layout ? "its limit has another layout"
        : count_readers(rare, top.name) != count_readers(kernel.body, top.name)
            ? "it is also used where it does not pass its limit"
        : writes_memory(rare, kernel)
            ? "what depends on it writes memory, for which all warps may have to meet"
            : nullptr;
    if (why_not != nullptr) {
      context.note(stmt->location, "declined to guard `", top.name, "`: ", why_not);
      continue;
    }

    context.note(stmt->location, "threads combine `", top.name, "` only when it passes `", limit,
                 "`");
    const bool by_bits = context.target.integer_max3 && top.dtype() == DType::Float32 &&
                         kernel.dtype(reduce->source) == DType::Float32;
    const Block replacement =
        (by_bits ? guarded_by_bits : guarded)(*stmt, kernel.buffer(limit), std::move(rare), kernel);
    block.insert(block.erase(stmt, end), replacement.begin(), replacement.end());
  }
}

}  // namespace

void guard_maxima(Kernel& kernel, Context& context) {
  update(kernel.body, [&](Stmt& stmt) {
    if (auto* loop = stmt.as<For>()) guard_in(loop->body, kernel, context);
  });
}

}  // namespace tlt
