#include <utility>

#include "passes/meaning/passes.h"

namespace tlt {

void hoist_conditions(Kernel& kernel, Context& context) {
  replace_all<For>(kernel.body, [&](Stmt stmt) -> Block {
    auto* loop = stmt.as<For>();
    if (!loop->condition) return {std::move(stmt)};
    if (loop->kind == For::Kind::Pipelined)
      context.note(stmt.location, "declined to overlap this loop's steps: it may end early");
    const std::string flag = kernel.add_buffer("goes_on", Space::Local, DType::Bool, {1}).name;
    const Stmt test{Store{flag, {0}, loop->condition}, stmt.location};
    loop->condition = load(flag, DType::Bool, {0});
    loop->kind = For::Kind::Serial;
    loop->stages = {};
    loop->body.push_back(test);
    return {test, std::move(stmt)};
  });
}

}  // namespace tlt
