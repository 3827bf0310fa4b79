#include <algorithm>
#include <utility>

#include "analysis/effects.h"
#include "passes/layouts/passes.h"

namespace tlt {
namespace {

/// Whether only gemms read a buffer, and only copies of its own type write it.
bool only_carries_operands(const Buffer& buffer, const Kernel& kernel) {
  bool holds = true;
  walk(kernel.body, [&](const Stmt& stmt) {
    if (!own_effects(stmt).touches(buffer.name)) return;
    const auto* copy = stmt.as<Copy>();
    const auto* gemm = stmt.as<Gemm>();
    holds &= copy != nullptr ? copy->source.buffer != buffer.name && !copy->atomic &&
                                   kernel.dtype(copy->source) == buffer.dtype()
                             : gemm != nullptr && gemm->c.buffer != buffer.name;
  });
  return holds;
}

int64_t shared_bytes_with(const Names& widened, const Kernel& kernel) {
  int64_t bytes = 0;
  for (const Buffer& tile : kernel.buffers) {
    if (tile.space == Space::Shared) bytes += tile.bytes() * (widened.contains(tile.name) ? 2 : 1);
  }
  return bytes;
}

}  // namespace

void widen_operands(Kernel& kernel, Context& context) {
  const auto is_narrow = [&](const Region& operand) {
    return context.target.multiplied_as(kernel.dtype(operand)) != kernel.dtype(operand);
  };
  Names carriers;
  for (const Gemm* gemm : find_all<Gemm>(kernel.body)) {
    for (const Region& operand : {gemm->a, gemm->b}) {
      if (!is_narrow(operand) || gemm->plan) continue;
      const Buffer& buffer = kernel.buffer(operand.buffer);
      if (buffer.space == Space::Shared && !buffer.layout && only_carries_operands(buffer, kernel))
        carriers.insert(buffer.name);
    }
  }
  if (shared_bytes_with(carriers, kernel) > context.shared_bytes()) carriers.clear();
  for (const std::string& name : carriers) {
    Buffer& tile = kernel.own_buffer(name);
    context.note(tile.location, "`", name, "` holds float16: ", context.target.name,
                 " multiplies no ", tile.dtype());
    tile.element = type_name(DType::Float16);
  }
  rewrite(kernel.body, [&](Stmt stmt) {
    Block block;
    if (auto* gemm = stmt.as<Gemm>(); gemm != nullptr && !gemm->plan) {
      for (Region* operand : {&gemm->a, &gemm->b}) {
        if (!is_narrow(*operand)) continue;
        const Region wide = kernel
                                .add_buffer(operand->buffer + "_widened", Space::Fragment,
                                            DType::Float16, operand->shape())
                                .whole();
        block.push_back({Copy{std::exchange(*operand, wide), wide}});
      }
    }
    block.push_back(std::move(stmt));
    return block;
  });
}

}  // namespace tlt
