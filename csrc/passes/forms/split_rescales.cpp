#include <algorithm>
#include <utility>

#include "analysis/dataflow.h"
#include "passes/forms/passes.h"
#include "passes/forms/pieces.h"

namespace tlt {
namespace {

struct Rescale {
  Expr factor;
  Index row;
};

/// Reads `value` as the element times a factor that is computed from fragments, once for each row.
std::optional<Rescale> rescale_in(const Assignment& loop, const Expr& value, const Kernel& kernel) {
  if (value->op != Op::Multiply || loop.indices.size() != 2) return std::nullopt;
  const size_t side = value.operand(0) == loop.element ? 0 : 1;
  const Expr& factor = value.operand(1 - side);
  const Names read = own_effects({Evaluate{factor}}).reads;
  const auto is_fragment = [&](const std::string& name) {
    return kernel.buffer(name).space == Space::Fragment;
  };
  const bool by_first = mentions(factor, {loop.indices[0].name});
  if (value.operand(side) != loop.element || read.empty() ||
      !std::ranges::all_of(read, is_fragment) ||
      by_first == mentions(factor, {loop.indices[1].name}))
    return std::nullopt;
  return Rescale{factor, loop.indices[by_first ? 0 : 1]};
}

/// Where a step's product is made apart and then added to the rescaled sum, the gemm adds to the
/// sum itself. 8-bit products stay apart, since that is how they get a precise sum.
void fold_products(Block& block, const Kernel& kernel, Context& context) {
  for (auto stmt = block.begin(); stmt != block.end(); ++stmt) {
    for (Block* inner : blocks_of(*stmt)) fold_products(*inner, kernel, context);
    std::optional<Assignment> sum = assignment_of(*stmt, kernel);
    if (!sum || sum->value->op != Op::Add || sum->element->type != DType::Float32) continue;
    const size_t side = sum->value.operand(0)->op == Op::Load ? 0 : 1;
    const Expr part = sum->value.operand(side);
    sum->value = Expr(sum->value.operand(1 - side));
    if (part->op != Op::Load || part->operands != sum->element->operands ||
        !rescale_in(*sum, sum->value, kernel) || count_uses(kernel.body, part->name) != 2)
      continue;
    const auto maker = std::find_if(block.begin(), stmt, [&](const Stmt& earlier) {
      return earlier.as<Gemm>() != nullptr && earlier.as<Gemm>()->clear &&
             earlier.as<Gemm>()->c == kernel.buffer(part->name).whole();
    });
    if (maker == stmt || !is_half(kernel.dtype(maker->as<Gemm>()->a)) ||
        kernel.buffer(part->name).space != Space::Fragment || part->type != DType::Float32 ||
        own_effects(*maker).conflicts_with({{}, effects_of(Block(maker + 1, stmt + 1)).writes}))
      continue;
    context.note(stmt->location, "the gemm adds to `", sum->element->name, "` itself");
    Gemm& gemm = *maker->as<Gemm>();
    gemm.c = kernel.buffer(sum->element->name).whole();
    gemm.clear = false;
    stmt->node = sum->loop().node;
    std::rotate(maker, maker + 1, stmt + 1);
  }
}

}  // namespace

void split_rescales(Kernel& kernel, Context& context) {
  fold_products(kernel.body, kernel, context);
  const auto split = [&](Assignment each) -> std::optional<Block> {
    const std::optional<Rescale> rescale = rescale_in(each, each.value, kernel);
    if (!rescale) return std::nullopt;
    if (rescale->factor->op == Op::Load) return Block{each.loop()};
    const Buffer& factors =
        kernel.add_buffer(each.element->name + "_factor", Space::Fragment, rescale->factor->type,
                          {rescale->row.extent->integer});
    const Expr factor = load(factors.name, factors.dtype(), {rescale->row.variable()});
    each.value = each.element * factor;
    return Block{Assignment{{rescale->row}, factor, rescale->factor}.loop(), each.loop()};
  };
  update(kernel.body, [&](Stmt& stmt) {
    if (auto* loop = stmt.as<For>()) change_assignments(loop->body, kernel, split);
  });
}

}  // namespace tlt
