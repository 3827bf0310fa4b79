#include "passes/skip_unit_scaling.h"

#include <utility>

#include "analysis/accesses.h"
#include "ir/visit.h"

namespace tlt {
namespace {

/// The test pays when each factor scales at least this many registers.
constexpr int64_t kLeastRatio = 8;

/// The fragment by which a statement scales or shifts a far larger one, or null.
const Buffer* factor_of(const Stmt& stmt, const Kernel& kernel) {
  const Store* store = sole_store(stmt);
  if (store == nullptr) return nullptr;
  const Op op = store->value->op;
  if (op != Op::Multiply && op != Op::Subtract) return nullptr;
  const Buffer& scaled = kernel.buffer(store->buffer);
  const Expr before = load(scaled.name, scaled.dtype(), store->indices);
  for (int side = 0; side < (op == Op::Multiply ? 2 : 1); ++side) {
    const Expr& other = store->value.operand(1 - side);
    if (store->value.operand(side) != before || other->op != Op::Load) continue;
    const Buffer& factor = kernel.buffer(other->name);
    if (scaled.space == Space::Fragment && factor.space == Space::Fragment &&
        scaled.layout->size(Axis::Register) >= kLeastRatio * factor.layout->size(Axis::Register)) {
      return &factor;
    }
  }
  return nullptr;
}

int neutral_of(const Stmt& stmt) { return sole_store(stmt)->value->op == Op::Multiply ? 1 : 0; }

Block guarded(Stmt scaling, const Buffer& factor, Kernel& kernel) {
  const std::string flag =
      kernel.add_buffer(factor.name + "_matters", Space::Local, DType::Bool, {1}).name;
  const Expr matters = load(flag, DType::Bool, {0});
  Parallel test{{}, {}, factor.layout};
  Exprs indices;
  for (const Expr& size : factor.sizes) {
    indices.push_back(test.indices.emplace_back(Index{kernel.fresh_name("e"), size}).variable());
  }
  const Expr differs =
      apply(Op::NotEqual, {load(factor.name, factor.dtype(), indices), neutral_of(scaling)});
  test.body = {{Store{flag, {0}, either(matters, differs)}}};
  return {{Store{flag, {0}, boolean(false)}},
          {std::move(test)},
          {If{call("warp_any", {matters}, {}, DType::Bool), {std::move(scaling)}}}};
}

}  // namespace

void skip_unit_scaling(Kernel& kernel, Context& context) {
  update(kernel.body, [&](Stmt& outer) {
    auto* loop = outer.as<For>();
    if (loop == nullptr) return;
    Block body;
    for (Stmt& stmt : loop->body) {
      const Buffer* factor = factor_of(stmt, kernel);
      if (factor != nullptr)
        context.note(stmt.location, "skipped while `", factor->name, "` is ", neutral_of(stmt));
      append(body, factor != nullptr ? guarded(std::move(stmt), *factor, kernel)
                                     : Block{std::move(stmt)});
    }
    loop->body = std::move(body);
  });
}

}  // namespace tlt
