#include <algorithm>
#include <utility>

#include "analysis/effects.h"
#include "backends/cuda/barriers.h"
#include "backends/cuda/gathers.h"
#include "backends/cuda/matrices.h"
#include "backends/cuda/passes.h"
#include "backends/cuda/quad_stores.h"
#include "backends/cuda/rings.h"
#include "backends/cuda/slots.h"
#include "backends/cuda/tickets.h"
#include "backends/cuda/tma_stores.h"
#include "backends/cuda/wgmma.h"
#include "backends/cuda/wide_gemms.h"
#include "lowering/lower.h"

namespace tlt {
namespace {

struct RegisterSplit {
  int64_t producer = 0;
  int64_t consumer = 0;
};

/// Whether a step of the producer looks up more places than 24 registers hold, as of small pages.
bool looks_up_many(const Kernel& kernel) {
  constexpr int kFewPlaces = 2;
  const auto loads = [](const Stmt& stmt) {
    return stmt.as<Let>() != nullptr && !own_effects(stmt).reads.empty();
  };
  return std::ranges::any_of(find_all<For>(kernel.producer), [&](const For* loop) {
    return loop->kind != For::Kind::Independent &&
           std::ranges::count_if(loop->body, loads) > kFewPlaces;
  });
}

/// Each role's registers a thread, for setmaxnreg, which takes multiples of 8 from 24 on. Absent
/// where the consumers can have the hardware's limit of 255 anyway.
std::optional<RegisterSplit> split_registers(const Kernel& kernel, const Context& context) {
  int64_t held = 0;
  for (const Buffer& buffer : kernel.buffers) {
    if (buffer.space == Space::Fragment)
      held += buffer.layout->size(Axis::Register) * size_in_bytes(buffer.dtype()) / 4;
  }
  const int64_t groups = kernel.thread_count() / kWarpgroupThreads;
  const int64_t most =
      context.target.registers_for(kernel.thread_count(), context.options.occupancy);
  if (most % 8 != 0) return std::nullopt;
  // The producer is faster with more than 24. If the consumers' fragments leave 64 spare, each of
  // their warpgroups gives it 8. Three warpgroups leave 8 over in any case.
  // One that gathers holds the places of its rows, and takes twice that.
  const int64_t given = gathered_tiles(kernel).empty() ? 8 : 16;
  if (groups < 3 && held + 64 <= most) return RegisterSplit{24 + given * groups, most - given};
  if (groups < 3 && looks_up_many(kernel)) return RegisterSplit{24 + 8 * groups, most - 8};
  return RegisterSplit{groups == 3 ? 32 : 24, most};
}

Block lower_consumers(Kernel& kernel, Threads& threads, const Rings& rings, const Names& served,
                      bool adapts) {
  const Slots slots(threads);
  slots.count_writes(kernel.body);
  bool stores_in_flight = false;
  Block block = lower_block(kernel.body, threads, [&](const Stmt& stmt) -> std::optional<Block> {
    if (auto lowered = slots.lower(stmt)) return lowered;
    if (auto lowered = lower_turn(stmt, threads)) return lowered;
    if (auto lowered = lower_alternation(stmt, threads)) return lowered;
    if (const auto* handoff = stmt.as<Handoff>()) return rings.hand_off(*handoff);
    if (const auto* await = stmt.as<Await>()) return lower_await(*await, threads);
    if (const auto gemms = WideGemms::issued_by(stmt); !gemms.empty()) {
      Block lowered = lower_wgmma(gemms, threads);
      Names behind;
      for (const Gemm* gemm : gemms) {
        if (gemm->plan->a_behind) behind.insert(gemm->a.buffer);
        if (gemm->plan->b_behind) behind.insert(gemm->b.buffer);
      }
      for (const std::string& tile : behind) rings.step_back(lowered, tile);
      return lowered;
    }
    const auto* copy = stmt.as<Copy>();
    if (copy == nullptr) return std::nullopt;
    if (kernel.space(copy->target) == Space::Fragment) return lower_matrix_load(*copy, threads);
    if (served.contains(copy->staging)) return lower_staged_store(*copy, true, threads);
    if (!copy->staging.empty() || copy->ticket) {
      stores_in_flight |= !copy->staging.empty();
      Block stores = copy->staging.empty() ? lower_copy(*copy, threads)
                                           : lower_staged_store(*copy, false, threads);
      return copy->ticket ? by_ticket(*copy->ticket, std::move(stores), threads) : stores;
    }
    if (!threads.target.warpgroup_gemm) return std::nullopt;
    return adapts && kernel.space(copy->target) == Space::Global
               ? lower_quad_store(*copy, threads)
               : lower_matrix_store(*copy, threads);
  });
  rings.select_slots(block);
  slots.select(block);
  // A block's shared memory is freed when it exits, so TMA's stores must have read it by then.
  if (stores_in_flight)
    append(block, when(equal(threads.lane.variable(), 0), {evaluate("tma_wait_read", {}, {0})}));
  return block;
}

Block with_producer(Kernel& kernel, Context& context, Threads& threads, Rings& rings,
                    const Names& served, Block consumers) {
  Block producer =
      lower_block(kernel.producer, threads, [&](const Stmt& stmt) -> std::optional<Block> {
        if (const auto* copy = stmt.as<Copy>()) return rings.fill(*copy);
        return std::nullopt;
      });
  append(producer, rings.drain());
  // `warp` is known to be below the consumers' count, so a test of it would fold to false. This is
  // the same variable without that range.
  const Expr beyond = variable(threads.warp.name, DType::Int32) - threads.warps;
  // An elected thread keeps many places in uniform registers. With few, attention is 0.4% faster
  // under a plain test of the lane.
  const Expr is_first = both(equal(beyond, 0), equal(threads.lane.variable(), 0));
  if (!rings.has_gathers()) {
    producer = looks_up_many(kernel) ? in_one_producer(std::move(producer), threads)
                                     : when(is_first, std::move(producer));
  }
  if (!served.empty()) {
    const Expr serves = both(less(0, beyond), at_most(beyond, threads.warps / 4));
    append(producer, when(serves, lower_server(served, beyond - 1, threads)));
  }
  if (const auto split = split_registers(kernel, context)) {
    producer.insert(producer.begin(), evaluate("shrink_registers", {}, {split->producer}));
    consumers.insert(consumers.begin(), evaluate("grow_registers", {}, {split->consumer}));
  }
  Block block = rings.set_up();
  block.push_back(evaluate("follow_previous_kernel"));
  block.push_back({If{at_most(0, beyond), std::move(producer), std::move(consumers)}});
  kernel.threads = kernel.threads + kWarpgroupThreads;
  kernel.producer.clear();
  return block;
}

}  // namespace

void lower_roles(Kernel& kernel, Context& context) {
  Threads threads(kernel, context.target);
  const bool has_producer = !kernel.producer.empty();
  if (has_producer)
    threads.barrier = {evaluate("sync_threads", {kConsumersBarrier}, {kernel.thread_count()})};

  Rings rings(threads);
  const WideGemms wide(kernel);
  const Names served =
      may_spend_registers(context) && !rings.has_gathers() ? served_buffers(kernel) : Names{};
  Block body = lower_consumers(kernel, threads, rings, served, context.options.adapts);
  if (has_producer) {
    body = with_producer(kernel, context, threads, rings, served, std::move(body));
  } else {
    body.insert(body.begin(), evaluate("follow_previous_kernel"));
  }
  if (context.target.tensor_copies) body.insert(body.begin(), evaluate("check_shared_start"));
  kernel.body = joined({{{threads.lane}, {threads.warp}}, body});
  wide.join_accumulators(kernel.body);
  flatten_buffers(kernel);
}

}  // namespace tlt
