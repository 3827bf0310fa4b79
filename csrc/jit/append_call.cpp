#include "jit/append_call.h"

#include "support/embedded.h"

namespace tlt::jit {

void append_to_cache(const AttentionOperands& step, const TensorArgument& k,
                     const TensorArgument& v, const std::optional<Rotation>& rotation,
                     Executor& executor) {
  static const Program program{"append_to_cache", embedded_program("append_to_cache.tile")};
  const CacheUse cache = step.cache.value_or(CacheUse{});
  const Rotation turn = rotation.value_or(Rotation{});
  Call call(program);
  for (const TensorArgument& tensor :
       {k, v, step.k, step.v, or_empty(cache.lengths), or_empty(cache.items), or_empty(step.pages),
        step.q, turn.turned_q, turn.cosines, turn.sines, or_empty(cache.pads)})
    call.add_tensor(tensor, {});
  call.add_scalar({.integer = turn.queries_advance ? 1 : 0});
  call.add_scalar({.integer = cache.appended});
  call.add_scalar({.integer = step.window.value_or(Window{}).left});
  call.bind("dtype", k.dtype);
  call.bind("head_size", k.sizes[3]);
  call.bind("value_size", v.sizes[3]);
  call.bind("page_size", step.pages ? step.k.sizes[2] : 1);
  call.bind("angle_dtype", turn.cosines.dtype);
  call.bind("pairs", turn.cosines.sizes[1]);
  call.bind("interleaved", turn.interleaved);

  const auto launch = [&](Call stage, bool checks, bool writes) {
    for (const bool flag : {checks, writes}) stage.add_scalar({.integer = flag ? 1 : 0});
    executor.launch(stage);
  };
  // An abort on a GPU ends the use of its memory. Elsewhere the caches outlive a refused call, so
  // nothing is written until every sequence has passed.
  const Device& device = executor.device();
  if (device.target->platform != Platform::Cpu && !device.simulated)
    return launch(call, true, true);
  launch(call, true, false);
  launch(call, false, true);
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
