// The back end for AMD's cards: MFMA or WMMA, swizzled LDS, and prefetch through registers.
#include <algorithm>
#include <utility>

#include "analysis/dataflow.h"
#include "backends/hip/order/touches.h"
#include "backends/hip/passes.h"
#include "backends/hip/slice_epilogue.h"
#include "backends/pipeline.h"
#include "emit/gpu_kernel.h"
#include "lowering/lower.h"
#include "passes/layouts/passes.h"
#include "passes/placement/passes.h"
#include "passes/savings/passes.h"
#include "schedule/passes.h"
#include "support/embedded.h"

namespace tlt {
namespace {

/// The hardware counts a grid's threads in 32 bits, so a large grid takes several launches. Each
/// adds its own offset: `let block = block_of_launch + $on_host($first_block())`.
void offset_blocks(Kernel& kernel, Context& /*context*/) {
  Index& block = kernel.grid.at(0);
  const std::string whole = std::exchange(block.name, kernel.fresh_name("block_of_launch"));
  const Expr first = call("first_block", {}, {}, DType::Int32);
  const Let let{whole, block.variable() + call("on_host", {first}, {}, DType::Int32)};
  kernel.body.insert(kernel.body.begin(), {let});
}

/// Whether a barrier may have to order accesses to a tensor. Requires: only the program's own
/// barriers are in place.
bool barriers_order_tensors(const Kernel& kernel) {
  return !find_all<Barrier>(kernel.body).empty() ||
         std::ranges::any_of(kernel.signature->tensors,
                             [&](const Buffer& tensor) { return is_revisited(tensor, kernel); });
}

/// LLVM keeps some of C++'s short circuits as branches, and schedules nothing across one.
Expr without_branches(const Expr& condition, const Kernel& kernel) {
  if ((condition->op != Op::And && condition->op != Op::Or) ||
      !is_harmless(condition.operand(1), kernel))
    return condition;
  return call(condition->op == Op::And ? "both_hold" : "either_holds",
              {without_branches(condition.operand(0), kernel),
               without_branches(condition.operand(1), kernel)},
              {}, DType::Bool);
}

void lower(Kernel& kernel, Context& context) {
  Threads threads(kernel, context.target);
  const Let sign{kernel.fresh_name("sign"), call("sign_bit", {}, {}, DType::UInt32)};
  kernel.body = joined({{{threads.lane}, {threads.warp}, {sign}},
                        lower_with_sliced_epilogue(kernel.body, threads, context)});
  flatten_buffers(kernel);
  rewrite_exprs(kernel.body, [&](const Expr& expr) {
    if (expr->op == Op::Select && is_float(expr->type))
      return select(without_branches(expr.operand(0), kernel), expr.operand(1), expr.operand(2));
    if (expr->op != Op::Call || !expr->name.ends_with("_buffer")) return expr;
    return rewrite(expr, [&](const Expr& part) {
      if (part->op != Op::And) return part;
      if (part->type == DType::Bool) return call("both_hold", part->operands, {}, DType::Bool);
      const bool takes_sign = part.operand(1).is(int64_t{1} << 31);
      return takes_sign ? apply(Op::And, {part.operand(0), sign.variable()}) : part;
    });
  });
}

/// LLVM turns the addition of a constant into an OR where it sees that no bits overlap. It then
/// keeps each such address of LDS in a register of its own. Added to the pointer, a constant ends
/// up in the instruction:
///
///     $load_shared<8>(&a, &tile[own + 2048])  =>  $load_shared_beyond<8>(&a, &tile[own], 2048)
void split_offsets(Kernel& kernel, Context& /*context*/) {
  rewrite_exprs(kernel.body, [&](const Expr& expr) {
    if (expr->op != Op::Call || expr->name != "load_shared") return expr;
    const Expr& place = expr.operand(1);
    const Expr& index = place.operand(0);
    if (index->op != Op::Add || !index.operand(1).constant() || index.operand(0)->facts.min < 0)
      return expr;
    return call("load_shared_beyond",
                {expr.operand(0), address(place->name, index.operand(0)), index.operand(1)},
                expr->template_arguments);
  });
}

}  // namespace

KernelPlan compile_for_hip(Pipeline& pipeline) {
  settle_forms(pipeline);
  pipeline.optimize("separate_operands", separate_operands);
  pipeline.optimize("hold_operands", hold_operands);
  pipeline.optimize("stage_loads", stage_loads);
  pipeline.run("stage_copies", stage_copies);
  distribute_fragments(pipeline);
  pipeline.optimize("round_operands", round_operands);
  pipeline.run("slice_gemms", slice_gemms);
  pipeline.run("lay_out_shared", lay_out_shared);  // Now that every access is a copy.
  pipeline.optimize("schedule_loops", schedule_loops);
  pipeline.run("plan_shared", plan_shared);
  pipeline.run("order_blocks", order_blocks);
  pipeline.run("offset_blocks", offset_blocks);
  const bool orders_tensors = barriers_order_tensors(pipeline.kernel);
  pipeline.run("insert_barriers", insert_barriers);
  pipeline.lower("lower", lower);
  pipeline.run("remove_unused", remove_unused);
  pipeline.optimize("interleave", interleave);
  pipeline.optimize("split_offsets", split_offsets);
  pipeline.optimize("refresh_lanes", refresh_lanes);

  const Target& target = pipeline.context.target;
  const int64_t shared_bytes = planned_shared_bytes(pipeline.kernel);
  return emit_gpu_kernel(
      pipeline.kernel, pipeline.written, shared_bytes,
      cat("constexpr int kSharedBytes = ", std::max<int64_t>(shared_bytes, 16),
          ";\nconstexpr int kWavesPerSimd = ", pipeline.context.options.waves_per_simd,
          ";\nconstexpr int kLanes = ", target.lanes,
          ";\nconstexpr bool kBarriersOrderTensors = ", orders_tensors ? "true" : "false", ";\n",
          embedded_prelude("backends/hip/prelude/instructions.h"),
          embedded_prelude(cat("backends/hip/prelude/", target.instruction_set, ".h"))),
      embedded_prelude("backends/hip/prelude/helpers.h"), "separate_argument");
}

}  // namespace tlt
