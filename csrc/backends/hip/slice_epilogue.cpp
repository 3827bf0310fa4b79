#include "backends/hip/slice_epilogue.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <utility>

#include "analysis/accesses.h"
#include "analysis/bounds.h"
#include "analysis/effects.h"
#include "analysis/vectors.h"
#include "backends/hip/passes.h"
#include "lowering/lower.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

constexpr int64_t kMostSlices = 8;  ///< Each waits for its own loads.

int64_t many_registers(const Threads& threads) { return threads.target.thread_registers / 4; }

/// The fragment of a copy to or from a tensor, or null.
const Buffer* fragment_of(const Stmt& stmt, const Kernel& kernel) {
  const auto* copy = stmt.as<Copy>();
  if (copy == nullptr) return nullptr;
  if (kernel.space(copy->source) == Space::Global) return &kernel.buffer(copy->target.buffer);
  return kernel.space(copy->target) == Space::Global ? &kernel.buffer(copy->source.buffer)
                                                     : nullptr;
}

/// A copy whose vectors are not in neighbouring registers takes them in an order of its own.
bool keeps_order(const Copy& copy, const Layout& layout, const Kernel& kernel) {
  const Region& region = kernel.space(copy.source) == Space::Global ? copy.source : copy.target;
  const Run run =
      held_by_thread(global_run(cut_at_ends(kernel.buffer(region.buffer), region), region), layout);
  return run.width == 1 || layout.with_vector(run.dimension, run.width) == layout;
}

/// Whether a statement lowers to an element-wise loop over `layout`'s registers, in their order.
bool follows(const Stmt& stmt, const Layout& layout, const Kernel& kernel) {
  if (const Buffer* fragment = fragment_of(stmt, kernel))
    return fragment->layout == layout && keeps_order(*stmt.as<Copy>(), layout, kernel);
  const auto* loop = stmt.as<Parallel>();
  if (loop == nullptr || loop->layout != layout) return false;
  const auto uses = fragment_uses(*loop, kernel);
  return std::ranges::all_of(names_in(stmt), [&](const std::string& name) {
    const auto use = uses.find(name);
    if (use == uses.end()) return kernel.find_buffer(name) == nullptr;
    return !use->second.spans_loop ||
           (use->second.dimensions == std::vector{0, 1} && kernel.buffer(name).layout == layout);
  });
}

struct Epilogue {
  size_t start = 0;  ///< In the body.
  Block first{};     ///< Loads of what several slices share, such as a bias.
  Block sliced{};
};

Epilogue epilogue_of(const Block& body, const Layout& layout, const Kernel& kernel) {
  Epilogue found{body.size()};
  Effects in_memory;
  for (; found.start > 0; --found.start) {
    const Stmt& stmt = body[found.start - 1];
    Effects effects = with_aliases(effects_of(stmt), kernel);
    const Buffer* fragment = fragment_of(stmt, kernel);
    if (effects.conflicts_with(in_memory) ||
        intersect(effects.reads, effects_of(found.first).writes))
      break;
    const bool is_sliced = follows(stmt, layout, kernel);
    if (!is_sliced &&
        (fragment == nullptr || fragment->rank() != 1 || !effects.writes.contains(fragment->name)))
      break;
    Block& block = is_sliced ? found.sliced : found.first;
    block.insert(block.begin(), stmt);
    if (fragment == nullptr) continue;
    effects.reads.erase(fragment->name);
    effects.writes.erase(fragment->name);
    in_memory.include(effects);
  }
  return found;
}

bool is_crowded(const Block& block, const Layout& layout, const Threads& threads) {
  const Kernel& kernel = threads.kernel;
  const auto count = std::ranges::count_if(effects_of(block).reads, [&](const std::string& name) {
    return kernel.buffer(name).layout == layout && kernel.buffer(name).dtype() == DType::Float32;
  });
  return count * layout.size(Axis::Register) > many_registers(threads);
}

/// Whether what the slices share is too large to hold. Each then loads all of it, and LLVM drops
/// the loads that it does not use.
bool is_reloaded(const Epilogue& epilogue, const Threads& threads) {
  const Names loaded = effects_of(epilogue.first).writes;
  int64_t registers = 0;
  for (const std::string& name : loaded)
    registers += threads.kernel.buffer(name).layout->size(Axis::Register);
  return registers > many_registers(threads) &&
         !intersect(loaded, effects_of(epilogue.sliced).writes);
}

int64_t count_slices(const Block& loops) {
  int64_t count = kMostSlices;
  for (const Stmt& stmt : loops) {
    const auto* loop = stmt.as<For>();
    const bool is_unrolled = loop != nullptr && loop->kind == For::Kind::Unrolled;
    count = std::gcd(count, is_unrolled ? loop->end.constant().value_or(1) : 1);
  }
  return count;
}

/// The accumulators of 32 x 32 MFMAs that a block reads, if the kernel's waves have AGPRs.
Names large_results(const Block& block, const Threads& threads) {
  const Names read = effects_of(block).reads;
  Names results;
  for (const Gemm* gemm : find_all<Gemm>(threads.kernel.body)) {
    if (threads.warps <= kSimds && read.contains(gemm->c.buffer) &&
        gemm->plan->instruction.starts_with("mfma_32x32"))
      results.insert(gemm->c.buffer);
  }
  return results;
}

/// Pins every result that is still to come, or hipRTC's LLVM copies them all out of the AGPRs at
/// once.
Block slice_of(Block loops, int64_t slice, int64_t slices, const Names& pinned, int64_t registers) {
  Block block;
  const int64_t share = registers / slices;
  for (const std::string& name : pinned) {
    for (int64_t i = round_up(slice * share, kLargeResult); i < registers; i += kLargeResult)
      block.push_back(evaluate("schedule_agpr_result", {address(name, i)}));
  }
  for (Stmt& stmt : loops) {
    For& loop = *stmt.as<For>();
    const Expr count = loop.end / slices;
    loop.start = count * slice;
    loop.end = count * (slice + 1);
    block.push_back(std::move(stmt));
  }
  return block;
}

}  // namespace

Block lower_with_sliced_epilogue(const Block& body, Threads& threads, Context& context) {
  const Kernel& kernel = threads.kernel;
  const Buffer* last = body.empty() ? nullptr : fragment_of(body.back(), kernel);
  if (last == nullptr || last->rank() != 2) return lower_block(body, threads);
  const Epilogue epilogue = epilogue_of(body, *last->layout, kernel);
  if (!is_crowded(epilogue.sliced, *last->layout, threads)) return lower_block(body, threads);
  const Block loops = lower_block(epilogue.sliced, threads);
  const int64_t slices = count_slices(loops);
  if (slices == 1) return lower_block(body, threads);

  context.note(body.back().location, "`", last->name, "` is finished in ", slices, " slices");
  const auto before = std::span(body).first(epilogue.start);
  Block block = lower_block({before.begin(), before.end()}, threads);
  const bool reloads = is_reloaded(epilogue, threads);
  const Names pinned = large_results(epilogue.sliced, threads);
  for (int64_t slice = 0; slice < slices; ++slice) {
    if (slice == 0 || reloads) append(block, lower_block(epilogue.first, threads));
    append(block, slice_of(loops, slice, slices, pinned, last->layout->size(Axis::Register)));
  }
  return block;
}

}  // namespace tlt
