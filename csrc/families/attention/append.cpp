#include "families/attention/append.h"

#include "kernels/append_to_cache.h"

namespace tlt::jit {

void append_to_cache(const AttentionOperands& step, const TensorArgument& k,
                     const TensorArgument& v, const std::optional<Rotation>& rotation,
                     Executor& executor) {
  const CacheUse cache = step.cache.value_or(CacheUse{});
  const Rotation turn = rotation.value_or(Rotation{});
  kernels::append_to_cache::AppendToCache call{.k = k,
                                               .v = v,
                                               .k_cache = step.k,
                                               .v_cache = step.v,
                                               .lengths = cache.lengths,
                                               .items = cache.items,
                                               .pages = step.pages,
                                               .q = step.q,
                                               .turned_q = turn.turned_q,
                                               .cosines = turn.cosines,
                                               .sines = turn.sines,
                                               .pads = cache.pads,
                                               .query_step = turn.queries_advance ? 1 : 0,
                                               .appended = cache.appended,
                                               .reach = step.window.value_or(Window{}).left,
                                               .checks = 1,
                                               .writes = 1,
                                               .page_size = step.pages ? step.k.sizes[2] : 1,
                                               .interleaved = turn.interleaved};
  // An abort on a GPU ends the use of its memory. Elsewhere the caches outlive a refused call, so
  // nothing is written until every sequence has passed.
  const Device& device = executor.device();
  if (device.target->platform == Platform::Cpu || device.simulated) {
    call.writes = 0;
    call.launch(executor);
    std::swap(call.checks, call.writes);
  }
  call.launch(executor);
}

void check_cache(const AttentionOperands& step, Executor& executor) {
  const auto no_tokens = [&](TensorArgument cache) {
    cache.sizes[0] = step.q.sizes[0];
    cache.sizes[2] = 0;
    return cache;
  };
  append_to_cache(step, no_tokens(step.k), no_tokens(step.v), std::nullopt, executor);
}

}  // namespace tlt::jit
