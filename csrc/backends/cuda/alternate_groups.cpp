#include <algorithm>

#include "analysis/dataflow.h"
#include "backends/cuda/barriers.h"
#include "backends/cuda/passes.h"

namespace tlt {
namespace {

/// Whether a group can pass a statement while the others wait for their turn. A release may be what
/// another's acquire needs, and a tile that ends early is cleared behind a barrier.
bool needs_no_other_group(const Stmt& stmt) {
  if (is_handoff(stmt, Handoff::Kind::Acquire)) return !stmt.as<Handoff>()->rows.end;
  return asynchronous_gemm(stmt) != nullptr || stmt.as<Let>() != nullptr;
}

/// Whether one product passes through the threads' arithmetic into another.
bool chains_gemms(const Block& body, const Kernel& kernel) {
  return std::ranges::any_of(body, [&](const Stmt& stmt) {
    const Gemm* second = asynchronous_gemm(stmt);
    if (second == nullptr || kernel.space(second->a) != Space::Fragment) return false;
    return count_writers(body, second->a.buffer) > 0 &&
           std::ranges::any_of(find_all<Gemm>(body), [&](const Gemm* first) {
             return first->clear && first->c.buffer != second->c.buffer;
           });
  });
}

/// On an H100, two groups whose step has a branch kept apart by themselves, and lost 1% to turns.
bool may_fall_in_step(const Block& body, const Kernel& kernel) {
  const auto meets = [](const Stmt& stmt) {
    return contains<Barrier>(stmt) || is_call(stmt, "await_follower");
  };
  return std::ranges::none_of(body, meets) && chains_gemms(body, kernel) &&
         (kernel.thread_count() > 2 * kWarpgroupThreads || find_all<If>(body).empty());
}

/// A turn at only some of the gemms would cost more than it gains.
bool mark_turn(Block& body) {
  const auto first = std::ranges::find_if(body, asynchronous_gemm);
  const auto last = std::find_if(body.rbegin(), body.rend(), asynchronous_gemm).base();
  if (!std::all_of(first, last, needs_no_other_group)) return false;
  body = joined({Block(body.begin(), first),
                 {evaluate("take_turn")},
                 Block(first, last),
                 {evaluate("pass_turn")},
                 Block(last, body.end())});
  return true;
}

}  // namespace

void alternate_groups(Kernel& kernel, Context& context) {
  const int64_t groups = kernel.thread_count() / kWarpgroupThreads;
  if (groups < 2 || groups > kMostGroupsInTurn || !may_spend_registers(context)) return;
  bool has_turns = false;
  update(kernel.body, [&](Stmt& stmt) {
    auto* loop = stmt.as<For>();
    if (loop == nullptr || loop->kind != For::Kind::Pipelined ||
        !may_fall_in_step(loop->body, kernel) || !mark_turn(loop->body))
      return;
    context.note(stmt.location, "the warpgroups start their gemms in a fixed round");
    has_turns = true;
  });
  if (has_turns)
    kernel.body = joined({{evaluate("open_turns")}, kernel.body, {evaluate("close_turns")}});
}

std::optional<Block> lower_alternation(const Stmt& stmt, const Threads& threads) {
  const Expr group = threads.warp.variable() / 4;
  const int64_t groups = threads.warps / 4;
  const auto meet = [](const char* how, const Expr& whose) {
    return Block{evaluate(how, {whose + kTurnBarriers}, {2 * kWarpgroupThreads})};
  };
  if (is_call(stmt, "open_turns")) return when(equal(group, groups - 1), meet("arrive_threads", 0));
  if (is_call(stmt, "take_turn")) return meet("sync_threads", group);
  if (is_call(stmt, "pass_turn")) return meet("arrive_threads", (group + 1) % groups);
  if (is_call(stmt, "close_turns")) return when(equal(group, 0), meet("sync_threads", 0));
  return std::nullopt;
}

}  // namespace tlt
