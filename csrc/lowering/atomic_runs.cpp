#include "lowering/atomic_runs.h"

#include <numeric>
#include <utility>

#include "analysis/bounds.h"
#include "analysis/effects.h"
#include "analysis/vectors.h"
#include "ir/merges.h"
#include "ir/visit.h"

namespace tlt {
namespace {

/// How many statements from `first` on can add as one vector.
int64_t width_at(const Block& body, size_t first, const Threads& threads) {
  const auto* start = body[first].as<Store>();
  if (start == nullptr || !start->atomic) return 1;
  const Buffer& tensor = threads.kernel.buffer(start->buffer);
  Exprs wanted = start->indices;
  int64_t count = 0;
  for (size_t i = first; i < body.size() && !wanted.empty(); ++i, ++count) {
    const auto* store = body[i].as<Store>();
    const Effects effects = with_aliases(own_effects(body[i]), threads.kernel);
    if (store == nullptr || !store->atomic || !store->previous.empty() || merge_of(store->value) ||
        store->buffer != tensor.name || store->indices != wanted ||
        intersect(effects.reads, effects.writes))
      break;
    wanted.back() = wanted.back() + 1;
  }
  if (count < 2) return 1;
  Region run{tensor.name, {}};
  for (const Expr& index : start->indices) run.ranges.push_back({index});
  run.ranges.back().extent = count;
  return atomic_run(tensor, run, threads.target).width;
}

}  // namespace

Run atomic_run(const Buffer& memory, const Region& region, const Target& target) {
  if (!target.tensor_copies || memory.space != Space::Global || memory.dtype() != DType::Float32)
    return {};
  Run run = global_run(memory, region);
  // A vector must lie wholly inside its row, or wholly outside.
  run.width = std::gcd(run.width, memory.sizes[region.dimensions()[run.dimension]]->facts.multiple);
  return run;
}

Block with_atomic_runs(Block body, Threads& threads, const Expr& may_store) {
  Block result;
  for (size_t first = 0; first < body.size();) {
    const int64_t width = width_at(body, first, threads);
    if (width == 1) {
      for (Block* inner : blocks_of(body[first]))
        *inner = with_atomic_runs(std::move(*inner), threads, may_store);
      result.push_back(std::move(body[first++]));
      continue;
    }
    const Store& start = *body[first].as<Store>();
    const Buffer& tensor = threads.kernel.buffer(start.buffer);
    const Buffer& held = threads.add_registers(tensor.name + "_run", tensor.dtype(), width);
    for (int64_t i = 0; i < width; ++i)
      result.push_back({Store{held.name, {i}, body[first++].as<Store>()->value}});
    result.push_back(
        evaluate("atomic_add_vector",
                 {address(tensor.name, tensor_offset(tensor, start.indices)), address(held.name, 0),
                  both(may_store, in_range(tensor, start.indices))},
                 {width}));
  }
  return result;
}

}  // namespace tlt
