#include <algorithm>

#include "analysis/registers.h"
#include "ir/visit.h"
#include "passes/habits/passes.h"
#include "passes/placement/passes.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

constexpr int64_t kRowsOfWarp = 16;  ///< Of a gemm.
/// Only other warps hide such a kernel's latencies. Top-k with 123 is 12% slower on an H200.
constexpr int kRegistersWithoutGemms = 128;

bool addresses_threads(const Kernel& kernel) {
  const auto is_placed = [](const Buffer& each) {
    return each.space == Space::Fragment && each.layout;
  };
  return !kernel.thread.empty() || std::ranges::any_of(kernel.buffers, is_placed) ||
         std::ranges::any_of(find_all<Parallel>(kernel.body),
                             [](const Parallel* loop) { return loop->layout.has_value(); });
}

/// The most elements that a statement works on.
int64_t widest_statement(const Kernel& kernel) {
  int64_t widest = 1;
  walk(kernel.body, [&](const Stmt& stmt) {
    if (const auto* loop = stmt.as<Parallel>()) widest = std::max(widest, product(loop->shape()));
    for (const Region* each : regions_of(stmt)) widest = std::max(widest, product(each->shape()));
  });
  return widest;
}

/// Whether two warpgroups only multiply shared tiles, and one could hold all their fragments.
bool suits_two_halves(Kernel kernel, const Context& context) {
  constexpr int kWarpgroup = 128;
  const std::vector<const Gemm*> gemms = find_all<Gemm>(kernel.body);
  if (!context.target.warpgroup_gemm || kernel.thread_count() != 2 * kWarpgroup ||
      gemms.size() != 1 || kernel.space(gemms[0]->a) != Space::Shared ||
      waves_of(kernel, context.target) < 2)
    return false;
  kernel.threads = kWarpgroup;
  const int64_t slots = kernel.buffer(gemms[0]->a.buffer).dense_bytes() +
                        kernel.buffer(gemms[0]->b.buffer).dense_bytes();
  Context shared{context.target, context.options};
  shared.options.occupancy = 2;
  return needed_registers(kernel) <= context.target.registers_for(kWarpgroup, 2) &&
         slots <= spare_shared_bytes(kernel, shared);
}

}  // namespace

void fit_threads(Kernel& kernel, Context& context) {
  const Target& target = context.target;
  const int64_t threads = kernel.thread_count();
  if (addresses_threads(kernel) || threads > target.max_threads) return;
  const std::vector<const Gemm*> gemms = find_all<Gemm>(kernel.body);
  const int64_t busy = round_up(widest_statement(kernel), target.lanes);
  if (gemms.empty() && busy < threads) {
    context.note(kernel.location, "the block has only ", busy, " threads: no tile is larger");
    kernel.threads = busy;
    return;
  }
  if (suits_two_halves(kernel, context)) {
    context.note(kernel.location, "the block has ", threads / 2, " threads, so that two fit");
    kernel.threads = threads / 2;
    return;
  }
  const auto has_rows_for_more = [&](const Gemm* gemm) {
    return gemm->m() % (2 * kRowsOfWarp * ceil_div(threads, target.lanes)) == 0;
  };
  const int most = gemms.empty() ? kRegistersWithoutGemms : target.thread_registers;
  const bool has_room = 2 * threads * target.thread_registers <= target.registers;
  if (has_room && needed_registers(kernel) > most &&
      std::ranges::all_of(gemms, has_rows_for_more)) {
    context.note(kernel.location, "the block has ", 2 * threads, " threads: fewer would spill");
    kernel.threads = 2 * threads;
  }
}

}  // namespace tlt
