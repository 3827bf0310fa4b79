#include "backends/cuda/lower_roles.h"

#include <algorithm>
#include <utility>

#include "backends/cuda/matrix_stores.h"
#include "backends/cuda/rings.h"
#include "backends/cuda/tma_stores.h"
#include "backends/cuda/wgmma.h"
#include "ir/visit.h"
#include "lowering/lower.h"

namespace tlt {
namespace {

constexpr int kWarpgroupThreads = 128;

struct RegisterSplit {
  int64_t producer = 0;
  int64_t consumer = 0;
};

/// A block's warpgroups share 512 registers a lane, in steps of 8. With one consumer, nobody lacks.
std::optional<RegisterSplit> split_registers(const Kernel& kernel) {
  int64_t held = 0;
  for (const Buffer& buffer : kernel.buffers) {
    if (buffer.space == Space::Fragment)
      held += buffer.layout->size(Axis::Register) * size_in_bytes(buffer.dtype()) / 4;
  }
  switch (kernel.thread_count() / kWarpgroupThreads) {
    case 2:
      return held > 176 ? RegisterSplit{24, 240} : RegisterSplit{40, 232};
    case 3:
      return RegisterSplit{32, 160};
    default:
      return std::nullopt;
  }
}

Block lower_consumers(Kernel& kernel, Threads& threads, const Rings& rings) {
  bool stores_in_flight = false;
  Block block = lower_block(kernel.body, threads, [&](const Stmt& stmt) -> std::optional<Block> {
    if (const auto* handoff = stmt.as<Handoff>()) return rings.hand_off(*handoff);
    if (const auto* await = stmt.as<Await>()) return lower_await(*await, threads);
    if (const auto* gemm = stmt.as<Gemm>(); gemm != nullptr && gemm->plan->asynchronous)
      return lower_wgmma(*gemm, threads);
    const auto* copy = stmt.as<Copy>();
    if (copy == nullptr) return std::nullopt;
    if (copy->staging.empty()) return lower_matrix_store(*copy, threads);
    stores_in_flight = true;
    return lower_staged_store(*copy, threads);
  });
  rings.select_slots(block);
  // Shared memory must outlive the reads of TMA.
  if (stores_in_flight)
    append(block, when(equal(threads.lane.variable(), 0), {evaluate("tma_wait_read", {}, {0})}));
  return block;
}

Block with_producer(Kernel& kernel, Threads& threads, Rings& rings, Block consumers) {
  // Inside the consumers' branch, `warp` keeps the range that their layouts assumed.
  const Expr beyond = variable(threads.warp.name, DType::Int32) - threads.warps;
  Block producer =
      when(both(equal(beyond, 0), equal(threads.lane.variable(), 0)),
           lower_block(kernel.producer, threads, [&](const Stmt& stmt) -> std::optional<Block> {
             if (const auto* copy = stmt.as<Copy>()) return rings.fill(*copy);
             return std::nullopt;
           }));
  if (const auto split = split_registers(kernel)) {
    producer.insert(producer.begin(), evaluate("shrink_registers", {}, {split->producer}));
    consumers.insert(consumers.begin(), evaluate("grow_registers", {}, {split->consumer}));
  }
  Block block = rings.set_up();
  block.push_back({If{at_most(0, beyond), std::move(producer), std::move(consumers)}});
  kernel.threads = kernel.threads + kWarpgroupThreads;
  kernel.producer.clear();
  return block;
}

}  // namespace

void lower_roles(Kernel& kernel, Context& context) {
  Threads threads(kernel, context.target);
  const bool has_producer = !kernel.producer.empty();
  if (has_producer) threads.barrier = {evaluate("sync_threads", {}, {kernel.thread_count()})};

  Rings rings(threads);
  Block body = lower_consumers(kernel, threads, rings);
  if (has_producer) body = with_producer(kernel, threads, rings, std::move(body));
  body.insert(body.begin(), {{threads.lane}, {threads.warp}});
  kernel.body = std::move(body);
  flatten_buffers(kernel);
}

}  // namespace tlt
