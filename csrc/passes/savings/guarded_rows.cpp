#include "passes/savings/guarded_rows.h"

#include <utility>

#include "analysis/effects.h"
#include "passes/forms/find_gathers.h"

namespace tlt {

const If* guarded_row(const Stmt& stmt) {
  const auto* loop = stmt.as<Parallel>();
  if (loop == nullptr || loop->layout || loop->indices.size() != 2 || loop->body.size() != 1)
    return nullptr;
  const auto* branch = loop->body[0].as<If>();
  const bool fits = branch != nullptr && branch->otherwise.empty() && branch->then.size() == 1 &&
                    branch->then[0].as<Store>() != nullptr &&
                    !mentions(branch->condition, {loop->indices[1].name});
  return fits ? branch : nullptr;
}

void load_rows_in_runs(Kernel& kernel, Context& /*context*/) {
  constexpr int64_t kVectorBytes = 16;
  replace_all<Parallel>(kernel.body, [&](Stmt stmt) -> Block {
    const If* branch = guarded_row(stmt);
    if (branch == nullptr) return {std::move(stmt)};
    const Store& store = *branch->then[0].as<Store>();
    const Expr element = copied_value(store, kernel);
    Parallel& loop = *stmt.as<Parallel>();
    const Index column = loop.indices[1];
    const int64_t width = kVectorBytes / size_in_bytes(element->type);
    if (kernel.buffer(store.buffer).space != Space::Shared || store.atomic ||
        element->op != Op::Load || !is_stable(element, kernel) ||
        !is_stable(branch->condition, kernel) || store.indices.back() != column.variable() ||
        column.extent->integer % width != 0)
      return {std::move(stmt)};
    const Index run{kernel.fresh_name("run"), column.extent / width};
    For elements{kernel.fresh_name("element"), 0, width, For::Kind::Unrolled};
    elements.body =
        substitute(branch->then, {{column.name, run.variable() * width + elements.variable()}});
    loop.indices[1] = run;
    loop.body[0].as<If>()->then = {{std::move(elements), stmt.location}};
    return {std::move(stmt)};
  });
}

}  // namespace tlt
