#include <utility>

#include "analysis/bounds.h"
#include "backends/cpu/passes.h"
#include "backends/cpu/tiles.h"
#include "ir/merges.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace tlt::cpu {
namespace {

constexpr int64_t kLargestStackArray = 4096;  // In bytes.
constexpr int64_t kLargestWorkspace = int64_t{1} << 30;

Expr is_inside(const Buffer& buffer, const Exprs& indices) {
  return buffer.space == Space::Global ? in_range(buffer, indices) : boolean(true);
}

Expr atomic_call(const Expr& place, const Expr& value) {
  if (const std::optional<Merge> merge = merge_of(value)) {
    return call("atomic_merge", {place, value.operand(0)}, {static_cast<int64_t>(*merge)},
                value->type);
  }
  const int relaxed = __ATOMIC_RELAXED;
  return value->type == DType::Int64
             ? call("__atomic_fetch_add", {place, value, relaxed}, {}, DType::Int64)
             : call("atomic_add_global", {place, value}, {}, value->type);
}

Block lower_store(const Kernel& kernel, const Store& store) {
  const Buffer& buffer = kernel.buffer(store.buffer);
  const Expr offset = offset_of(buffer, store.indices);
  const Expr inside = is_inside(buffer, store.indices);
  if (!store.atomic) return when(inside, {{Store{buffer.name, {offset}, store.value}}});
  const Expr found = atomic_call(address(buffer.name, offset), store.value);
  if (store.previous.empty()) return when(inside, {{Evaluate{found}}});
  return {{Store{
      store.previous,
      {0},
      cast(select(inside, found, zero(found->type)), kernel.buffer(store.previous).dtype())}}};
}

void plan_workspace(Kernel& kernel) {
  int64_t used = 0;
  for (Buffer& tile : kernel.buffers) {
    tile.sizes = {tile.slot_elements()};
    tile.layout.reset();
    if (tile.space == Space::Local && tile.bytes() <= kLargestStackArray) continue;
    tile.space = Space::Shared;
    tile.offset = used;
    used = round_up(used + tile.bytes(), kCacheLine);
  }
  require(used <= kLargestWorkspace, kernel.location, "the tiles of `", kernel.name, "` take ",
          used, " bytes, and the limit is ", kLargestWorkspace, ". Use smaller tiles.");
}

}  // namespace

void lower_accesses(Kernel& kernel, Context& /*context*/) {
  rewrite_exprs(kernel.body, [&](const Expr& node) {
    if (node->op != Op::Load) return node;
    const Buffer& buffer = kernel.buffer(node->name);
    const Expr value = load(buffer.name, node->type, {offset_of(buffer, node->operands)});
    return select(is_inside(buffer, node->operands), value, zero(node->type));
  });
  rewrite(kernel.body, [&](Stmt stmt) -> Block {
    if (stmt.as<Barrier>()) return {};
    const auto* store = stmt.as<Store>();
    return store ? lower_store(kernel, *store) : Block{std::move(stmt)};
  });
  plan_workspace(kernel);
}

}  // namespace tlt::cpu
