#include <algorithm>

#include "backends/cuda/barriers.h"
#include "backends/cuda/passes.h"

namespace tlt {
namespace {

constexpr int kBothGroups = 2 * kWarpgroupThreads;

/// Whether a statement only starts work, and so waits for no other warp.
bool only_starts(const Stmt& stmt) {
  return asynchronous_gemm(stmt) != nullptr || is_handoff(stmt, Handoff::Kind::Release);
}

/// Whether the follower may meet the leader before this statement instead of after it.
bool is_unguarded(const Stmt& stmt, const Kernel& kernel) {
  const auto is_guarded = [&](const Region& operand) {
    return kernel.space(operand) == Space::Shared && kernel.buffer(operand.buffer).ring == 0;
  };
  const Gemm* gemm = asynchronous_gemm(stmt);
  if (gemm != nullptr) return !is_guarded(gemm->a) && !is_guarded(gemm->b);
  return only_starts(stmt) || is_call(stmt, "fence_async");
}

/// In turns the longest path runs through both groups' waits. Those that follow a gemm at once have
/// no work to keep ahead of them, and are 1% faster without the branch that does that.
void shorten_waits(Block& body) {
  bool has_worked = false;
  std::erase_if(body, [&](const Stmt& stmt) {
    has_worked |= contains<Parallel>(stmt) || contains<Reduce>(stmt) || contains<Copy>(stmt);
    has_worked &= stmt.as<Gemm>() == nullptr;
    return !has_worked && is_call(stmt, "end_overlap");
  });
}

bool stagger(Block& body, const Kernel& kernel) {
  const auto is_barrier = [](const Stmt& stmt) { return stmt.as<Barrier>() != nullptr; };
  const auto barrier = std::ranges::find_if(body, is_barrier);
  if (barrier == body.end() || find_all<Barrier>(body).size() > 1) return false;
  auto first = barrier;
  while (first != body.begin() && is_unguarded(first[-1], kernel)) --first;
  const auto last = std::find_if_not(barrier + 1, body.end(), only_starts);
  const bool follows_store = first != body.begin() && first[-1].as<Copy>() != nullptr;
  if (!follows_store || std::none_of(barrier, last, asynchronous_gemm)) return false;

  // A fence publishes what the follower stored, and a release may count on it.
  const auto gemms = std::stable_partition(
      first, barrier, [](const Stmt& stmt) { return is_call(stmt, "fence_async"); });
  body = joined({Block(body.begin(), gemms),
                 {evaluate("follow_leader")},
                 Block(gemms, barrier),
                 {evaluate("await_follower")},
                 Block(barrier + 1, last),
                 {evaluate("release_follower")},
                 Block(last, body.end())});
  shorten_waits(body);
  return true;
}

}  // namespace

void stagger_groups(Kernel& kernel, Context& context) {
  if (kernel.thread_count() != kBothGroups || !may_spend_registers(context)) return;
  update(kernel.body, [&](Stmt& stmt) {
    auto* loop = stmt.as<For>();
    if (loop != nullptr && loop->kind == For::Kind::Pipelined && stagger(loop->body, kernel))
      context.note(stmt.location, "the two warpgroups take turns at the gemms beside the barrier");
  });
}

std::optional<Block> lower_turn(const Stmt& stmt, const Threads& threads) {
  const Expr leads = less(threads.warp.variable(), threads.warps / 2);
  const auto meet = [](const char* how, int barrier) {
    return evaluate(how, {barrier}, {kBothGroups});
  };
  if (is_call(stmt, "follow_leader")) {
    return when(negation(leads),
                {meet("arrive_threads", kFollowerBarrier), meet("sync_threads", kLeaderBarrier)});
  }
  if (is_call(stmt, "await_follower")) return when(leads, {meet("sync_threads", kFollowerBarrier)});
  if (is_call(stmt, "release_follower"))
    return when(leads, {meet("arrive_threads", kLeaderBarrier)});
  return std::nullopt;
}

}  // namespace tlt
