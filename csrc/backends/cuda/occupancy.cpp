#include "backends/cuda/occupancy.h"

#include <algorithm>
#include <set>
#include <utility>

#include "analysis/accesses.h"
#include "analysis/dataflow.h"
#include "analysis/registers.h"
#include "backends/cuda/matrices.h"
#include "ir/visit.h"
#include "passes/placement/passes.h"
#include "schedule/passes.h"
#include "support/arithmetic.h"

namespace tlt {
namespace {

constexpr int kProducerThreads = 128;
constexpr int kProcessorThreads = 1536;  ///< The fewest that any card's processor holds.
constexpr int kMostBlocks = 4;  ///< For which registers are rationed. Smaller blocks fit more.
constexpr int64_t kMostSmallBlocks = 16;
constexpr int64_t kStagedBytes = 2048;  ///< With which a warp stores an accumulator by TMA.

bool has_rings(const Kernel& kernel) {
  return std::ranges::any_of(kernel.buffers, [](const Buffer& tile) { return tile.ring > 0; });
}

/// The registers of one wgmma, which ptxas wants among those that a thread starts with.
int64_t widest_instruction(const Kernel& kernel) {
  constexpr int64_t kBesideResult = 32;
  int64_t widest = 0;
  for (const Gemm* gemm : find_all<Gemm>(kernel.body)) {
    if (gemm->plan->asynchronous)
      widest = std::max(widest, gemm->n() / gemm->plan->warps_n / 2 + kBesideResult);
  }
  return widest;
}

/// One slot of each tile that threads load in a pipelined loop.
int64_t streamed_bytes(const For& loop, const Kernel& kernel) {
  int64_t bytes = 0;
  for (size_t i = 0; loop.overlaps_steps() && i + 1 < loop.body.size(); ++i) {
    if (!is_fetch(loop.body, i, kernel)) continue;
    const Buffer& tile = kernel.buffer(loop.body[i + 1].as<Copy>()->target.buffer);
    if (tile.space == Space::Shared) bytes += tile.bytes();
  }
  return bytes;
}

/// The shared memory that later passes should not go without: for TMA's stores, and for the second
/// slots of tiles that threads load in a pipelined loop.
int64_t wanted_bytes(const Kernel& kernel, const Context& context) {
  std::set<DType> stored;
  int64_t bytes = 0;
  walk(kernel.body, [&](const Stmt& stmt) {
    const Copy* store = kernel.copy_between(stmt, Space::Fragment, Space::Global);
    if (store != nullptr && context.target.tensor_copies &&
        columns_of_warp(kernel.buffer(store->source.buffer), context.warps(kernel)) > 0)
      stored.insert(kernel.dtype(store->target));
    if (const auto* loop = stmt.as<For>()) bytes += streamed_bytes(*loop, kernel);
  });
  return bytes + std::ssize(stored) * context.warps(kernel) * kStagedBytes;
}

/// The copies of a loop's own steps that fill rings.
std::vector<const Copy*> ring_fills(const For& loop, const Kernel& kernel) {
  std::vector<const Copy*> fills = find_all<Copy>(loop.body);
  std::erase_if(fills,
                [&](const Copy* copy) { return kernel.buffer(copy->target.buffer).ring < 2; });
  const auto inner = find_all<For>(loop.body);
  const bool is_innermost = std::ranges::count(inner, For::Kind::Pipelined, &For::kind) == 0;
  return loop.overlaps_steps() && is_innermost ? fills : std::vector<const Copy*>();
}

}  // namespace

void load_as_rows(Kernel& kernel, Context& /*context*/) {
  constexpr int64_t kLineBytes = 128;
  constexpr int64_t kWidestBox = 256;
  if (find_all<Gemm>(kernel.body).empty() || kernel.thread_count() % kProducerThreads != 0) return;
  update(kernel.body, [&](Stmt& stmt) {
    if (kernel.copy_between(stmt, Space::Global, Space::Shared) == nullptr) return;
    Copy& load = *stmt.as<Copy>();
    Buffer& tile = kernel.own_buffer(load.target.buffer);
    if (tile.rank() != 1 || tile.layout || load.target != tile.whole() ||
        tile.dense_bytes() % kLineBytes != 0 || tile.elements() > kWidestBox ||
        tile.dtype() != kernel.dtype(load.source) || load.source.dimensions()[0] == 0 ||
        count_writers(kernel.body, tile.name) != 1 ||
        std::ranges::count(element_accesses(kernel.body), tile.name, &ElementAccess::buffer) > 0)
      return;
    Region row = load.source;
    row.ranges[row.dimensions()[0] - 1].extent = 1;
    const auto has_end = [](const Range& range) { return static_cast<bool>(range.end); };
    if (std::ranges::any_of(row.ranges, has_end) ||
        !kernel.buffer(row.buffer).strides[row.dimensions()[1]].is(1) ||
        !tensor_map_objection(kernel.buffer(row.buffer), row).empty())
      return;
    tile.sizes.insert(tile.sizes.begin(), 1);
    update(kernel.body, [&](Stmt& user) {
      for (Region* region : regions_of(user)) {
        if (region->buffer == tile.name) region->ranges.insert(region->ranges.begin(), {0});
      }
    });
    load.source = row;
    load.target = tile.whole();
  });
}

bool wants_producer(const Kernel& kernel) {
  return !find_all<Gemm>(kernel.body).empty() ||
         std::ranges::any_of(find_all<For>(kernel.body), &For::overlaps_steps);
}

void choose_occupancy(Kernel& kernel, Context& context) {
  // A grid of unknown size may have no second block, so it gives up no slot that it could use.
  const bool is_known = std::ranges::all_of(
      kernel.grid, [](const Index& index) { return index.extent.constant().has_value(); });
  int64_t wanted = wanted_bytes(kernel, context);
  Kernel shallow = kernel;
  for (Buffer& tile : shallow.buffers) {
    if (is_known) tile.ring = std::min(tile.ring, 2);
    if (!is_known && has_rings(kernel) && tile.space == Space::Shared && tile.ring == 0)
      wanted += tile.bytes();
  }
  const Target& target = context.target;
  const int threads = kernel.thread_count() + (has_rings(kernel) ? kProducerThreads : 0);
  const int64_t registers = needed_registers(kernel) + context.options.margin;
  const auto fit = [&](int blocks) {
    Context trial{target, context.options};
    trial.options.occupancy = static_cast<int8_t>(blocks);
    return blocks * threads <= kProcessorThreads &&
           widest_instruction(kernel) <= target.registers / blocks / threads / 8 * 8 &&
           registers <= target.registers_for(kernel.thread_count(), blocks) &&
           wanted <= spare_shared_bytes(shallow, trial);
  };
  int blocks = static_cast<int>(std::min<int64_t>(waves_of(kernel, target), kMostBlocks));
  while (blocks > 1 && !fit(blocks)) --blocks;
  if (blocks == 1) return;
  context.options.occupancy = static_cast<int8_t>(blocks);
  context.note(kernel.location, blocks, " blocks share a processor");
  kernel = std::move(shallow);
}

void lengthen_streams(Kernel& kernel, Context& context) {
  constexpr int64_t kMostStages = 4;
  const Target& target = context.target;
  const int64_t by_registers =
      target.registers / (kernel.thread_count() * needed_registers(kernel));
  const int64_t blocks = std::min({waves_of(kernel, target), by_registers, kMostSmallBlocks});
  Context crowded{target, context.options};
  crowded.options.occupancy =
      static_cast<int8_t>(std::max<int64_t>(blocks, context.options.occupancy));
  int64_t spare = spare_shared_bytes(kernel, crowded);
  update(kernel.body, [&](Stmt& stmt) {
    auto* loop = stmt.as<For>();
    const int64_t bytes = loop != nullptr ? streamed_bytes(*loop, kernel) : 0;
    if (bytes == 0) return;
    loop->stages = std::max(loop->stages->integer, std::min(1 + spare / bytes, kMostStages));
    spare -= (loop->stages->integer - 1) * bytes;
  });
}

void lengthen_rings(Kernel& kernel, Context& context) {
  constexpr int64_t kEnoughBytes = 96 * 1024;
  constexpr int kMostSlots = 6;
  for (bool has_grown = true; std::exchange(has_grown, false);) {
    for (const For* loop : find_all<For>(kernel.body)) {
      // With a third slot, two warpgroups run attention of 128 x 64 15% slower on an H200.
      if (kernel.thread_count() > kProducerThreads && find_all<Gemm>(loop->body).size() > 1)
        continue;
      std::set<Buffer*> tiles;
      for (const Copy* copy : ring_fills(*loop, kernel))
        tiles.insert(&kernel.own_buffer(copy->target.buffer));
      int64_t bytes = 0;
      int slots = 0;
      for (Buffer* tile : tiles) {
        bytes += tile->bytes();
        slots = std::max(slots, ++tile->ring);
      }
      const bool grows = !tiles.empty() && bytes < kEnoughBytes && slots <= kMostSlots &&
                         spare_shared_bytes(kernel, context) >= 0;
      for (Buffer* tile : tiles) tile->ring -= grows ? 0 : 1;
      has_grown |= grows;
    }
  }
}

void band_products(Kernel& kernel, Context& context) {
  constexpr int64_t kBandWidth = 16;
  if (kernel.grid.size() < 2) return;
  const Names columns = variables_following(kernel.body, kernel.grid[0].name);
  const Names rows = variables_following(kernel.body, kernel.grid[1].name);
  const auto is_product = [&](const For* loop) {
    std::set<std::pair<bool, bool>> followed;
    for (const Copy* copy : ring_fills(*loop, kernel))
      followed.emplace(mentions(Stmt{*copy}, columns), mentions(Stmt{*copy}, rows));
    return followed.contains({true, false}) && followed.contains({false, true});
  };
  if (std::ranges::none_of(find_all<For>(kernel.body), is_product)) return;
  if (kernel.band || kernel.grid[0].extent->facts.max <= kBandWidth) return;
  context.note(kernel.location, "blocks start in bands of ", kBandWidth);
  kernel.band = {kBandWidth, 0};
}

}  // namespace tlt
