#include "lowering/lower.h"

#include <utility>

#include "passes/layouts/reshapes.h"
#include "support/error.h"

namespace tlt {
namespace {

Block lower_reshape(const Copy& copy, Threads& threads) {
  const Buffer& from = threads.kernel.buffer(copy.source.buffer);
  const Buffer& to = threads.kernel.buffer(copy.target.buffer);
  invariant(reshaped_layout(from, to) == to.layout, "`", to.name, "` is not `", from.name,
            "`, reshaped");
  return assign_registers(threads, to, 0, to.layout->size(Axis::Register),
                          [&](const Expr& r) { return load(from.name, from.dtype(), {r}); });
}

Block lower_statement(Stmt stmt, Threads& threads, const Extension& extension) {
  if (const auto* loop = stmt.as<Parallel>()) return lower_parallel(*loop, threads);
  if (stmt.as<Store>() || stmt.as<Print>()) return lower_uniform(stmt, threads);
  for (Expr* expr : exprs_of(stmt)) *expr = lower_uniform(*expr, threads);
  if (const auto* copy = stmt.as<Copy>(); copy != nullptr && is_reshape(*copy, threads.kernel))
    return lower_reshape(*copy, threads);
  if (auto special = extension ? extension(stmt) : std::nullopt) return *special;
  if (const auto* copy = stmt.as<Copy>()) return lower_copy(*copy, threads);
  if (const auto* gemm = stmt.as<Gemm>()) return lower_gemm(*gemm, threads);
  if (const auto* reduce = stmt.as<Reduce>()) return lower_reduce(*reduce, threads);
  if (stmt.as<Barrier>() != nullptr) return threads.barrier;
  threads.scopes.push_back({stmt.as<For>()});
  for (Block* inner : blocks_of(stmt)) *inner = lower_block(*inner, threads, extension);
  Block block = std::move(threads.scopes.back().before);
  threads.scopes.pop_back();
  block.push_back(std::move(stmt));
  return block;
}

/// Whether values are casts of E4M3 numbers that lie two by two in halves of registers. NVIDIA
/// widens such a pair at once.
bool widens_pairs(int64_t count, const std::function<Expr(const Expr&)>& value,
                  const Threads& threads) {
  const Target& target = threads.target;
  if (target.platform != Platform::Cuda || !target.float8()) return false;
  for (int64_t i = 0; i < count; i += 2) {
    const Expr first = value(i);
    if (first->op != Op::Cast) return false;
    const Expr& held = first.operand(0);
    if (held->op != Op::Load || held->type != DType::Float8 || held->operands.size() != 1)
      return false;
    const Space space = threads.kernel.buffer(held->name).space;
    if (space == Space::Global || space == Space::Shared || !held.operand(0).is_multiple_of(2) ||
        value(i + 1) != cast(load(held->name, held->type, {held.operand(0) + 1}), first->type))
      return false;
  }
  return true;
}

}  // namespace

Block lower_block(const Block& block, Threads& threads, const Extension& extension) {
  Block result;
  for (const Stmt& stmt : block) {
    Block lowered = lower_statement(stmt, threads, extension);
    for (Stmt& part : lowered) {
      if (part.location.file.empty()) part.location = stmt.location;
    }
    append(result, std::move(lowered));
  }
  return result;
}

void flatten_buffers(Kernel& kernel) {
  for (Buffer& buffer : kernel.buffers) {
    if (buffer.space == Space::Shared) continue;
    buffer.sizes = {buffer.layout ? buffer.layout->size(Axis::Register) : buffer.elements()};
    buffer.space = Space::Local;
    buffer.layout.reset();
  }
}

Block assign_registers(Threads& threads, const Buffer& to, const Expr& at, int64_t count,
                       const std::function<Expr(const Expr&)>& value) {
  const auto converted = [&](const Expr& i) { return cast(value(i), to.dtype()); };
  const Expr sample = converted(0);
  if (is_half(to.dtype()) && count % 2 == 0 && at.is_multiple_of(2) &&
      widens_pairs(count, converted, threads)) {
    return threads.unrolled("r", count / 2, [&](const Expr& i) -> Block {
      const Expr first = converted(i * 2).operand(0);
      return {evaluate("widen_pair",
                       {address(to.name, at + i * 2), address(first->name, first.operand(0))})};
    });
  }
  const bool in_pairs = is_half(to.dtype()) && sample->op == Op::Cast && count % 2 == 0 &&
                        sample.operand(0)->type == DType::Float32 && at.is_multiple_of(2);
  if (!in_pairs) {
    return threads.unrolled("r", count, [&](const Expr& i) -> Block {
      return {{Store{to.name, {at + i}, converted(i)}}};
    });
  }
  return threads.unrolled("r", count / 2, [&](const Expr& i) -> Block {
    return {evaluate("convert_pair", {address(to.name, at + i * 2), converted(i * 2).operand(0),
                                      converted(i * 2 + 1).operand(0)})};
  });
}

}  // namespace tlt
