#include "analysis/effects.h"
#include "backends/hip/passes.h"

namespace tlt {
namespace {

/// The buffers whose values can leave the kernel, or meet arithmetic, other than through a gemm.
Names observed_buffers(const Kernel& kernel) {
  Names observed;
  for (const Buffer& tensor : kernel.signature->tensors) observed.insert(tensor.name);
  for (size_t before = 0; before != observed.size();) {
    before = observed.size();
    walk(kernel.body, [&](const Stmt& stmt) {
      const auto* copy = stmt.as<Copy>();
      const auto* store = stmt.as<Store>();
      const bool hides =
          stmt.as<Gemm>() != nullptr ||
          (copy != nullptr && !observed.contains(copy->target.buffer)) ||
          (store != nullptr && store->value->op == Op::Load && !observed.contains(store->buffer));
      if (!hides) observed.merge(own_effects(stmt).reads);
    });
  }
  return observed;
}

}  // namespace

void round_operands(Kernel& kernel, Context& context) {
  if (context.target.rounds_bfloat16) return;
  const Names observed = observed_buffers(kernel);
  const auto round = [&](Stmt& stmt) {
    auto* store = stmt.as<Store>();
    if (store == nullptr || observed.contains(store->buffer)) return;
    const Expr value = store->value;
    if (value->op != Op::Cast || value->type != DType::BFloat16 ||
        value.operand(0)->type != DType::Float32) {
      return;
    }
    store->value = call("to_bf16_operand", {value.operand(0)}, {}, DType::BFloat16);
    context.note(kernel.buffer(store->buffer).location, "`", store->buffer,
                 "` is only multiplied, so it rounds ties away from zero");
  };
  update(kernel.body, [&](Stmt& stmt) {
    if (auto* loop = stmt.as<For>()) update(loop->body, round);
  });
}

}  // namespace tlt
